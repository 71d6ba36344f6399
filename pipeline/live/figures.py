"""What a live run counts, in constant memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

_BINS_PER_DOUBLING = 32  # percentiles are good to 2%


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
