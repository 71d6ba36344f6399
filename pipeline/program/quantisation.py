"""Stores a Program's large weights in fewer bits. Reading them is most of what a live hop costs.

In int8, each group of neighbouring input channels has a scale of its own, so that one large weight
costs only its group precision. The signal is rounded to 16 bits in the same groups. That adds far
less error than the weights have, and lets each group be summed exactly, in integers.

Processors multiply such integers two at a time and add the two products. So the signal and the
weights are both kept as pairs: a channel from the first half of a group, and one from the second.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from hopline.program import ops
from hopline.program.operations import (
    Args,
    BaseOp,
    Constant,
    Conv,
    Matmul,
    Pointwise,
    TensorType,
    require,
    resized,
)
from hopline.program.passes import rewritten
from hopline.program.program import Program
from hopline.program.value import FLOAT, Array, Value, make, reshape

SIGNAL_PAIR, WEIGHT_PAIR = np.dtype("int32"), np.dtype("int16")  # the first is in the low half
_LARGEST_WEIGHT, _LARGEST_SIGNAL = 127, 32767
_LARGEST_GROUP = 64  # channels. Its float32 scale adds a sixteenth to the weights
_LEAST_CHANNELS = 32  # in and out. With fewer, rounding the signal costs more than it saves
_LEAST_QUANTISED = 4096  # elements. Fewer stay in cache, and are often filters that must be exact
_LEAST_PEAK = 1e-30  # so that silence is not divided by zero


@dataclass(frozen=True)
class Pair(Pointwise):
    """Rounds two floats to 16 bits each, and keeps them in one integer."""

    function: str = "pair"

    def result(self, args: Args) -> TensorType:
        return args[0].shape, SIGNAL_PAIR

    def check(self, args: Args) -> None:
        wanted = [(args[0].shape, FLOAT)] * 2
        require([(x.shape, x.dtype) for x in args] == wanted, "it takes two like float32 values")


class _InGroups(BaseOp):
    """A product of (the signal's pairs, the weights' pairs, the signal's scales, the weights')."""

    arity: ClassVar[int | None] = 4

    def result(self, args: Args) -> TensorType:
        return super().result(args[:2])

    def check(self, args: Args) -> None:
        pairs, scales = args[:2], args[2:]
        super().check(scales)
        require([x.dtype for x in pairs] == [SIGNAL_PAIR, WEIGHT_PAIR], "it multiplies pairs")
        require(super().result(pairs) == super().result(scales), "its scales must fit its pairs")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return None

    def multiply_adds(self, args: Args) -> int:
        return 2 * super().multiply_adds(args[:2])


class GroupedMatmul(_InGroups, Matmul):
    """A matrix product in int8."""

    arity = 4


class GroupedConv(_InGroups, Conv):
    """A convolution in int8."""

    arity = 4


def quantised(program: Program, precision: str) -> Program:
    """The Program with the large weights of its products stored as `fp16` or `int8`.

    Only the CPU's code generator can run the result.
    """
    # A solver calls one network several times, and its weights are still stored once.
    is_worth_it, in_groups = functools.cache(_is_worth_it), functools.cache(_weight_in_groups)
    by_output = functools.cache(_weight_by_output)

    def change(product: Value) -> Value:
        if (found := weight_of(product)) is None:
            return product
        position, summed = found
        weight, x = product.args[position], product.args[1 - position]
        if not is_worth_it(weight):
            return product
        if precision == "int8" and not x.is_constant and _is_wide(product.op, weight):
            pairs, scales = in_groups(weight, summed[0])
            if isinstance(product.op, Conv):
                return _grouped_conv(product.op, x, pairs, scales)
            if position == 1:
                return _grouped_matmul(x, pairs, scales)
            return _turned(_grouped_matmul(_turned(x), _turned(pairs), _turned(scales)))
        return _scaled_by_output(product, position, *by_output(weight, summed, precision))

    return rewritten(program, change)


def weight_of(value: Value) -> tuple[int, tuple[int, ...]] | None:
    """Which argument is a weight that may be quantised, and which of its axes are summed over."""
    match value.op:
        case Conv() if value.args[1].is_constant:
            return 1, tuple(range(1, value.ndim))
        case Matmul(exact=False) if value.args[1].is_constant:
            return 1, (value.ndim - 2,)
        case Matmul(exact=False) if value.args[0].is_constant:
            return 0, (value.ndim - 1,)
    return None


def _is_worth_it(weight: Value) -> bool:
    if weight.size < _LEAST_QUANTISED:
        return False
    least, most = weight.array.min(), weight.array.max()
    return bool(np.isfinite([least, most]).all() and least < most)


def _is_wide(op: BaseOp, weight: Value) -> bool:
    if isinstance(op, Conv):
        return min(weight.shape[0] // op.groups, weight.shape[1]) >= _LEAST_CHANNELS
    return min(weight.shape[-2:]) >= _LEAST_CHANNELS


def _turned(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


def _scale_for(weight: Array, axes: tuple[int, ...]) -> Array:
    peak = np.abs(weight).max(axes, keepdims=True)
    return np.where(peak > _LEAST_PEAK, peak / np.float32(_LARGEST_WEIGHT), np.float32(_LEAST_PEAK))


def _weight_by_output(
    weight: Value, summed: tuple[int, ...], precision: str
) -> tuple[Value, Array]:
    """The weight in fewer bits, and its scale for each output."""
    scale = _scale_for(weight.array, summed)
    scaled = weight.array / scale
    stored = np.rint(scaled).astype(np.int8) if precision == "int8" else scaled.astype(np.float16)
    return Value.of(Constant(stored)), scale


def _scaled_by_output(product: Value, position: int, weight: Value, scale: Array) -> Value:
    """Arithmetic stays in float32, and a multiplication restores the scale of each output."""
    if isinstance(product.op, Conv):
        scale = scale.swapaxes(0, 1)  # outputs are the weights' first axis, the result's second
    args = list(product.args)
    args[position] = weight
    scales = Value.of(Constant(np.broadcast_to(scale, product.shape), may_be_replaced=True))
    return Value.of(Pointwise("mul"), Value.of(product.op, *args), scales)


def _grouping(channels: int) -> tuple[int, int]:
    """How many groups hold these channels, and how many pairs each has. Zeros fill the last."""
    groups = -(-channels // _LARGEST_GROUP)
    return groups, -(-channels // (2 * groups))


def _weight_in_groups(weight: Value, axis: int) -> tuple[Value, Value]:
    """Its pairs and its scales, which both have the weight's axes. `axis` holds the channels."""
    rows = np.moveaxis(weight.array, axis, -1)
    *others, channels = rows.shape
    groups, count = _grouping(channels)
    if missing := 2 * groups * count - channels:
        rows = np.pad(rows, [(0, 0)] * len(others) + [(0, missing)])
    rows = rows.reshape(*others, groups, 2 * count)
    scales = _scale_for(rows, (-1,))
    scaled = rows / scales
    np.rint(scaled, out=scaled)
    halves = np.empty((*others, groups, count, 2), np.int8)
    halves[..., 0], halves[..., 1] = scaled[..., :count], scaled[..., count:]
    pairs = halves.view(WEIGHT_PAIR).reshape(*others, groups * count)
    return (
        Value.of(Constant(np.moveaxis(pairs, -1, axis))),
        Value.of(Constant(np.moveaxis(scales[..., 0], -1, axis), may_be_replaced=True)),
    )


