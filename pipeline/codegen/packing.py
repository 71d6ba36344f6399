"""The passes that rearrange weights ahead of time, into the order in which a nest reads them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hopline.codegen.expressions import Buffer, Panels, Read, dense_strides
from hopline.codegen.loops import LoopNest
from hopline.codegen.merging import reduce_order
from hopline.codegen.tiling import memory_streams
from hopline.program.value import Array, Shape


def align_weights(nest: LoopNest) -> LoopNest:
    """Lays out a Fold's weights as its signal is laid out, so that its axes can be merged."""
    if not (fold := nest.fold):
        return nest
    rank = len(nest.shape)
    order = [*range(rank), *(rank + axis for axis in reduce_order(fold))]

    def aligned(read: Read) -> Read:
        return _in_order(read, nest.extents, order) if read.is_packable and read.inner else read

    return nest.with_accesses(aligned)


def pack_weights(nest: LoopNest) -> LoopNest:
    """Makes the lanes of each vector of weights adjacent. The nest must be tiled."""
    axis = nest.vector_axis
    assert axis is not None

    def packed(read: Read) -> Read:
        if not read.is_packable or not read.stride(axis):
            return read
        if read.inner and nest.axes[axis].role == "parallel":
            return _in_panels(read, nest.extents, Panels(axis, _panel_width(nest, axis)))
        return with_innermost(read, nest.extents, axis)

    return nest.with_accesses(packed)


def _panel_width(nest: LoopNest, axis: int) -> int:
    """Where memory is the limit, a tile spans several panels, so that it reads several streams."""
    tile, lanes = nest.axes[axis].tile, nest.axes[axis].lanes
    most = memory_streams(nest, axis)
    return tile // max(count for count in range(1, most + 1) if tile // lanes % count == 0)


def _in_order(read: Read, extents: Shape, order: Sequence[int]) -> Read:
    """A dense copy of what `read` reads, with its axes in `order`, outermost first."""
    strides = read.strides + read.inner
    sizes = tuple(size if stride else 1 for size, stride in zip(extents, strides, strict=False))
    packed = functools.partial(_reordered, read, sizes, tuple(order))
    dense = dense_strides(sizes, order)
    new = tuple(stride if size > 1 else 0 for size, stride in zip(sizes, dense, strict=True))
    rank = len(read.strides)
    buffer = replace(read.buffer, size=math.prod(sizes), arranged=packed)
    return Read(buffer, new[:rank], inner=new[rank:])


def _reordered(read: Read, sizes: Shape, order: Sequence[int]) -> Array:
    assert read.buffer.arranged is not None
    data, strides = read.buffer.arranged(), read.strides + read.inner
    stored = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
    dense = zip(sizes, strides, dense_strides(sizes, stored), strict=True)
    if math.prod(sizes) == data.size and all(size == 1 or a == b for size, a, b in dense):
        # It reads each value once, so the axes only change places, and nothing need be copied.
        view = data.reshape([sizes[axis] for axis in stored]).transpose(np.argsort(stored))
    else:
        in_bytes = [stride * data.itemsize for stride in strides]
        view = as_strided(data.ravel()[read.offset :], sizes, in_bytes)
    return view.transpose(order)


def with_innermost(read: Read, extents: Shape, axis: int) -> Read:
    """A dense copy of the weights that `read` reads, with neighbours along `axis` adjacent."""
    others = [other for other in range(len(read.strides + read.inner)) if other != axis]
    return _in_order(read, extents, [*others, axis])


def _in_panels(read: Read, extents: Shape, panels: Panels) -> Read:
    """A tile then reads each of its panels from start to end. The last is padded with zeros."""
    axis, width = panels.axis, panels.width
    dense = with_innermost(read, extents, axis)
    reduced = zip(extents[len(read.strides) :], read.inner, strict=True)
    depth = math.prod(extent for extent, stride in reduced if stride)
    padded = -(-extents[axis] // width) * width
    packed = functools.partial(_cut_into_panels, dense.buffer, depth, extents[axis], width)
    strides = [stride // extents[axis] * padded for stride in dense.strides]
    strides[axis] = depth
    inner = tuple(stride // extents[axis] * width for stride in dense.inner)
    buffer = replace(read.buffer, size=dense.buffer.size // extents[axis] * padded, arranged=packed)
    return Read(buffer, tuple(strides), inner=inner, panels=panels)


def _cut_into_panels(buffer: Buffer, depth: int, columns: int, width: int) -> Array:
    assert buffer.arranged is not None
    rows = buffer.arranged().reshape(-1, depth, columns)
    if columns % width:
        rows = np.pad(rows, ((0, 0), (0, 0), (0, -columns % width)))
    return rows.reshape(len(rows), depth, -1, width).swapaxes(1, 2)
