"""Cuts tiled loop nests into pieces, which threads can share and which fit in cache.

Only parallel axes are cut, and only between tiles. So every sum is made by the same instructions,
in the same order, whoever runs its piece.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hopline.codegen import batching
from hopline.codegen.expressions import reads
from hopline.codegen.loops import LoopNest, Repeat, Schedule, Statement
from hopline.codegen.sections import operations
from hopline.codegen.target import Target

WORTH_THREADS = 300_000
"""The cycles of work from which it pays to wake a thread. That takes tens of microseconds."""
_LEAST_SHARED = 4000  # cycles. Sharing a nest with threads that are awake takes about a thousand
_PIECE_CYCLES = 8000
_SMALL_CYCLES = 100_000
_WRITE_WEIGHT = 2  # a line that two cores write costs more than one that they read
_LANE_SUM_CYCLES = 6
_MOST_PIECES = 128
_BYTES_A_CYCLE = 16  # that one core reads from the last cache


class Cut(NamedTuple):
    """An axis in `parts` parts of `size` indices each. The last may have fewer."""

    axis: int
    size: int
    parts: int


@dataclass(frozen=True)
class Pieces:
    """How one nest is run: a piece at a time, in any order."""

    cuts: tuple[Cut, ...]
    """Outermost first."""
    is_batched: bool = False
    """Whether a piece runs for each slot of a batch before the next piece does."""
    stacks: tuple[tuple[int, LoopNest], ...] = ()
    """Forms of the nest that take several slots at once, each with their number. Most first."""

    @property
    def count(self) -> int:
        return math.prod(cut.parts for cut in self.cuts)


def pieces_of(
    schedule: Schedule, target: Target, slot_bytes: int | None = None
) -> dict[LoopNest, Pieces]:
    """How to cut each nest that is worth it. Every other runs whole, for one slot at a time.

    A pool's schedule must have been through `batching.with_operands_in_scratch`. It gives
    `slot_bytes`: how far apart the scratch memories of a batch's slots lie.
    """
    estimates = estimated_cycles(schedule, target)
    is_worth_threads = sum(estimates.values()) >= WORTH_THREADS
    found = {}
    for nest in estimates:
        wanted = _wanted_pieces(_cycles(nest, target)) if is_worth_threads else 1
        if slot_bytes and batching.is_batched(nest, target):
            wanted = max(wanted, math.ceil(batching.weight_bytes(nest) / batching.CACHED_BYTES))
            cuts = _cuts(nest, batching.weight_axes_first(nest), wanted)
            found[nest] = Pieces(cuts, True, batching.stacks(nest, target, slot_bytes))
        elif cuts := _cuts(nest, _cutting_order(nest, target), wanted):
            found[nest] = Pieces(cuts)
    return found


def _cutting_order(nest: LoopNest, target: Target) -> list[int]:
    """A large nest's outer loops are cut first, so that one thread walks memory as in the whole.

    A small one is in cache in any order. It matters more that its pieces share few cache lines, so
    we cut the axis that lies outermost in memory. A guarded axis is last, as its end may be empty.
    """
    outermost = Counter[int]()
    if _cycles(nest, target) < _SMALL_CYCLES:
        for read in nest.accesses:
            axis = max(nest.order, key=lambda each: abs(read.stride(each)))
            weight = _WRITE_WEIGHT if read is nest.into else 1
            outermost[axis] += weight * abs(read.stride(axis)) * nest.axes[axis].extent
    return sorted(nest.order, key=lambda axis: (axis == nest.guarded_axis, -outermost[axis]))


def _cuts(nest: LoopNest, order: Sequence[int], wanted: int) -> tuple[Cut, ...]:
    """About `wanted` pieces. An axis is cut only if those before it give too few."""
    cuts = []
    for index in order:
        axis = nest.axes[index]
        turns = math.ceil(axis.extent / axis.tile)
        if wanted > 1 and turns > 1:
            size = math.ceil(turns / wanted) * axis.tile
            cuts.append(Cut(index, size, math.ceil(axis.extent / size)))
            wanted //= turns
    return tuple(cuts)


def piece_forms(nest: LoopNest, cuts: Sequence[Cut]) -> Iterator[tuple[dict[Cut, bool], LoopNest]]:
    """Each shape that a piece can have, as a nest that starts at the first piece.

    With it comes, for each cut whose last part is short, whether this form is for that part.
    """
    uneven = [cut for cut in cuts if nest.axes[cut.axis].extent % cut.size]
    for choice in itertools.product((False, True), repeat=len(uneven)):
        is_last, axes = dict(zip(uneven, choice, strict=True)), list(nest.axes)
        for cut in cuts:
            extent = axes[cut.axis].extent % cut.size if is_last.get(cut) else cut.size
            axes[cut.axis] = replace(axes[cut.axis], extent=extent)
        yield is_last, replace(nest, axes=tuple(axes))


def estimated_cycles(schedule: Schedule, target: Target) -> dict[LoopNest, int]:
    """Each nest's cycles, over all its runs in a hop. They are right to within a few times."""

    def each(statements: Iterable[Statement], runs: int) -> Iterator[tuple[LoopNest, int]]:
        for statement in statements:
            if isinstance(statement, Repeat):
                yield from each(statement.body, runs * statement.count)
            else:
                yield statement, runs * _cycles(statement, target)

    return dict(each(schedule.body, 1))


def _cycles(nest: LoopNest, target: Target) -> int:
    """A core does about three vector operations a cycle, but moves single values one at a time."""
    results, axis = math.prod(nest.shape), nest.vector_axis
    assert axis is not None
    width = min(nest.axes[axis].extent, target.lanes)
    cycles = operations(nest).total() // (3 * width)
    if nest.axes[axis].role == "reduce":  # each result comes from adding up a vector's lanes
        cycles += _LANE_SUM_CYCLES * results
    for read in reads(nest.statement, into_folds=False):
        is_scattered = not read.is_packable and read.stride(axis) not in (0, 1)
        cycles += results if is_scattered else results // width
    return cycles + batching.weight_bytes(nest) // _BYTES_A_CYCLE


def _wanted_pieces(cycles: int) -> int:
    """A power of two, since the number of threads usually is one too."""
    if cycles < _LEAST_SHARED:
        return 1
    return min(max(1 << (cycles // _PIECE_CYCLES).bit_length(), 2), _MOST_PIECES)
