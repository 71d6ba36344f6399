"""Things that happen at a time. An edge of events has a step for each step of some clock, and
each step holds the events that became known with it, or nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Word:
    """A word of a text with its punctuation, and when it is said."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Event:
    """Something that happened at a time in the stream, such as a word or the start of speech."""

    type: str
    """Hopline's own are speech_start, speech_end, keyword, partial and final."""
    start: float
    """Seconds from the start of the stream."""
    end: float
    text: str = ""
    score: float | None = None
    settled: int | None = None
    """Of a partial text: how many of its characters later partial texts will keep."""
    words: tuple[Word, ...] | None = None
    """Of a final text."""


def event_steps(count: int, events: Sequence[Event | Future[list[Event]]] = ()) -> NDArray[Any]:
    """`count` steps, the last of which holds `events`. A future is waited for by its reader."""
    steps = np.full((1, max(count, min(len(events), 1))), None, object)
    if events:
        steps[0, -1] = list(events)
    return steps


def late_events(steps: NDArray[Any]) -> list[Future[list[Event]]]:
    """What `events_in` would wait for."""
    held = [each for step in steps[0] if step for each in step]
    return [each for each in held if isinstance(each, Future) and not each.done()]


def events_in(steps: NDArray[Any]) -> list[Event]:
    """The events in a chunk of an events edge. It waits for those that a worker still owes."""
    found: list[Event] = []
    for held in filter(None, steps[0]):
        for each in held:
            found += each.result() if isinstance(each, Future) else [each]
    return found
