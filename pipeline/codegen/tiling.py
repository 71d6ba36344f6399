"""The pass that picks a nest's vector axis, register tile and loop order, by estimates of cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hopline.codegen.expressions import Apply, Expression, Fold, Read, fold_in, parts, reads
from hopline.codegen.loops import LoopNest
from hopline.codegen.target import Target
from hopline.program.functions import is_approximated
from hopline.program.operations import resized
from hopline.program.value import Shape

MEMORY_STREAMS = 4  # read at once. A single stream gets only about half of the bandwidth
_STREAM_COUNTS = (MEMORY_STREAMS, 5, 6, 3)  # the best first
CACHE_LINE, _PAGE = 64, 4096  # bytes
_CACHED_WEIGHTS = 32768  # elements. So many stay in cache while the signal's rows go past
_MOST_PADDING = 1 / 32  # of weights, that long streams may add
_LONGEST_SIDE = 12  # of a register tile, in rows or in vectors
_DOT_PRODUCT_ROWS = 4
_APPROXIMATION_COST = 12  # instructions, for a function such as exp


class _Tile(NamedTuple):
    """The sums that one turn keeps in registers: `rows` rows of `vectors` vectors."""

    vectors: int = 1
    row_axis: int | None = None
    rows: int = 1


def tile(nest: LoopNest, target: Target) -> LoopNest:
    shape, fold = nest.shape, nest.fold
    axis, chosen = _vector_axis(nest.statement, shape, target), _Tile()
    if axis is None:
        axis = 0
    elif axis >= len(shape):
        chosen = _dot_product_tile(shape)
    elif fold:
        chosen = _fastest_tile(fold, shape, axis, target)
        if chosen.row_axis is None and (streams := _long_streams(nest, axis, target)):
            nest, chosen = _with_axis_in_parts(nest, axis, streams.rows), streams
    elif _turned_access(nest, axis):  # it then uses whole cache lines on both sides
        chosen = _Tile(max(CACHE_LINE // (target.lanes * nest.into.dtype.itemsize), 1))
    axes = list(nest.axes)
    axes[axis] = replace(axes[axis], tile=chosen.vectors * target.lanes, lanes=target.lanes)
    if chosen.row_axis is not None:
        axes[chosen.row_axis] = replace(axes[chosen.row_axis], tile=chosen.rows)
    return replace(nest, axes=tuple(axes), order=_loop_order(nest, axis, chosen.row_axis))


def _loop_order(nest: LoopNest, axis: int, row_axis: int | None) -> tuple[int, ...]:
    """The tile's axes go innermost, unless memory would then be read again and again."""
    others = [other for other in range(len(nest.shape)) if other != axis]
    # Rows that lie pages apart, as a picture's do, stay outside. Else it would walk down columns.
    if _large_factor(nest, axis) or nest.into.stride(row_axis) * nest.into.dtype.itemsize < _PAGE:
        others.sort(key=lambda other: other == row_axis)
    if axis >= len(nest.shape):
        return tuple(others)
    inside = []
    if large := _large_factor(nest, axis):  # each part of it meets all its rows while in cache
        inside = [other for other in others if not large.stride(other) or other == row_axis]
    elif turned := _turned_access(nest, axis):  # the lines that its lanes touch are used up
        inside = [other for other in others if _is_adjacent(turned, other)]
    return (*(other for other in others if other not in inside), axis, *inside)


def _large_factor(nest: LoopNest, axis: int) -> Read | None:
    """What its Fold reads along `axis`, if that is too large to stay in cache."""
    factors = reads(nest.fold.term) if nest.fold else []
    return next((x for x in factors if x.stride(axis) and x.buffer.size > _CACHED_WEIGHTS), None)


def _turned_access(nest: LoopNest, axis: int) -> Read | None:
    """An access whose lanes lie in different cache lines, while another axis fills those lines.

    A transposition has one.
    """
    for read in reads(nest.statement, into_folds=False):
        is_spread = abs(read.stride(axis)) * read.dtype.itemsize >= CACHE_LINE
        others = (other for other in range(len(nest.shape)) if other != axis)
        if is_spread and not read.is_packable and any(_is_adjacent(read, a) for a in others):
            return read
    return None


def _is_adjacent(read: Read, axis: int) -> bool:
    return 1 in (read.stride(axis), read.row and read.row.stride(axis) and read.row_stride)


