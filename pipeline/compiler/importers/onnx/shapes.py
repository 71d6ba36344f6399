"""Operators that read or change shapes, and those that make a tensor from a shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.importers.onnx.registry import (
    OPERATORS,
    Call,
    Integers,
    integers,
    number,
    operator,
    torch_dtype,
)
from hopline.compiler.rounding import ceil_div

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}

OPERATORS |= {
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Range": lambda start, end, step: torch.arange(
        number(start), number(end), number(step), dtype=start.dtype
    ),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Tile": lambda x, repeats: x.repeat(integers(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
}


@operator("Constant")
def _constant(
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@operator("ConstantOfShape")
def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    if value is None:
        return torch.zeros(integers(shape))
    return torch.full(integers(shape), value.item(), dtype=value.dtype)


@operator("EyeLike")
def _identity_matrix(x: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size) for size in x.shape)
    return (rows[:, None] + k == columns).to(torch_dtype(dtype) if dtype else x.dtype)


@operator("Trilu")
def _triangle(x: Tensor, k: Tensor | int | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else number(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)


# No other runtime draws the same numbers from a node's `seed`, so it is ignored.
@operator("RandomNormal", "RandomNormalLike")
def _normal_noise(
    like: Tensor | None = None,
    *,
    shape: Any = None,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    return torch.randn(**_noise_form(like, shape, dtype)) * scale + mean


@operator("RandomUniform", "RandomUniformLike")
def _uniform_noise(
    like: Tensor | None = None,
    *,
    shape: Any = None,
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    return torch.rand(**_noise_form(like, shape, dtype)) * (high - low) + low


def _noise_form(like: Tensor | None, shape: Any, dtype: int) -> dict[str, Any]:
    default = torch.float32 if like is None else like.dtype
    size = shape if like is None else like.shape
    return {"size": size, "dtype": torch_dtype(dtype) if dtype else default}


@operator("Reshape")
def _reshape(x: Tensor, shape: Integers, allowzero: int = 0, *, call: Call) -> Tensor:
    node, target = call.node, integers(shape)
    copied = [axis for axis, size in enumerate(target) if size == 0 and not allowzero]
    exported = node.input_shape
    # With a -1, a shape that the graph works out would fit the exported size too.
    is_fixed = call.sizes.have_changed and (all(node.is_constant[1:]) or -1 not in target)
    for axis in copied:
        target[axis] = (is_fixed and exported and exported[axis]) or x.shape[axis]
    if is_fixed:
        target = call.sizes.reshaped(exported, x, target)
    elif node.is_signal[0] and all(node.is_constant[1:]):
        target = _without_stale_length(x, target)
    return x.reshape(target)


def _without_stale_length(x: Tensor, target: list[int]) -> list[int]:
    """Even with a dynamic time axis, torch's exporter writes its example's length into the reshape
    after an LSTM. That reshape only adds or drops axes of size 1, so the right length is plain.
    """
    axes = [axis for axis, size in enumerate(target) if size != 1]
    sizes = [size for size in x.shape if size != 1]
    if -1 in target or len(axes) != len(sizes):
        return target
    stale = [axis for axis, size in zip(axes, sizes, strict=True) if target[axis] != size]
    return [-1 if [axis] == stale else size for axis, size in enumerate(target)]


@operator("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    return x.squeeze(integers(axes))


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    added = integers(axes)
    rank = x.ndim + len(added)
    for axis in sorted(axis % rank for axis in added):
        x = x.unsqueeze(axis)
    return x


@operator("Expand")
def _expand(x: Tensor, shape: Tensor, *, call: Call) -> Tensor:
    target = integers(shape)
    if call.sizes.have_changed and call.node.is_constant[1]:
        target = [1] * (x.ndim - len(target)) + target
        target = call.sizes.expanded(call.node.input_shape, x, target)
    return x.expand(np.broadcast_shapes(tuple(x.shape), tuple(target)))


@operator("Split")
def _split(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> tuple[Tensor, ...]:
    if split is None:
        return tuple(x.split(ceil_div(x.shape[axis], len(call.node.outputs)), axis))
    return tuple(x.split(integers(split), axis))


@operator("Pad")
def pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    padded = range(x.ndim) if axes is None else integers(axes)
    given = integers(pads)
    edges = [(0, 0)] * x.ndim
    for index, axis in enumerate(padded):
        edges[axis] = (given[index], given[index + len(padded)])
    if mode == "constant":
        return pad_last_axes(x, edges, value=0 if value is None else number(value))
    if x.ndim == 1:
        return pad_last_axes(x[None], edges, _PAD_MODES[mode])[0]
    # In these modes, torch pads all but the first two axes. We move those to the end in turn.
    count = max(x.ndim - 2, 1)
    x = pad_last_axes(x, edges[-count:], _PAD_MODES[mode])
    for axis, edge in enumerate(edges[:-count]):
        if any(edge):
            last = [*[(0, 0)] * (count - 1), edge]
            x = pad_last_axes(x.movedim(axis, -1), last, _PAD_MODES[mode]).movedim(-1, axis)
    return x


def pad_last_axes(
    x: Tensor, edges: list[tuple[int, int]], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`edges` has the amounts before and after each axis, in the order of the axes."""
    return F.pad(x, [amount for edge in reversed(edges) for amount in edge], mode, value)


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":  # torch has the channel outermost
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)  # type: ignore[no-any-return]
