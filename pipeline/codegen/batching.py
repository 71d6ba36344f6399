"""Makes the slots of a pool the rows of a matrix product, so that they share each load of a weight.

It works on nests that are tiled and packed for one slot. A pool thus reads the weights that a lone
stream does, and adds up each sum in the same order.

Rows must lie evenly apart. The active slots' ports and state do not, and each slot's rings stand
at another place. But a batch gives its slots one scratch memory each, side by side, so the
operands go through there.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from hopline.codegen.expressions import Buffer, Read, dense_strides, reads
from hopline.codegen.loops import Axis, LoopNest, Schedule, Statement, nests_in
from hopline.codegen.memory import buffers_in
from hopline.codegen.merging import merge_axes
from hopline.codegen.sections import sections_of
from hopline.codegen.target import Target
from hopline.codegen.tiling import tile, tile_registers

CACHED_BYTES = 2**17
"""So many bytes of weights stay in a core's own cache while the slots go past."""
_FEWEST_WEIGHTS = 2048  # bytes. Fewer cost less to read again than the operands cost to copy
_MOST_ROWS = 8
_ENOUGH_ROWS = 4  # with so many of its own, a product is already bound by arithmetic
_PER_SLOT = ("port", "state")


def _weights(nest: LoopNest) -> list[Read]:
    """The reads in the nest's Fold that give every slot the same weights."""
    inside = reads(nest.fold) if nest.fold else []
    return [x for x in inside if x.buffer.area == "weights" and not x.row and not x.is_literal]


def weight_bytes(nest: LoopNest) -> int:
    """The bytes of shared weights that one run of the nest reads in its Fold."""

    def size(read: Read) -> int:
        walked = (extent for axis, extent in enumerate(nest.extents) if read.stride(axis))
        return min(math.prod(walked), read.buffer.size) * read.dtype.itemsize

    return sum(map(size, _weights(nest)))


def weight_axes_first(nest: LoopNest) -> list[int]:
    """The nest's order, but led by the axes along which its weights differ."""
    weights = _weights(nest)
    return sorted(nest.order, key=lambda axis: not any(x.stride(axis) for x in weights))


def _tiles(nest: LoopNest, target: Target) -> list[tuple[int, int]]:
    """The slots and vectors of each register tile that a batch should use, most slots first."""
    widths = {read.panels.width for read in _weights(nest) if read.panels}
    shares_weights = not any(read.stride(nest.row_axis) for read in _weights(nest))
    own_rows = nest.axes[nest.row_axis].tile if nest.row_axis is not None and shares_weights else 1
    looks_up_own = any(read.row and read.buffer.area in _PER_SLOT for read in nest.accesses)
    if len(widths) != 1 or own_rows >= _ENOUGH_ROWS or looks_up_own:
        return []
    if weight_bytes(nest) < _FEWEST_WEIGHTS or any(read.guard for read in nest.accesses):
        return []
    assert nest.vector_axis is not None and nest.fold is not None
    registers = tile_registers(nest.fold, target)
    panel, whole = widths.pop() // target.lanes, nest.axes[nest.vector_axis].tile // target.lanes
    # A tile spans whole panels. Its rows share a register for each vector, and need one to spare.
    narrowest = min(max(panel, 2), whole)
    most = min((registers - 1) // narrowest - 1, _MOST_ROWS)
    counts = sorted({rows for rows in (most, 4, 2) if own_rows < rows <= most}, reverse=True)
    return [(rows, min((registers - 1) // (rows + 1), whole) // panel * panel) for rows in counts]


def is_batched(nest: LoopNest, target: Target) -> bool:
    """Whether it should run for all the slots of a batch before the next nest runs for any."""
    return bool(_tiles(nest, target)) or weight_bytes(nest) > CACHED_BYTES


def stretches(
    statements: Iterable[Statement], is_batched: Callable[[LoopNest], bool]
) -> Iterator[tuple[bool, list[Statement]]]:
    """Runs of statements, each with whether they hold batched nests.

    One slot goes through the whole of any other stretch before the next slot does.
    """
    runs = itertools.groupby(statements, lambda each: any(map(is_batched, nests_in([each]))))
    return ((has_batched, list(run)) for has_batched, run in runs)


def common_scratch(schedule: Schedule, target: Target) -> frozenset[Buffer]:
    """The buffers that live within one slot's stretch. With one copy, they stay in cache."""
    uses, batched = Counter[Buffer](), set[Buffer]()
    for section in sections_of(schedule):
        for has_batched, run in stretches(section.statements, lambda x: is_batched(x, target)):
            (batched if has_batched else uses).update(buffers_in(run, "scratch"))
    return frozenset(buffer for buffer, count in uses.items() if count == 1) - batched


def with_operands_in_scratch(schedule: Schedule, target: Target) -> Schedule:
    """The same work, with copies around each product that `stacks` can take."""
    return schedule.expanded(
        lambda nest: _with_copies(nest, target) if _tiles(nest, target) else [nest]
    )


def _with_copies(nest: LoopNest, target: Target) -> list[LoopNest]:
    before: list[LoopNest] = []
    after: list[LoopNest] = []
    rank = len(nest.shape)

    def in_scratch(read: Read) -> Read:
        if read.buffer.area not in _PER_SLOT:
            return read
        strides = read.strides + read.inner
        shape = tuple(n if stride else 1 for n, stride in zip(nest.extents, strides, strict=False))
        order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
        dense = zip(dense_strides(shape, order), shape, strict=True)
        copy = Read(Buffer(math.prod(shape), read.dtype), tuple(s * (n > 1) for s, n in dense))
        own = replace(read, strides=strides, inner=())
        side, into, source = (after, own, copy) if read is nest.into else (before, copy, own)
        side.append(tile(merge_axes(LoopNest.untiled(into, source, shape, nest.sources)), target))
        return replace(copy, strides=copy.strides[:rank], inner=copy.strides[rank:])

    product = nest.with_accesses(in_scratch)
    return [*before, product, *after]


def stacks(nest: LoopNest, target: Target, slot_bytes: int) -> tuple[tuple[int, LoopNest], ...]:
    """The nest for several slots at once, with their number, most first. Not every nest has any.

    The slots are one more parallel axis, after the others.
    """
    if not (tiles := _tiles(nest, target)):
        return ()
    assert nest.vector_axis is not None
    rank = len(nest.shape)

    def for_each_slot(read: Read) -> Read:
        assert read.buffer.area not in _PER_SLOT
        stride = slot_bytes // read.dtype.itemsize if read.buffer.area == "scratch" else 0
        return replace(read, strides=(*read.strides, stride))

    stacked = replace(nest.with_accesses(for_each_slot), order=(*weight_axes_first(nest), rank))
    found = []
    for rows, vectors in tiles:
        axes = [replace(axis, tile=vectors * axis.lanes or 1) for axis in nest.axes]
        axes.insert(rank, Axis(rows, "parallel", tile=rows))
        found.append((rows, replace(stacked, axes=tuple(axes))))
    return tuple(found)
