"""Slices, look-ups and scatters.

Exporters write slices, frames and assignments to a slice as tables of indices. No stream can follow
an arbitrary table along time, so a regular one becomes the slice or `unfold` that it came from.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.importers.onnx.registry import (
    OPERATORS,
    Call,
    Integers,
    integers,
    number,
    operator,
)
from hopline.compiler.importers.onnx.shapes import pad
from hopline.program.value import Array

_OPEN_END = 2**63 - 1
_MEANS_OPEN_END = 10**9  # exporters write anything from this up for "to the end"
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}

OPERATORS |= {
    "Compress": lambda x, keep, axis=None: (x.flatten() if axis is None else x).index_select(
        axis or 0, keep.nonzero()[:, 0]
    ),
    "NonZero": lambda x: x.nonzero().T,
}


def _sliced(x: Tensor, axis: int, start: int, end: int = _OPEN_END, step: int = 1) -> Tensor:
    """Python's own slicing would leave the call out at lengths where it changes nothing."""
    part: Tensor = torch.ops.aten.slice(x, axis, start, end, step)
    return part


@operator("Slice")
def _slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
    *,
    call: Call,
) -> Tensor:
    first, last = integers(starts), integers(ends)
    along = range(len(first)) if axes is None else integers(axes)
    strides = [1] * len(first) if steps is None else integers(steps)
    is_fixed = call.sizes.have_changed and all(call.node.is_constant[1:3])
    for axis, start, end, step in zip(along, first, last, strides, strict=True):
        if step < 0:  # place p is place -1 - p of the reversed axis
            start = max(start, -x.shape[axis])
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        elif is_fixed:
            start, end = call.sizes.sliced(call.node.input_shape, x, axis, start, end)
        start = 0 if start <= -_MEANS_OPEN_END else start
        x = _sliced(x, axis, start, _OPEN_END if end >= _MEANS_OPEN_END else end, step)
    return x


def _strides(index: Array) -> list[int] | None:
    """How much the index rises along each of its axes, if it does so evenly."""
    if min(index.shape) < 2:
        return None
    strides = [int(np.diff(index, axis=axis).flat[0]) for axis in range(index.ndim)]
    is_even = all((np.diff(index, axis=axis) == step).all() for axis, step in enumerate(strides))
    return strides if is_even and min(strides) > 0 else None


def _covering(first: int, last: int, step: int, x: Tensor, axis: int, call: Call | None) -> slice:
    """The slice from one place to another. `call` is given if the file stores them as numbers."""
    end = last + 1
    if call and call.sizes.have_changed:
        first, end = call.sizes.sliced(call.node.input_shape, x, axis, first, end)
        return slice(first, end, step)
    return slice(first, _OPEN_END if last + step >= x.shape[axis] >= end else end, step)


def take_known(x: Tensor, axis: int, index: Tensor, stored_in: Call | None = None) -> Tensor:
    """A look-up with an index that does not depend on the signal's values."""
    if not index.ndim:
        return x.select(axis, int(index))
    places = index.numpy()
    if not places.size or places.min() < 0 or (places.max() >= x.shape[axis] and not stored_in):
        return _take(x, axis, index)
    strides = _strides(places) if index.ndim <= 2 else None
    if strides is None:
        stretched = _stretched(x, axis, places)
        return _take(x, axis, index) if stretched is None else stretched
    part = _covering(int(places.min()), int(places.max()), strides[0], x, axis, stored_in)
    if index.ndim == 1:
        return _sliced(x, axis, part.start, part.stop, part.step)
    span = (index.shape[1] - 1) * strides[1] + 1
    frames = _sliced(x, axis, part.start, part.stop).unfold(axis, span, part.step)
    return frames[..., :: strides[1]].movedim(-1, axis + 1)


