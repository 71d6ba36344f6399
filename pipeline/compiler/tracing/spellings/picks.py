"""Indices and masks that only pad, frame, reshape or take the last step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from hopline.compiler.tracing.calls import Call, Ref
from hopline.compiler.tracing.spellings.new_calls import instead_of, on_the_way
from hopline.compiler.tracing.spellings.padding import Padding, pad_call
from hopline.compiler.tracing.spellings.sources import picks_along
from hopline.program.operations import resized
from hopline.program.ops import moved_order


def index_as_moves(call: Call) -> list[Call] | None:
    """`x[mask]` with no step hidden, regular picks, and `x[arange(batch), lengths - 1]`."""
    x, indices = call.args["self"], call.args["indices"]
    if _is_full_mask(indices):
        return _reshape_call(call, x)
    if (found := picks_along(call)) and found[1].ndim in (1, 2):
        return (_picks_as_padding if found[1].ndim == 1 else _picks_as_frames)(call, *found)
    rows, *between, last = indices if len(indices) > 1 else [None, None]
    axis = len(indices) - 1
    if rows is None or rows.dtype == torch.bool or rows.shape != x.shape[:1] or any(between):
        return None
    is_last_step = last and _holds_only(last, x.shape[axis] - 1) and len(last.shape) < 2
    if not is_last_step or not _holds_only(rows, torch.arange(x.shape[0])):
        return None
    return [instead_of(call, torch.ops.aten.select.int, self=x, dim=axis, index=-1)]


def index_put_as_view(call: Call) -> list[Call] | None:
    """`y[mask] = values`, where no step is padding."""
    values, result = call.args["values"], call.outputs[0]
    fills_all = math.prod(values.shape) == math.prod(result.shape) and not call.args["accumulate"]
    if not fills_all or not _is_full_mask(call.args["indices"]):
        return None
    return _reshape_call(call, values)


def gather_as_slice(call: Call) -> list[Call] | None:
    """`x.gather(dim, lengths - 1)`."""
    x, index = call.args["self"], call.args["index"]
    axis = call.args["dim"] % max(len(x.shape), 1)
    if index.shape != resized(x.shape, axis, 1) or not _holds_only(index, x.shape[axis] - 1):
        return None
    operator = torch.ops.aten.slice.Tensor
    return [instead_of(call, operator, self=x, dim=axis, start=-1, end=None, step=1)]


def _picks_as_padding(call: Call, axis: int, picks: Tensor) -> list[Call] | None:
    """`x[..., arange(-3, n).clamp(min=0)]`."""
    x = call.args["self"]
    size, before = x.shape[axis], int((picks == 0).sum()) - 1
    after = len(picks) - before - size
    clamped = (torch.arange(len(picks)) - before).clamp(0, size - 1)
    if before < 1 or size < 2 or not picks.equal(clamped):
        return None
    return [pad_call(call, x, axis, [before, after], Padding("replicate"))]


def _picks_as_frames(call: Call, axis: int, picks: Tensor) -> list[Call] | None:
    """`x[..., starts[:, None] + arange(size)]`, or with the frames on the second axis."""
    if min(picks.shape) < 2:
        return None
    is_transposed = bool(picks[0, 1] != picks[0, 0] + 1)
    rows = picks.T if is_transposed else picks
    (count, width), start, hop = rows.shape, int(rows[0, 0]), int(rows[1, 0] - rows[0, 0])
    wanted = start + hop * torch.arange(count)[:, None] + torch.arange(width)
    if start < 0 or hop < 1 or not rows.equal(wanted):
        return None
    x, aten = call.args["self"], torch.ops.aten
    cut = instead_of(call, aten.slice.Tensor, self=x, dim=axis, start=start, end=None, step=1)
    x = on_the_way(cut, resized(x.shape, axis, x.shape[axis] - start))
    framed = instead_of(call, aten.unfold.default, self=x, dimension=axis, size=width, step=hop)
    x = on_the_way(framed, (*resized(x.shape, axis, (x.shape[axis] - width) // hop + 1), width))
    calls = [cut, framed]
    if count < x.shape[axis]:
        calls.append(
            instead_of(call, aten.slice.Tensor, self=x, dim=axis, start=0, end=count, step=1)
        )
        x = on_the_way(calls[-1], resized(x.shape, axis, count))
    order = moved_order(len(x.shape), -1, axis if is_transposed else axis + 1)
    return [*calls, instead_of(call, aten.permute.default, self=x, dims=order)]


def _holds_only(ref: Ref | None, wanted: Any) -> bool:
    return ref is not None and ref.value is not None and bool((ref.value == wanted).all())


def _is_full_mask(indices: list[Ref | None]) -> bool:
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and not any(skipped)
    return is_mask and _holds_only(mask, True)


def _reshape_call(call: Call, x: Ref) -> list[Call]:
    shape = list(call.outputs[0].shape)
    return [instead_of(call, torch.ops.aten.reshape.default, self=x, shape=shape)]
