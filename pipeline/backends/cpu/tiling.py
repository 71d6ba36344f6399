"""Chooses how a kernel walks its axes: what to merge, vectorise, tile and pack."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hopline.backends.cpu.expressions import (
    Apply,
    Buffer,
    Expression,
    Fold,
    Read,
    dense_strides,
    fold_in,
    parts,
    reads,
    rewrite,
)
from hopline.program.value import Shape

_DEAR = {"exp", "log", "sin", "cos", "tanh", "atan", "erf", "sigmoid", "pow"}
_CACHED_WEIGHTS = 32768  # elements that stay close while rows stream past
_MOST_STREAMS = 4  # through memory at once. One alone gets about half of the bandwidth


@dataclass(frozen=True)
class Target:
    lanes: int  # float32 values in a vector register
    registers: int
    weights: str = "fp32"
    """How large weights are stored: also fp16 or int8. Arithmetic is always in float32."""


@dataclass(frozen=True)
class Tiling:
    """Axes count the kernel's own, then its Fold's inner ones."""

    vector_axis: int
    vectors: int = 1
    row_axis: int | None = None
    rows: int = 1
    panels_first: bool = False
    panels: int = 1
    """That a tile's weights are spread over. Each is a run of memory of its own."""


def _stride(read: Read, axis: int) -> int:
    return (read.strides + read.inner)[axis]


def _cost(expression: Expression, extent: int, axis: int, lanes: int) -> float:
    """Instructions for each element, with vectors along `axis`."""
    share = math.ceil(extent / lanes) / extent
    total = 0.0
    for part in parts(expression, into_folds=False):
        if isinstance(part, Apply):
            total += share * (12 if part.op in _DEAR else 1)
        elif isinstance(part, Read):
            gathered = part.row is not None and _stride(part.row, axis) != 0
            in_line = part.is_packable or (_stride(part, axis) in (0, 1) and not gathered)
            total += share if in_line else 1.5
    return total


def vector_axis(expression: Expression, shape: Shape, target: Target) -> int | None:
    fold = fold_in(expression)
    body, extents = (fold.body, shape + fold.extents) if fold else (expression, shape)

    def cost(axis: int) -> float:
        each = _cost(body, extents[axis], axis, target.lanes)
        if axis >= len(shape):  # no register tile, and lanes to add up at the end
            return 1.6 * each + 8 / math.prod(extents[len(shape) :])
        # Among equals, take the weights' axis: channels then stay innermost from layer to layer.
        weighted = fold and any(r.is_packable and r.strides[axis] for r in reads(body))
        return each * (0.85 if weighted else 1)

    return min((a for a in reversed(range(len(extents))) if extents[a] > 1), key=cost, default=None)


def memory_order(expression: Expression, shape: Shape, target: Target) -> list[int]:
    """The layout in which `expression` is cheapest to store, outermost axis first."""
    fold = fold_in(expression)

    def weight(read: Read) -> tuple[bool, int]:
        touched = (size for size, stride in zip(shape, read.strides, strict=True) if stride)
        return not read.is_packable, math.prod(touched)

    lead = max(reads(fold or expression), key=weight)
    innermost = vector_axis(expression, shape, target)

    def depth(axis: int) -> tuple[bool, bool, float]:
        return axis == innermost, shape[axis] > 1, -abs(lead.strides[axis] or math.inf)

    return sorted(range(len(shape)), key=depth)


def _merged(
    extents: Shape, strides: Sequence[Shape], order: Sequence[int]
) -> list[tuple[int, int]]:
    """The size and innermost axis of each run of axes that every read walks evenly."""
    runs: list[tuple[int, int]] = []
    for axis in (axis for axis in order if extents[axis] > 1):
        if runs and all(each[runs[-1][1]] == each[axis] * extents[axis] for each in strides):
            runs[-1] = (runs[-1][0] * extents[axis], axis)
        else:
            runs.append((extents[axis], axis))
    return runs


def merge_axes(store: Apply, shape: Shape) -> tuple[Expression, Shape]:
    """`store` writes its second argument to its first. The result has at least one axis."""
    order = sorted(range(len(shape)), key=lambda axis: -reads(store)[0].strides[axis])
    outer = _merged(shape, [read.strides for read in reads(store)], order)
    inner: list[tuple[int, int]] = []
    if fold := fold_in(store):
        moving = [read.inner for read in reads(fold) if not read.is_packable]
        lead = moving[0] if moving else dense_strides(fold.extents)
        order = sorted(range(len(fold.extents)), key=lambda axis: -abs(lead[axis]))
        store = _weights_in_order(store, fold, shape, order)
        fold = fold_in(store) or fold
        inner = sorted(_merged(fold.extents, [read.inner for read in reads(fold)], order))

    def change(read: Read) -> Read:
        strides = tuple(read.strides[axis] for _, axis in outer) or (0,)
        within = tuple(read.inner[axis] for _, axis in inner) if read.inner else ()
        return replace(read, strides=strides, inner=within)

    merged = rewrite(store, change, tuple(size for size, _ in inner))
    return merged, tuple(size for size, _ in outer) or (1,)


