"""Convolution and pooling, in one to three dimensions"""

from __future__ import annotations

import math
from typing import Any

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal
from hopline.program import ops
from hopline.program.value import Shape, Value, constant, reshape


def _each(values: Any, count: int) -> Shape:
    """A setting for each of `count` axes, where torch also takes one for all."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (count // len(values))


def _convolve(x: Signal, weight: Value, stride: Shape, dilation: Shape, groups: int) -> Signal:
    if x.axis == 1:
        raise Refusal("takes time as its channels", WINDOWED)
    along = max(x.axis or 0, 2)  # time, or any spatial axis if time is on the batch axis or absent
    span = (weight.shape[along] - 1) * dilation[along - 2] + 1
    value, time = axes.frames(x, along, span, stride[along - 2])
    return Signal(ops.conv(value, weight, stride, dilation, groups), time)


def _dilated(weight: Value, axis: int, dilation: int) -> Value:
    """With zeros between its taps."""
    taps = weight.shape[axis]
    column = reshape(weight, ops.resized(weight.shape, axis, taps, 1))
    spaced = ops.pad(column, axis + 1, 0, dilation - 1)
    flat = reshape(spaced, ops.resized(weight.shape, axis, taps * dilation))
    return ops.narrow(flat, axis, 0, (taps - 1) * dilation + 1)


def _transposed(x: Signal, weight: Value, stride: Shape, dilation: Shape, groups: int) -> Signal:
    """In polyphase form: a plain convolution gives each phase, and the phases are interleaved.

    The result runs on to a whole number of strides.
    """
    space = range(2, x.ndim)
    rank = len(space)
    outputs = weight.shape[1]  # of one group
    for axis, step, spread in zip(space, stride, dilation, strict=True):
        weight = _dilated(weight, axis, spread)
        weight = ops.pad(weight, axis, 0, -weight.shape[axis] % step)
    taps = [size // step for size, step in zip(weight.shape[2:], stride, strict=True)]
    # To (groups, inputs, outputs), and then (taps, phases) for each spatial axis, taps reversed.
    split = [size for pair in zip(taps, stride, strict=True) for size in pair]
    weight = reshape(weight, (groups, weight.shape[0] // groups, outputs, *split))
    tap_axes = range(3, weight.ndim, 2)
    for axis, count in zip(tap_axes, taps, strict=True):
        weight = ops.take(weight, constant(range(count)[::-1]), axis)
    # Each phase becomes output channels of its own: (groups * phases * outputs, inputs, *taps).
    weight = ops.transpose(weight, [0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes])
    weight = reshape(weight, (groups * math.prod(stride) * outputs, *weight.shape[rank + 2 :]))
    for axis, count in zip(space, taps, strict=True):
        x = axes.pad(x, axis, count - 1, count - 1)
    y = _convolve(x, weight, (1,) * rank, (1,) * rank, groups)
    # Each spatial axis is joined with its phases, which interleaves them.
    y = y.regroup(1, 1, groups, *stride, outputs)
    pairs = (axis for index in range(rank) for axis in (rank + 3 + index, 2 + index))
    y = y.permute([0, 1, rank + 2, *pairs]).merge_axes(1)
    for axis in space:
        y = y.merge_axes(axis)
    return y


@rule(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"), frames=True)
@rule("convolution", "_convolution", frames=True)
def convolution(
    op: Operation,
    x: Signal,
    weight: Signal,
    bias: Signal | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    output_padding: Any = 0,
    transposed: bool = False,
) -> Signal:
    if weight.time:
        raise Refusal("has weights that change with time", "Multiply unfolded frames instead.")
    rank = weight.ndim - 2
    batched = x.ndim == weight.ndim
    if not batched:
        x = axes.padding_filled(x).regroup(0, 0, 1)
    stride, dilation = _each(stride, rank), _each(dilation, rank)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]
    if isinstance(padding, str):
        edges = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        edges = [(edge, edge) for edge in _each(padding, rank)]
    if transposed or "transpose" in op.name:
        y = _transposed(axes.padding_filled(x), weight.value, stride, dilation, groups)
        for axis, extra in enumerate(_each(output_padding, rank)):
            surplus = -spans[axis] % stride[axis]
            y = axes.pad(y, axis + 2, -edges[axis][0], extra - edges[axis][1] - surplus)
    else:
        # Time is padded last: its history then holds the other axes' padding too.
        for axis in sorted(range(2, x.ndim), key=lambda axis: axis == x.axis):
            x = axes.pad(x, axis, *edges[axis - 2])
        y = _convolve(x, weight.value, stride, dilation, groups)
    if bias is not None:
        y = y + bias.regroup(1, 0, *[1] * rank)
    return y if batched else y.regroup(0, 1)


@rule(*(f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in "123"), frames=True)
def pool(
    op: Operation,
    x: Signal,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    dilation: Any = 1,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Signal:
    rank = int(op.name[-2])  # as in avg_pool2d
    kind = "sum" if op.name.startswith("avg") else "max"
    sizes, strides = _each(kernel_size, rank), _each(stride or kernel_size, rank)
    edges, gaps = _each(padding, rank), _each(dilation, rank)
    by_axis = list(zip(range(x.ndim - rank, x.ndim), sizes, strides, edges, gaps, strict=True))

    def pooled(y: Signal, edge_fill: float, overhang_fill: float) -> Signal:
        for axis, size, step, edge, gap in by_axis:
            # With ceil_mode, the last window may reach past the padding.
            overhang = min(step - 1, (size - 1) * gap - edge) if ceil_mode else 0
            y = axes.pad(y, axis, edge, edge, edge_fill)
            y = axes.pad(y, axis, 0, overhang, overhang_fill)
            y = axes.unfold(y, axis, size, step, gap).reduce(kind, [-1]).regroup(x.ndim, 1)
        return y

    if kind == "max":
        return pooled(x, -math.inf, -math.inf)
    has_short_windows = ceil_mode or (any(edges) and not count_include_pad)
    if divisor_override or not has_short_windows:
        return pooled(x, 0, 0) / (divisor_override or math.prod(sizes))
    # Windows at the edges count fewer steps. Pooling ones in the same way gives each count.
    x = axes.padding_filled(x)
    sums = pooled(x, 0, 0)
    ones = x.like(ops.broadcast(constant(1.0), x.shape))
    return sums / pooled(ones, count_include_pad, 0)
