"""What a live run counts, in constant memory."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

_BINS_PER_DOUBLING = 32  # percentiles are good to 2%
_MOST_EVENTS = 1_000_000


@dataclass
class Statistics:
    """The counts and hop times of a live run."""

    hops: int = 0
    late_hops: int = 0
    """Hops that missed their time, for any reason."""
    overruns: int = 0
    """Hops whose own compute took longer than was allowed."""
    dropouts: int = 0
    """Gaps in the sound, each of any length."""
    lost_seconds: float = 0.0
    """Input that the graph never saw."""
    latest: float = 0.0
    slowest: float = 0.0
    input_peak: float = 0.0
    output_peak: float = 0.0
    heard_anything: bool = False
    _bins: dict[int, int] = field(default_factory=dict)

    def count_hop(self, seconds: float) -> None:
        index = math.ceil(math.log2(max(seconds, 1e-7)) * _BINS_PER_DOUBLING)
        self._bins[index] = self._bins.get(index, 0) + 1
        self.hops, self.latest, self.slowest = self.hops + 1, seconds, max(self.slowest, seconds)

    def hop_ms(self) -> dict[str, float]:
        bins = sorted(self._bins.copy().items())

        def percentile(share: float) -> float:
            left = share * sum(count for _, count in bins)
            for index, count in bins:
                if (left := left - count) <= 0:
                    return min(2 ** (index / _BINS_PER_DOUBLING), self.slowest)
            return 0.0

        seconds = {"p50": percentile(0.5), "p99": percentile(0.99), "max": self.slowest}
        return {name: round(value * 1000, 3) for name, value in seconds.items()}


class Trace:
    """The latest events, in the Trace Event format that Perfetto opens."""

    def __init__(self) -> None:
        self._events = deque[tuple[str, float, float | None]](maxlen=_MOST_EVENTS)

    def add(self, name: str, start: float, seconds: float | None = None) -> None:
        self._events.append((name, start, seconds))

    def as_json(self) -> dict[str, Any]:
        origin = min((start for _, start, _ in self._events), default=0)
        events = [
            {"name": name, "ts": round((start - origin) * 1e6, 1), "pid": 1, "tid": 1}
            | (
                {"ph": "i", "s": "t"}
                if seconds is None
                else {"ph": "X", "dur": round(seconds * 1e6, 1)}
            )
            for name, start, seconds in self._events
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}
