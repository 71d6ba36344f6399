"""Sound, pictures and packets on one timeline, in seconds from the start of their input."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from hopline.program.value import Array


class Timed(NamedTuple):
    """A piece of a track, with the time at which it begins."""

    kind: str
    """audio or features (a chunk, time last), video (one frame), or packet (still encoded).

    A decoded track that goes round the graph has its number too, as in `audio 2`.
    """
    data: Any
    seconds: Fraction
    matte: Array | None = None
    """Of a frame with transparency: how opaque each pixel is."""
    arrived: float | None = None
    """Of a live run's frame: when it reached the run, by `time.monotonic`."""


def exact(rational: Any) -> Fraction | None:
    """PyAV's versions differ in how they give a rate, and an unknown one."""
    return Fraction(rational.numerator, rational.denominator) if rational else None


def clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"


class SteadyRate:
    """Repeats and drops frames, so that each falls on the tick nearest to its own time."""

    def __init__(self, rate: Fraction) -> None:
        self._rate, self._ticks = rate, 0
        self._start: Fraction | None = None
        self._last: Timed | None = None

    def __call__(self, frame: Timed) -> Iterator[Timed]:
        self._start = frame.seconds if self._start is None else self._start
        tick = round((frame.seconds - self._start) * self._rate)
        while self._ticks <= tick:
            shown = self._last if self._last and self._ticks < tick else frame
            yield shown._replace(seconds=self._start + self._ticks / self._rate)
            self._ticks += 1
        self._last = frame
