"""Decides how large a pool's batches are, and how a hop is spread over threads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from hopline.codegen.loops import LoopNest, Schedule
from hopline.codegen.memory import Layout
from hopline.codegen.pieces import WORTH_THREADS, Pieces, estimated_cycles
from hopline.codegen.target import Target

_LARGEST_BATCH = 48  # slots. By then, reading the weights is a small part of a hop
_WEIGHTS_FOR_SCRATCH = 8  # bytes of weights for each of a batch's scratch, which is read many times
_LARGE_WEIGHT_BYTES = 2**23


@dataclass(frozen=True)
class Workload:
    """An estimate of the work in one slot's hop."""

    cycles: int
    cycles_by_pieces: dict[int, int]
    """For each number of pieces, the cycles of the nests that are cut into so many."""
    batch: int
    """The most slots that should share one pass over the weights."""
    stack_rows: tuple[int, ...]
    """The numbers of slots for which products have kernels of their own."""
    has_large_weights: bool

    @classmethod
    def of(
        cls, schedule: Schedule, layout: Layout, target: Target, pieces: Mapping[LoopNest, Pieces]
    ) -> Workload:
        estimates, by_pieces = estimated_cycles(schedule, target), dict[int, int]()
        for nest, cycles in estimates.items():
            count = pieces[nest].count if nest in pieces else 1
            by_pieces[count] = by_pieces.get(count, 0) + cycles
        stack_rows = sorted({rows for each in pieces.values() for rows, _ in each.stacks})
        batch = 1
        if any(each.is_batched for each in pieces.values()):
            # A larger batch reads the weights less often, but pushes its own scratch out of cache.
            fitting = layout.weights.size // _WEIGHTS_FOR_SCRATCH // layout.slot_bytes
            batch = max(min(fitting, _LARGEST_BATCH), *stack_rows, 1)
        is_large = layout.weights.size >= _LARGE_WEIGHT_BYTES
        return cls(sum(estimates.values()), by_pieces, batch, tuple(stack_rows), is_large)

    def useful_threads(self, slots: int) -> int:
        """The most threads that would each find enough to do."""
        if slots * self.cycles < WORTH_THREADS:
            return 1
        shares = max(slots, *self.cycles_by_pieces)
        return min(shares, 2 * slots * self.cycles // WORTH_THREADS)

    def fewest_to_split(self, threads: int) -> int:
        """The active slots from which threads do better with whole batches than with pieces."""
        with_pieces = sum(x / min(count, threads) for count, x in self.cycles_by_pieces.items())
        fewest = math.ceil(self.cycles / with_pieces)
        if self.has_large_weights:  # each batch reads them all, so it must be worth that
            fewest *= min(self.batch, 8)
        return max(fewest, math.ceil(WORTH_THREADS / self.cycles), 2)