def _weights_in_order(store: Apply, fold: Fold, shape: Shape, inner_order: list[int]) -> Apply:
    order = [*range(len(shape)), *(len(shape) + axis for axis in inner_order)]

    def change(read: Read) -> Read:
        wanted = read.is_packable and read.inner
        return relaid(read, shape + fold.extents, order) if wanted else read

    changed = rewrite(store, change)
    assert isinstance(changed, Apply)
    return changed


def relaid(read: Read, extents: Shape, order: Sequence[int]) -> Read:
    """Constant data, copied into the order in which it will be read."""
    data, strides = read.buffer.data, read.strides + read.inner
    assert data is not None
    sizes = tuple(size if stride else 1 for size, stride in zip(extents, strides, strict=False))
    view = as_strided(data[read.offset :], sizes, [stride * data.itemsize for stride in strides])
    packed = np.ascontiguousarray(view.transpose(order)).ravel()
    dense = dense_strides(sizes, order)
    new = tuple(stride if size > 1 else 0 for size, stride in zip(sizes, dense, strict=True))
    rank = len(read.strides)
    return Read(Buffer(packed.size, read.dtype, "weights", packed), new[:rank], 0, new[rank:])


def in_panels(read: Read, extents: Shape, axis: int, width: int) -> Read:
    """Weights as panels `width` wide along `axis`, each read from start to end in one pass.

    Inside a panel the lanes are adjacent. The stride along `axis` holds between panels only.
    """
    order = [other for other in range(len(extents)) if other != axis]
    dense = relaid(read, extents, [*order, axis])
    assert dense.buffer.data is not None
    depth = math.prod(
        size for size, s in zip(extents[len(read.strides) :], read.inner, strict=True) if s
    )
    rows = dense.buffer.data.reshape(-1, depth, extents[axis])
    rows = np.pad(rows, ((0, 0), (0, 0), (0, -extents[axis] % width)))
    packed = rows.reshape(len(rows), depth, -1, width).swapaxes(1, 2).ravel()
    strides = [stride // extents[axis] * rows.shape[2] for stride in dense.strides]
    strides[axis] = depth
    inner = tuple(stride // extents[axis] * width for stride in dense.inner)
    return Read(Buffer(packed.size, read.dtype, "weights", packed), tuple(strides), 0, inner)


def choose_tiling(expression: Expression, shape: Shape, target: Target) -> Tiling:
    fold = fold_in(expression)
    axis = vector_axis(expression, shape, target)
    if axis is None or fold is None:
        return Tiling(axis or 0)
    leaves = reads(fold)
    others = [other for other in range(len(shape)) if other != axis and shape[other] > 1]
    if axis >= len(shape):
        row = max(others, key=shape.__getitem__, default=None)
        return Tiling(axis, 1, row, 1 if row is None else min(shape[row], 4))
    needed = math.ceil(shape[axis] / target.lanes)
    options = [
        Tiling(axis, vectors, row, rows)
        for row in [None, *others]
        for rows in range(1, 2 if row is None else min(shape[row], 12) + 1)
        for vectors in range(1, min(needed, 12) + 1)
        if rows * vectors + (vectors if rows > 1 else 0) < target.registers
        and (rows > 1 or vectors == needed or vectors % _MOST_STREAMS == 0)
    ]

    def cycles(tiling: Tiling) -> float:
        height = 1 if tiling.row_axis is None else shape[tiling.row_axis]
        total = 0.0
        for rows, down in spans(height, tiling.rows):
            for vectors, across in spans(needed, tiling.vectors):
                loads = sum(
                    (vectors if leaf.strides[axis] else 1)
                    * (rows if tiling.row_axis is not None and leaf.strides[tiling.row_axis] else 1)
                    for leaf in leaves
                )
                # Two multiply-adds and two loads a cycle; a sum waits four cycles for the last.
                total += down * across * (max(rows * vectors, loads, 8) + 0.1 * loads + 0.5)
        return total / height

    weights = max((leaf.buffer.size for leaf in leaves if leaf.strides[axis]), default=0)
    best, is_large = min(options, key=cycles), weights > _CACHED_WEIGHTS
    most = _MOST_STREAMS if is_large or best.rows == 1 else 1
    panels = max(count for count in range(1, most + 1) if best.vectors % count == 0)
    return replace(best, panels_first=is_large, panels=panels)


def spans(extent: int, size: int) -> list[tuple[int, int]]:
    """The size and count of the whole tiles along an axis, then of the one left over."""
    return [span for span in ((size, extent // size), (extent % size, 1)) if all(span)]
