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
    """What one probe's masks show of the keys that each query sees.

    In a bounded pattern, the rows repeat every `period` queries, moved right by as many keys. So
    the `period` rows from `row` on stand for all queries.
    """

    units: int
    """The length of that probe."""
    allowed: Array
    """(queries, keys): true where the query sees the key."""
    sees_start: bool
    """Whether the last query still sees the first key after the sinks."""
    sees_end: bool
    """Whether the first query already sees the last key."""
    period: int = 0
    row: int = 0
    sinks: int = 0
    """The first keys, which every later query sees."""
    is_whole: bool = False
    """Whether it holds only for signals as long as `allowed`, all of which the cache keeps."""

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


def find_pattern(allowed: Array, grids: Sequence[Array], units: int, asked_sinks: int) -> Pattern:
    """It is bounded only if the rows that touch neither end of the signal hold three periods."""
    size = len(allowed)
    if allowed.shape != (size, size):
        raise Refusal("has queries and keys of different lengths")
    sinks = int(allowed[-1].argmin())
    window = allowed[:, sinks:] if sinks <= max(_MOST_SINKS, asked_sinks) else allowed
    sees_start, sees_end = bool(window[-1, 0]), bool(allowed[0, -1])
    if not sees_start and not sees_end:
        inner_rows = np.flatnonzero(~window[:, 0] & ~window[:, -1] & window.any(1))
        third = len(inner_rows) // 3
        for period in range(1, third + 1):
            if _repeats(allowed, grids, sinks, period):
                return Pattern(units, allowed, False, False, period, int(inner_rows[third]), sinks)
    return Pattern(units, allowed, sees_start, sees_end)


def whole_pattern(allowed: Array, grids: Sequence[Array], units: int, longest: int) -> Pattern:
    """For causal attention on a signal that never has more than `longest` steps."""
    if np.triu(allowed, 1).any():
        raise Refusal("lets a step attend to later ones", "Mask it to be causal.")
    if not _repeats(allowed, grids, 0, 1):
        raise Refusal("has a mask or bias that does not repeat along time")
    kept = allowed[:longest, :longest]
    return Pattern(units, kept, bool(kept[-1, 0]), False, 1, len(kept) - 1, is_whole=True)


def _repeats(allowed: Array, grids: Sequence[Array], sinks: int, period: int) -> bool:
    """Whether the masks and biases stay the same when queries and keys both move by `period`."""
    early = np.s_[..., sinks:-period, sinks:-period]
    late = np.s_[..., sinks + period :, sinks + period :]
    seen = allowed[early]
    # A few rows rule out most periods, at a fraction of the cost.
    few = slice(None, None, len(allowed) // 8 + 1)
    if not np.array_equal(seen[few], allowed[late][few]) or not np.array_equal(seen, allowed[late]):
        return False
    return all(
        np.array_equal(grid[early], grid[late])
        or np.allclose(grid[early][..., seen], grid[late][..., seen], rtol=1e-5, atol=1e-6)
        for grid in grids
    )


class Band:
    """The block of scores that one hop computes: its queries, against the sinks and recent keys.

    The recent keys are the key-value cache. `queries` and `keys` are the block's two sizes.
    """

    def __init__(self, pattern: Pattern, queries: Sequence[Signal], keys: Sequence[Signal]) -> None:
        query_times = [x.time for x in queries if x.time and not x.is_uniform]
        key_times = [x.time for x in keys if x.time and not x.is_uniform]
        if len({time.rate for time in query_times + key_times}) > 1:
            raise Refusal("has queries and keys at different rates")
        query_times[0].require_multiple_of(pattern.period)
        self._pattern = pattern
        self.units = pattern.units
        self.queries = query_times[0].steps
        key_delay = max(max(time.delay, time.least_delay_to_see_end) for time in key_times)
        self._key_time = key_times[0].but(delay=key_delay, blank=0)
        # Queries that look ahead must wait until the last key that they see has come.
        delay = max(time.delay for time in query_times)
        while self._reach(delay)[1] >= self.queries - key_delay:
            delay += 1
        self.time = query_times[0].but(delay=delay, blank=0)
        self._back = max(-key_delay - self._reach(delay)[0], 0)  # the keys kept from earlier hops
        self.keys = pattern.sinks + self._back + self.queries
        self._built: dict[Callable[[Band], Signal], Signal] = {}

    def _reach(self, delay: int) -> tuple[int, int]:
        """The first and the last key that hop 0 needs, if its queries have this delay."""
        period = self._pattern.period
        positions = range(-delay, self.queries - delay)
        first = min(self._pattern.reach(query)[0] for query in positions[:period])
        last = max(self._pattern.reach(query)[1] for query in positions[-period:])
        return first, last

    def built(self, build: Callable[[Band], Signal]) -> Signal:
        """Scores that several calls read are built once, so that they share one cache."""
        if build not in self._built:
            self._built[build] = build(self)
        return self._built[build]

    def of_queries(self, x: Signal) -> Value:
        return x.delayed(self.time.delay).value

    def of_keys(self, x: Signal) -> Value:
        """A signal's steps at this block's keys. Sinks are copied to state as they pass."""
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
        if pattern.is_whole:  # the first column has each distance back, and the first row ahead
            distances = np.clip(queries - keys, -pattern.row, pattern.row)
            return constant(grid[..., distances.clip(min=0), (-distances).clip(min=0)])
        rows = pattern.row + (queries - pattern.row) % pattern.period
        # These rows see neither the first key nor the last, so those stand for all further keys.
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
        early_rows = constant(table[..., : pattern.row + 1, :])
        on_sinks = ops.take(early_rows, self.time.positions(), grid.ndim - 2)
        on_sinks = reshape(on_sinks, (*recent.shape[:-1], pattern.sinks))
        return ops.concat([on_sinks, recent], grid.ndim - 1)
