"""How a client is told that its connection ends, and why."""

from __future__ import annotations

import re
from enum import IntEnum

from hopline.errors import HoplineError
from hopline.serve import limits

_REASON_BYTES = 123  # all that a close frame holds
_FOLDERS = re.compile(r"(?<![\w/])(?:[A-Za-z]:|\.{1,2})?(?:[\\/][^\\/:'\"\n]+)+[\\/]")


class Close(IntEnum):
    """The codes of WebSocket close frames."""

    DONE = 1000
    DRAINED = 1001
    BAD_DATA = 1007
    REFUSED = 1008
    TOO_LARGE = 1009
    FAILED = 1011
    TRY_LATER = 1013


class Refusal(HoplineError):
    """Ends a connection. `reason` is one word, for programs and metrics."""

    def __init__(self, code: Close, reason: str, message: str) -> None:
        super().__init__(for_clients(message))
        self.code, self.reason = code, reason

    def as_message(self) -> dict[str, str]:
        return {"type": "error", "reason": self.reason, "message": str(self)}

    def close_reason(self) -> str:
        text = f"{self.reason}: {self}".encode(errors="replace")[:_REASON_BYTES]
        return text.decode(errors="ignore")


def unread_output() -> Refusal:
    problem = f"over {limits.UNREAD_BYTES >> 20} MiB of output was not read."
    return Refusal(Close.REFUSED, "backlog", f"{problem} Read while you send.")


def for_clients(message: object) -> str:
    """One short line, without this machine's folders."""
    return " ".join(_FOLDERS.sub("", str(message)[:2000]).split())[:500]
