"""The pass that merges axes, so that loops are as few and as long as they can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hopline.codegen.expressions import Fold, Read, dense_strides, reads
from hopline.codegen.loops import LoopNest
from hopline.program.value import Shape


class _Run(NamedTuple):
    """Neighbouring axes that every access walks as if they were one."""

    extent: int
    innermost: int


def merge_axes(nest: LoopNest) -> LoopNest:
    """Axes of size one go too. The result has at least one parallel axis."""
    order = sorted(range(len(nest.shape)), key=lambda axis: -nest.into.strides[axis])
    outer = _runs(nest.shape, [read.strides for read in reads(nest.statement)], order)
    inner: list[_Run] = []
    if fold := nest.fold:
        strides = [read.inner for read in reads(fold)]
        inner = sorted(_runs(fold.extents, strides, reduce_order(fold)))  # the longest innermost
        if fold.is_grouped:
            inner.sort(key=lambda run: run.innermost == len(fold.extents) - 1)

    def change(read: Read) -> Read:
        strides = tuple(read.strides[run.innermost] for run in outer) or (0,)
        within = tuple(read.inner[run.innermost] for run in inner) if read.inner else ()
        return replace(read, strides=strides, inner=within)

    merged = nest.with_accesses(change, tuple(run.extent for run in inner))
    shape = tuple(run.extent for run in outer) or (1,)
    return LoopNest.untiled(merged.into, merged.expression, shape, nest.sources)


def reduce_order(fold: Fold) -> list[int]:
    """The Fold's axes as the signal lies in memory, outermost first."""
    signals = [read.inner for read in reads(fold) if not read.is_packable]
    lead = signals[0] if signals else dense_strides(fold.extents)
    return sorted(range(len(fold.extents)), key=lambda axis: -abs(lead[axis]))


def _runs(extents: Shape, strides: Sequence[Shape], order: Sequence[int]) -> list[_Run]:
    runs: list[_Run] = []
    for axis in order:
        extent = extents[axis]
        if extent <= 1:
            continue
        if runs and all(each[runs[-1].innermost] == each[axis] * extent for each in strides):
            extent *= runs.pop().extent
        runs.append(_Run(extent, axis))
    return runs
