"""Follows a tensor back through a trace, to the steps or the number that it copies."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hopline.compiler.tracing.calls import Call, Ref
from hopline.program.operations import resized

RESHAPES = ("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
COPIES = ("clone", "contiguous")
_SPREADS = (*RESHAPES, *COPIES, "expand", "repeat")
_FILLS = {"zeros": 0, "ones": 1, "full": None}


class Steps(NamedTuple):
    """Which steps of `source` a tensor holds along one axis, in their order."""

    source: Ref
    indices: range


def steps_of(ref: Ref, axis: int) -> Steps:
    """Follows a tensor back through the slices, flips and copies along `axis` that made it."""
    picks = []
    while call := ref.call:
        if call.name == "slice" and call.args["dim"] % len(ref.shape) == axis:
            picks.append(slice(call.args["start"], call.args["end"], call.args["step"]))
        elif call.name == "flip" and [dim % len(ref.shape) for dim in call.args["dims"]] == [axis]:
            picks.append(slice(None, None, -1))
        elif call.name not in (*COPIES, "slice") or call.args["self"].shape != ref.shape:
            break
        ref = call.args["self"]
    indices = range(ref.shape[axis])
    for pick in reversed(picks):
        indices = indices[pick]
    return Steps(ref, indices)


def repeated_step(piece: Ref, axis: int) -> Steps | None:
    """The one step that a tensor repeats along `axis`, as `x[..., :1].expand(...)` does."""
    one_step = resized(piece.shape, axis, 1)
    around = math.prod(one_step[:axis]), math.prod(one_step[axis + 1 :])
    ref = piece
    while (call := ref.call) and (call.name in _SPREADS or _multiplies_by(call, 1)):
        source = call.args["self"]
        if call.name not in RESHAPES:
            old = (1,) * (len(ref.shape) - len(source.shape)) + source.shape
            for grown in (dim for dim, size in enumerate(old) if size != ref.shape[dim]):
                if old[grown] > 1 or (math.prod(old[:grown]), math.prod(old[grown:])) != around:
                    return None
        ref = source
    if call and call.name == "index" and ref.shape == piece.shape:  # as in x[..., [0, 0]]
        picks = picks_along(call)
        if not picks or picks[0] != axis or picks[1].ndim != 1 or len(picks[1].unique()) != 1:
            return None
        source, indices = steps_of(call.args["self"], axis)
        return Steps(source, indices[int(picks[1][0]) :][:1])
    if call and call.name == "select":
        ref, index = call.args["self"], call.args["index"]
        if call.args["dim"] % len(ref.shape) != axis or resized(ref.shape, axis, 1) != one_step:
            return None
        source, indices = steps_of(ref, axis)
        return Steps(source, indices[index:][:1])
    return steps_of(ref, axis) if ref.shape == one_step else None


def fill_of(ref: Ref) -> float | None:
    """The number that a tensor was filled with, as by `zeros` or `new_full`."""
    while (call := ref.call) and call.name in (*_SPREADS, "to"):
        ref = call.args["self"]
    if call and _multiplies_by(call, 0):
        return 0
    if not ref.shape and ref.value is not None and not ref.dtype.is_complex:
        return ref.value.item()
    kind = call.name.removeprefix("new_").removesuffix("_like") if call else ""
    if not call or kind not in _FILLS:
        return None
    fill = call.args.get("fill_value", _FILLS[kind])
    return fill if isinstance(fill, int | float) else None


def _multiplies_by(call: Call, number: int) -> bool:
    if call.name != "mul" or not isinstance(call.args["self"], Ref):
        return False
    other = call.args["other"]
    return bool((fill_of(other) if isinstance(other, Ref) else other) == number)


def picks_along(call: Call) -> tuple[int, Tensor] | None:
    """For `x[..., picks]`, where those are integers that do not come from the input."""
    *skipped, picks = call.args["indices"]
    if any(skipped) or picks is None or picks.value is None or picks.dtype == torch.bool:
        return None
    return len(skipped), picks.value
