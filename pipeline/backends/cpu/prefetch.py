"""Fetches a product's next tile of weights while its rows work on the present one.

Otherwise the first rows wait for memory, and memory idles during all the others. A product with
only one tile of rows is left to the processor's own prefetcher, which is the quicker of the two.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hopline.codegen.expressions import Buffer, Read, reads
from hopline.codegen.loops import LoopNest
from hopline.program.value import BYTE


class Prefetch(NamedTuple):
    """A place that starts `ahead` bytes after `weights`, and moves as a read of bytes does."""

    weights: Read
    ahead: int
    place: Read


def prefetch_for(nest: LoopNest) -> Prefetch | None:
    """What to fetch ahead in this nest, if anything.

    The place that is fetched sweeps evenly over the next tile while the nest goes through its rows.
    """
    axis, fold = nest.vector_axis, nest.fold
    weights = next((read for read in reads(fold.term) if read.panels), None) if fold else None
    if axis is None or weights is None or weights.panels is None:
        return None
    item, depth = weights.dtype.itemsize, weights.stride(axis)
    strides = [stride * item for stride in weights.strides]
    share = tile_bytes = nest.axes[axis].tile * depth * item
    for inside in nest.order[nest.order.index(axis) + 1 :]:
        if not weights.stride(inside):
            rows = nest.axes[inside]
            share //= math.ceil(rows.extent / rows.tile)
            strides[inside] = share // rows.tile
    if share == tile_bytes:
        return None
    inner = tuple(stride // weights.panels.width * -(-share // depth) for stride in weights.inner)
    return Prefetch(weights, tile_bytes, Read(Buffer(0, BYTE), tuple(strides), inner=inner))
