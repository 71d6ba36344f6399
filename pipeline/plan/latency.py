"""How long a sample waits inside a graph, worked out from hops and delays. Times are exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from hopline.units import milliseconds

_ZERO = Fraction(0)


def _common_measure(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(
        math.gcd(a.numerator * b.denominator, b.numerator * a.denominator),
        a.denominator * b.denominator,
    )


@dataclass(frozen=True)
class Timing:
    """When the steps of an edge become ready, counted in seconds of the graph's input.

    They come in blocks that are `grain` long, or one by one if that is zero. The blocks end at
    `offset` plus a multiple of `grain`. A block is ready `lag` after the input has reached its end.
    """

    grain: Fraction = _ZERO
    offset: Fraction = _ZERO
    lag: Fraction = _ZERO
    hop: Fraction = _ZERO  # the longest on the way here
    delay: Fraction = _ZERO  # the sum of look-aheads on the way here

    @property
    def longest_wait(self) -> Fraction:
        return self.lag + self.grain

    def after_hop(self, hop: Fraction) -> Timing:
        """After a stage that waits until it has a whole hop."""
        if not hop:
            return self
        longest = max(self.hop, hop)
        if not self.grain:
            return replace(self, grain=hop, offset=_ZERO, hop=longest)
        common = _common_measure(self.grain, hop)
        if common == hop:  # every block holds whole hops, and leaves the same remainder
            spare = self.offset % hop
            return replace(self, offset=self.offset - spare, lag=self.lag + spare, hop=longest)
        wait = self.grain - common + self.offset % common  # for the block that completes a hop
        return Timing(hop, _ZERO, self.lag + wait, longest, self.delay)

    def after_delay(self, delay: Fraction) -> Timing:
        """After a stage that looks this far ahead."""
        return replace(
            self, offset=self.offset - delay, lag=self.lag + delay, delay=self.delay + delay
        )

    @staticmethod
    def joined(branches: Sequence[Timing]) -> Timing:
        """The earlier branches wait in their queues for the latest."""
        last = max(branches, key=lambda each: each.longest_wait)
        slowest = max(branches, key=lambda each: each.hop + each.delay)

        def never_later(other: Timing) -> bool:
            shift = (other.offset - last.offset) % (last.grain or 1)
            has_same_blocks = other.grain == last.grain and shift == 0
            return has_same_blocks or other.longest_wait <= last.lag

        if not all(map(never_later, branches)):
            # Either branch may be the later one, so assume the longest wait for every step.
            last = Timing(lag=last.longest_wait)
        return replace(last, hop=slowest.hop, delay=slowest.delay)


@dataclass(frozen=True)
class Latency:
    """The terms of a graph's latency, in seconds. docs/latency.md explains each."""

    hop: Fraction
    delay: Fraction
    rebuffering: Fraction
    compute: Fraction

    @staticmethod
    def of(outputs: Sequence[Timing]) -> Latency:
        """Until a hop is measured, a quarter of it is allowed for compute."""
        timing = Timing.joined(outputs)
        rebuffering = max(timing.longest_wait - timing.hop - timing.delay, _ZERO)
        return Latency(timing.hop, timing.delay, rebuffering, timing.hop / 4)

    def without_frame(self, frame: Fraction) -> Latency:
        """A frame of video arrives all at once, so nothing waits while it lasts."""
        hop = max(self.hop - frame, _ZERO)
        return replace(self, hop=hop, compute=hop / 4)

    @property
    def algorithmic(self) -> Fraction:
        return self.hop + self.delay

    @property
    def wait(self) -> Fraction:
        """The longest that a sample stays inside, if computing took no time."""
        return self.algorithmic + self.rebuffering

    @property
    def total(self) -> Fraction:
        return self.wait + self.compute

    def sum(self, live: bool = True) -> str:
        terms = {"hop": self.hop, "look-ahead": self.delay}
        if live:
            terms |= {"rebuffering": self.rebuffering, "compute": self.compute}
        parts = " + ".join(f"{milliseconds(time)} {name}" for name, time in terms.items())
        return f"{parts} = {milliseconds(self.total if live else self.algorithmic)}"

    def as_milliseconds(self) -> dict[str, float]:
        names = ("hop", "delay", "algorithmic", "rebuffering", "compute", "total")
        return {name: round(float(getattr(self, name) * 1000), 4) for name in names}
