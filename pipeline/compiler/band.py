"""Which keys a hop's queries can see, read from a traced mask, and the cache that holds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hopline.compiler.refusal import Refusal
from hopline.compiler.signal import Signal
from hopline.program import ops
from hopline.program.value import Array, Value, constant, reshape

_MOST_SINKS = 64


@dataclass(frozen=True)
class Pattern:
    """Query `row + i` stands for every query at that place in its period."""

    units: int  # the probe that it was read from
    allowed: Array
    sees_start: bool
    sees_end: bool
    period: int = 0
    row: int = 0
    sinks: int = 0  # leading keys that every later query sees

    @property
    def is_bounded(self) -> bool:
        return self.period > 0

    @property
    def behind(self) -> int:
        """How many steps back the furthest key is that any query sees, sinks apart."""
        return max(query - self.reach(query)[0] for query in range(self.period))

    def reach(self, query: int) -> tuple[int, int]:
        """The first and last key that a query sees, sinks apart."""
        row = self.row + (query - self.row) % self.period
        seen = np.flatnonzero(self.allowed[row, self.sinks :]) + self.sinks + query - row
        return (int(seen[0]), int(seen[-1])) if seen.size else (query, query)


def find_band(allowed: Array, grids: Sequence[Array], units: int) -> Pattern:
    """Bounded only if whole rows, clear of both ends, repeat at least twice."""
    size = len(allowed)
    if allowed.shape != (size, size):
        raise Refusal("has queries and keys of different lengths")
    sinks = int(allowed[-1].argmin())
    window = allowed[:, sinks:] if sinks <= _MOST_SINKS else allowed
    sees_start, sees_end = bool(window[-1, 0]), bool(allowed[0, -1])
    clear = np.flatnonzero(~window[:, 0] & ~window[:, -1] & window.any(1))
    for period in range(1, len(clear) // 3 + 1) if not (sees_start or sees_end) else ():
        before, after = (
            np.s_[sinks:-period, sinks:-period],
            np.s_[sinks + period :, sinks + period :],
        )
        early, late, few = allowed[before], allowed[after], slice(None, None, size // 8 + 1)
        # A few rows rule out most periods, at a fraction of the cost.
        if np.array_equal(early[few], late[few]) and np.array_equal(early, late):
            seen = allowed[before]
            alike = (
                np.allclose(g[..., *before][..., seen], g[..., *after][..., seen], 1e-5, 1e-6)
                for g in grids
            )
            if all(alike):
                row = int(clear[len(clear) // 3])
                return Pattern(units, allowed, False, False, period, row, sinks)
    return Pattern(units, allowed, sees_start, sees_end)


class Band:
    """One hop's block: its queries, against the sinks and then a run of recent keys."""

    def __init__(self, pattern: Pattern, queries: Sequence[Signal], keys: Sequence[Signal]) -> None:
        asking, asked = (
            [x.time for x in side if x.time and not x.is_uniform] for side in (queries, keys)
        )
        if len({time.rate for time in asking + asked}) > 1:
            raise Refusal("has queries and keys at different rates")
        asking[0].require_multiple_of(pattern.period)
        self._pattern, self.units, self.queries = pattern, pattern.units, asking[0].steps
        key_delay = max(max(time.delay, time.least_delay_to_see_end) for time in asked)
        self._key_time = asked[0].but(delay=key_delay, blank=0)
        delay = max(time.delay for time in asking)
        while self._reach(delay)[1] >= self.queries - key_delay:
            delay += 1
        self.time = asking[0].but(delay=delay, blank=0)
        self._back = max(-key_delay - self._reach(delay)[0], 0)
        self.keys = pattern.sinks + self._back + self.queries
        self._built: dict[Callable[[Band], Signal], Signal] = {}

    def _reach(self, delay: int) -> tuple[int, int]:
        """The keys that hop 0 needs, at this delay."""
        period, block = self._pattern.period, range(-delay, self.queries - delay)
        first = min(self._pattern.reach(query)[0] for query in block[:period])
        return first, max(self._pattern.reach(query)[1] for query in block[-period:])

    def built(self, build: Callable[[Band], Signal]) -> Signal:
        if build not in self._built:
            self._built[build] = build(self)
        return self._built[build]

    def of_queries(self, x: Signal) -> Value:
        return x.delayed(self.time.delay).value

    def of_keys(self, x: Signal) -> Value:
        assert x.time is not None
        time, sinks = x.time, self._pattern.sinks
        recent = x.span(self._back + self._key_time.delay - time.delay, self._back + self.queries)
        if not sinks:
            return recent
        kept = time.clock.state(ops.resized(x.shape, time.axis, sinks), x.value.dtype)
        places = constant(np.arange(sinks)) - ops.narrow(time.positions(), 0, 0, 1)
        arriving = x.along_time((places >= 0) & (places < time.steps))
        time.clock.updates[kept] = arriving.where(ops.take(x.value, places, time.axis), kept)
        return ops.concat([time.clock.updates[kept], recent], time.axis)

    @property
    def keys_exist(self) -> Value:
        """Which keys count. A sink counts as a sink only, not again among the recent keys."""
        positions, end = self._key_time.positions(self._back), self._key_time.end
        recent = (positions >= self._pattern.sinks) & (positions < end)
        return ops.concat([constant(np.arange(self._pattern.sinks)) < end, recent], 0)

    def of_grid(self, grid: Array) -> Value:
        """A mask or bias for this block, from (..., queries, keys)."""
        pattern = self._pattern
        queries = np.arange(self.queries)[:, None] - self.time.delay
        keys = np.arange(-self._back, self.queries) - self._key_time.delay
        rows = pattern.row + (queries - pattern.row) % pattern.period
        # The first and last keys are shut in these rows, so they stand for all keys further off.
        columns = np.clip(keys + rows - queries, pattern.sinks, len(pattern.allowed) - 1)
        recent = constant(grid[..., rows, columns])
        if not pattern.sinks:
            return recent
        # The first queries see the sinks each in their own way; all later ones must agree.
        table = grid[..., : pattern.sinks]
        if not np.allclose(table[..., pattern.row :, :], table[..., -1:, :]):
            raise Refusal(
                "biases the sinks by their distance, which grows without end", "Pass sinks=0."
            )
        first = ops.take(
            constant(table[..., : pattern.row + 1, :]), self.time.positions(), grid.ndim - 2
        )
        return ops.concat(
            [reshape(first, (*recent.shape[:-1], pattern.sinks)), recent], grid.ndim - 1
        )
