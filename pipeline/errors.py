"""The exceptions and warnings that Hopline raises on purpose."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass


class HoplineError(Exception):
    """A bad graph, input or usage. The message names the cause and the fix."""


class RunError(HoplineError):
    """A failure after the stream had started."""

    def __init__(self, message: str, slot: int | None = None) -> None:
        super().__init__(message)
        self.slot = slot
        """If only one stream of a batch failed, its slot."""


class PoolFull(HoplineError):
    """A pool has no room, or no time, for another stream."""


class HoplineWarning(UserWarning):
    """The run goes on, but not quite as asked."""


@dataclass(frozen=True)
class Blocker:
    """One reason why a model cannot stream."""

    operation: str
    source: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.source}: {self.operation} {self.reason}.\n    {self.remedy}"


class NotStreamable(HoplineError):
    """The model cannot be streamed exactly. `blockers` lists every reason."""

    def __init__(self, blockers: Iterable[Blocker], subject: str = "this model") -> None:
        self.blockers, self._subject = tuple(dict.fromkeys(blockers)), subject
        listed = "".join(f"\n  {blocker}" for blocker in self.blockers)
        super().__init__(f"{subject} cannot be streamed exactly:{listed}")

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle would pass the message as the blockers, when a worker process raises this."""
        return NotStreamable, (self.blockers, self._subject)


def suggest(name: str, known: Iterable[str]) -> str:
    """The fix for a misspelt name."""
    names = sorted(known)
    close = difflib.get_close_matches(unicodedata.normalize("NFKC", name[:100]).lower(), names, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