def _long_streams(nest: LoopNest, axis: int, target: Target) -> _Tile | None:
    """A tile whose rows are equal parts of `axis`, for a product that reads large weights once.

    Each row then reads its part of the weights from end to end. Neighbouring panels would make
    streams that end before the processor's prefetcher is up to speed.
    """
    large, extent = _large_factor(nest, axis), nest.shape[axis]
    if not large or not large.is_packable or len(nest.shape) > 1:
        return None
    for count in _STREAM_COUNTS:
        for vectors in range(_LONGEST_SIDE // count, 1, -1):
            padding = count * (-(extent // count) % (vectors * target.lanes))
            if extent % count == 0 and padding <= _MOST_PADDING * extent:
                return _Tile(vectors, len(nest.shape), count)
    return None


def _with_axis_in_parts(nest: LoopNest, axis: int, count: int) -> LoopNest:
    """A new last parallel axis counts the parts."""
    size = nest.shape[axis] // count
    split = nest.with_accesses(lambda x: replace(x, strides=(*x.strides, size * x.strides[axis])))
    shape = (*resized(nest.shape, axis, size), count)
    return LoopNest.untiled(split.into, split.expression, shape, nest.sources)


def memory_streams(nest: LoopNest, axis: int) -> int:
    """Into how many panels a tile's vectors may be cut, to be read side by side."""
    large = _large_factor(nest, axis)
    if large and large.stride(nest.row_axis):  # its rows are streams already
        return 1
    return MEMORY_STREAMS if large or nest.row_axis is None else 1


def spans(extent: int, size: int) -> list[tuple[int, int]]:
    """The size and count of the whole tiles along an axis, then of the one left over."""
    return [span for span in ((size, extent // size), (extent % size, 1)) if all(span)]


def memory_order(expression: Expression, shape: Shape, target: Target) -> list[int]:
    """The layout in which `expression` is cheapest to store, outermost axis first.

    The vector axis goes innermost. The others follow the largest signal that it reads.
    """

    def importance(read: Read) -> tuple[bool, int]:
        touched = (size for size, stride in zip(shape, read.strides, strict=True) if stride)
        return not read.is_packable, math.prod(touched)

    lead = max(reads(fold_in(expression) or expression), key=importance)
    innermost = _vector_axis(expression, shape, target)

    def depth(axis: int) -> tuple[bool, bool, float]:
        return axis == innermost, shape[axis] > 1, -abs(lead.strides[axis] or math.inf)

    return sorted(range(len(shape)), key=depth)


def _vector_axis(expression: Expression, shape: Shape, target: Target) -> int | None:
    """The cheapest axis to lay vectors along. None if every axis has size one."""
    fold = fold_in(expression)
    body, extents = (fold.body, shape + fold.extents) if fold else (expression, shape)

    def cost(axis: int) -> float:
        each = _instructions(body, extents[axis], axis, target.lanes)
        if axis >= len(shape):  # no register tile, and lanes to add up at the end
            return 1.6 * each + 8 / math.prod(extents[len(shape) :])
        # Among equals, take the weights' axis. Channels then stay innermost from layer to layer.
        has_weights = fold and any(read.is_packable and read.strides[axis] for read in reads(body))
        return each * (0.85 if has_weights else 1)

    candidates = [axis for axis in reversed(range(len(extents))) if extents[axis] > 1]
    if fold and fold.is_grouped:  # each lane needs an integer sum of its own, for one output
        _, weights = reads(fold.term)
        parallel = [axis for axis in candidates if axis < len(shape)]
        candidates = [axis for axis in parallel if weights.strides[axis]] or parallel
    return min(candidates, key=cost, default=None)


def _instructions(expression: Expression, extent: int, axis: int, lanes: int) -> float:
    """An estimate of the instructions for each element, with vectors along `axis`."""
    share = math.ceil(extent / lanes) / extent  # of one vector instruction
    total = 0.0
    for part in parts(expression, into_folds=False):
        if isinstance(part, Apply):
            total += share * (_APPROXIMATION_COST if is_approximated(part.function) else 1)
        elif isinstance(part, Read):
            is_gathered = part.row is not None and part.row.stride(axis) != 0
            is_one_load = part.is_packable or (part.stride(axis) in (0, 1) and not is_gathered)
            total += share if is_one_load else 1.5
    return total


def _dot_product_tile(shape: Shape) -> _Tile:
    """With vectors along a reduce axis, a few rows of the longest parallel axis share each turn."""
    longest = max(range(len(shape)), key=shape.__getitem__)
    return _Tile(1, longest, min(shape[longest], _DOT_PRODUCT_ROWS))


def _fastest_tile(fold: Fold, shape: Shape, axis: int, target: Target) -> _Tile:
    factors, needed = reads(fold.term), math.ceil(shape[axis] / target.lanes)

    def cycles(tile: _Tile) -> float:
        """An estimate for one row of the result."""
        height = 1 if tile.row_axis is None else shape[tile.row_axis]
        total = 0.0
        for rows, down in spans(height, tile.rows):
            for vectors, across in spans(needed, tile.vectors):
                loads = sum(
                    (vectors if read.stride(axis) else 1)
                    * (rows if read.stride(tile.row_axis) else 1)
                    for read in factors
                )
                # A core does two multiply-adds and two loads a cycle. Each sum must wait four
                # cycles for its last term, so fewer than eight sums are no faster than eight.
                total += down * across * (max(rows * vectors, loads, 8) + 0.1 * loads + 0.5)
        return total / height

    return min(_possible_tiles(shape, axis, needed, tile_registers(fold, target)), key=cycles)


def tile_registers(fold: Fold, target: Target) -> int:
    """How many vector registers a tile may use for its sums and the loads that they share."""
    if fold.is_grouped:  # a product of integers needs a register before it is added
        return target.registers // target.sums_for_each_pair - 1
    return target.registers


def _possible_tiles(shape: Shape, axis: int, needed: int, registers: int) -> Iterator[_Tile]:
    """`needed` vectors would cover the whole of `axis`."""
    row_axes = [other for other in range(len(shape)) if other != axis and shape[other] > 1]
    for row_axis in [None, *row_axes]:
        most_rows = 1 if row_axis is None else min(shape[row_axis], _LONGEST_SIDE)
        for rows in range(1, most_rows + 1):
            for vectors in range(1, min(needed, _LONGEST_SIDE) + 1):
                shared_by_rows = vectors if rows > 1 else 0  # loaded once, so they need registers
                fits = rows * vectors + shared_by_rows < registers
                # A single row is bound by memory, so it must split into equal streams.
                if fits and (rows > 1 or vectors == needed or vectors % MEMORY_STREAMS == 0):
                    yield _Tile(vectors, row_axis, rows)