def _stretched(x: Tensor, axis: int, places: Array) -> Tensor | None:
    """For places that repeat each step equally often, but for the two ends, as upsampling does."""
    if places.ndim > 1 or places[-1] != x.shape[axis] - 1 or (np.diff(places) < 0).any():
        return None
    counts = np.bincount(places - places[0])
    if len(counts) < 3 or not counts[1] or (counts[1:-1] != counts[1]).any():
        return None
    factor = int(counts[1])
    before, after = int(counts[0]) - factor, int(counts[-1]) - factor
    x = _sliced(x, axis, int(places[0])).unsqueeze(axis + 1)
    x = x.expand(*x.shape[: axis + 1], factor, *x.shape[axis + 2 :]).flatten(axis, axis + 1)
    x = _sliced(x, axis, max(-before, 0), after if after < 0 else _OPEN_END)
    if before <= 0 and after <= 0:
        return x
    return pad(x, [max(before, 0), max(after, 0)], axes=[axis], mode="edge")  # type: ignore[no-any-return]


def _take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x[(slice(None),) * axis + (index.long(),)]


@operator("Gather")
def _gather(x: Tensor, index: Tensor, axis: int = 0, *, call: Call) -> Tensor:
    from_signal, by_signal = call.node.is_signal
    if by_signal or (index.ndim and not from_signal):
        return _take(x, axis % x.ndim, index)
    return take_known(x, axis % x.ndim, index, call if call.node.is_constant[1] else None)


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


@operator("GatherElements")
def _gather_elements(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(index, x.shape[axis]))


@operator("GatherND")
def _gather_slices(x: Tensor, index: Tensor, batch_dims: int = 0, *, call: Call) -> Tensor:
    if index.shape[-1] == 1 and not batch_dims:
        return _gather(x, index.squeeze(-1), call=call)  # type: ignore[no-any-return]
    batches = [
        torch.arange(size).reshape(-1, *[1] * (index.ndim - 2 - axis))
        for axis, size in enumerate(index.shape[:batch_dims])
    ]
    return x[(*batches, *index.unbind(-1))]


@operator("ScatterElements", "Scatter")
def _scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    index = _from_start(index, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, _REDUCTIONS[reduction])


def _box(places: Array) -> list[range] | None:
    """The ranges whose product is these places, in this order. `places` has a row for each."""
    if not places.size or places.min() < 0:
        return None
    sides = []
    for column in places.T:
        first, last = int(column[0]), int(column[-1])
        second = int(column[(column != first).argmax()])
        sides.append(range(first, last + 1, max(second - first, 1)))
    if math.prod(map(len, sides)) != len(places):
        return None
    lines = [np.arange(side.start, side.stop, side.step) for side in sides]
    grid = np.stack(np.meshgrid(*lines, indexing="ij", copy=False), -1)
    return sides if np.array_equal(grid.reshape(places.shape), places) else None


@operator("ScatterND")
def _scatter_slices(
    x: Tensor, index: Tensor, updates: Tensor, reduction: str = "none", *, call: Call
) -> Tensor:
    depth = index.shape[-1]
    is_known = not call.node.is_signal[1] and reduction == "none"
    if is_known and (box := _box(index.numpy().reshape(-1, depth))):
        stored_in = call if call.node.is_constant[1] else None
        part = result = x.clone()
        for axis, side in enumerate(box):
            cut = _covering(side[0], side[-1], side.step, x, axis, stored_in)
            part = _sliced(part, axis, cut.start, cut.stop, cut.step)
        part.copy_(updates.reshape(part.shape))
        return result
    rows = torch.zeros(index.shape[:-1], dtype=torch.int64)
    for axis, place in enumerate(index.unbind(-1)):
        rows = rows * x.shape[axis] + _from_start(place, x.shape[axis])
    table = x.flatten(0, depth - 1)
    updates = updates.reshape(-1, *table.shape[1:])
    rows = rows.reshape(-1, *[1] * (table.ndim - 1)).expand(updates.shape)
    return _scatter_elements(table, rows, updates, 0, reduction).reshape(x.shape)  # type: ignore[no-any-return]


@operator("TopK")
def _top(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Any, ...]:
    """Of equal values, ONNX takes the earlier ones, which torch's `topk` does not promise."""
    ordered = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(each.narrow(axis, 0, number(k)) for each in ordered)


@operator("OneHot")
def _one_hot(index: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    classes = int(depth)
    is_hot = _from_start(index.long(), classes).unsqueeze(-1) == torch.arange(classes)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)