def _signal_in_groups(x: Value, axis: int, parts: int = 1) -> tuple[Value, Value]:
    """As `_weight_in_groups`. A grouped convolution's channels come in `parts`.

    Each step has its own scales, so its result owes nothing to the other steps of its hop.
    """
    shape, channels = x.shape, x.shape[axis] // parts
    groups, count = _grouping(channels)
    x = reshape(x, resized(shape, axis, parts, channels))
    x = ops.pad(x, axis + 1, 0, 2 * groups * count - channels)
    x = reshape(x, resized(shape, axis, parts * groups, 2 * count))
    peak = ops.reduce("max", x.map("abs"), [axis + 1])
    scales = peak.map("max", _LEAST_PEAK) * (1 / _LARGEST_SIGNAL)
    gains = 1 / scales
    halves = (ops.narrow(x, axis + 1, start, count) * gains for start in (0, count))
    return (
        reshape(make(Pair(), *halves), resized(shape, axis, parts * groups * count)),
        reshape(scales, resized(shape, axis, parts * groups)),
    )


def _grouped_matmul(x: Value, weight: Value, weight_scales: Value) -> Value:
    pairs, scales = _signal_in_groups(x, x.ndim - 1)
    return Value.of(GroupedMatmul(), pairs, weight, scales, weight_scales)


def _grouped_conv(conv: Conv, x: Value, weight: Value, weight_scales: Value) -> Value:
    shape, _ = conv.result((x, weight))
    for axis, gap in enumerate(conv.dilation, 2):
        if shape[axis] == 1:  # then only the steps under the taps need be rounded
            x = ops.narrow(x, axis, 0, weight.shape[axis], gap)
            conv = replace(conv, dilation=resized(conv.dilation, axis - 2, 1))
    pairs, scales = _signal_in_groups(x, 1, conv.groups)
    op = GroupedConv(conv.stride, conv.dilation, conv.groups)
    return Value.of(op, pairs, weight, scales, weight_scales)
