"""Shapes and joins"""

from __future__ import annotations

import math
from typing import Any

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.padding import extend_in_time
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.probes import Varying
from hopline.compiler.tracing.spellings.sources import RESHAPES as RESHAPES
from hopline.program import ops
from hopline.program.value import reshape


@rule(*RESHAPES, linear=True, varying=True, moves=True)
def change_shape(op: Operation, x: Signal) -> Signal:
    if x.time is None:
        return Signal(reshape(x.value, op.shape))
    axis = _axis_in_window(op, x.time.axis) if op.clock.window else op.output_time_axis()
    before, after = op.shape[:axis], op.shape[axis + 1 :]
    old_sizes = (math.prod(x.shape[: x.time.axis]), math.prod(x.shape[x.time.axis + 1 :]))
    if x.time.mirrored and old_sizes == (math.prod(before), math.prod(after)):
        # Time stays a whole axis, so its mirrored padding can still wait for a later rule.
        return x.rearranged(reshape(x.value, (*before, x.time.steps, *after)), axis)
    return axes.padding_filled(x).reshape_around_time(before, after)


def _axis_in_window(op: Operation, axis: int) -> int:
    """A fixed window never grows, so time is followed only while it stays a whole axis."""
    old = op.traced("self").first.shape
    for new, size in enumerate(op.shape):
        if size == old[axis] and math.prod(op.shape[:new]) == math.prod(old[:axis]):
            return new
    raise Refusal("mixes time with another axis")


@rule("permute", linear=True, moves=True)
def permute(op: Operation, x: Signal, dims: list[int]) -> Signal:
    return x.permute(dims) if x.ndim else x


def swapped(ndim: int, first: int, second: int) -> list[int]:
    order = list(range(ndim))
    order[first], order[second] = order[second], order[first]
    return order


@rule("transpose", linear=True, moves=True)
def transpose(op: Operation, x: Signal, dim0: int, dim1: int) -> Signal:
    return x.permute(swapped(x.ndim, dim0, dim1)) if x.ndim else x


@rule("expand", linear=True, varying=True)
def expand(op: Operation, x: Signal) -> Signal:
    shape = op.shape
    x = x.with_rank(len(shape))
    if x.time is None and op.output.growing and not op.block:
        return op.lowering.times.repeated(x, op.output)
    if x.time:
        if len(op.output.growing) > 1:
            raise Refusal("pairs every step with every other", WINDOWED)
        shape = ops.resized(shape, x.time.axis, x.shape[x.time.axis])
    return x.rearranged(ops.broadcast(x.value, shape), x.axis or 0)


@rule("repeat", linear=True, varying=True)
def repeat(op: Operation, x: Signal, repeats: list[Any]) -> Signal:
    x = x.with_rank(len(repeats))
    for axis, count in enumerate(repeats):
        if isinstance(count, Varying) and (x.time or x.shape[axis] > 1):
            raise Refusal("repeats by a count that depends on the input's length")
        if not isinstance(count, Varying) and count > 1:
            if x.axis == axis:
                raise Refusal("repeats the whole signal", WINDOWED)
            x = axes.concat([x] * count, axis)
    return expand(op, x)


@rule("cat", linear=True)
def concatenate(op: Operation, tensors: list[Signal], dim: int = 0) -> Signal:
    axis = dim % len(op.shape)
    # torch skips a tensor of shape (0,), such as an empty cache, whatever the others' rank.
    tensors = [x for x in tensors if x.shape != (0,)] or tensors
    if any(x.axis == axis for x in tensors):
        return extend_in_time(op, tensors, axis)
    return axes.concat([x for x in tensors if x.value.size] or tensors, axis)


@rule("unfold", linear=True, frames=True)
def unfold(op: Operation, x: Signal, dimension: int, size: int, step: int) -> Signal:
    return axes.unfold(x, dimension % x.ndim, size, step)


@rule("as_strided", linear=True, varying=True)
def strided(op: Operation, x: Signal) -> Signal:
    """The tracer has already made frames, slices and transposes of those that are such."""
    raise Refusal("reads memory across its axes", "Cut frames with Tensor.unfold.")


@rule("col2im", linear=True, varying=True)
def fold(
    op: Operation,
    x: Signal,
    output_size: Any,
    kernel_size: Any,
    dilation: Any,
    padding: Any,
    stride: Any,
) -> Signal:
    """`F.fold`, which is also the overlap-add of `istft`."""
    if set(dilation) != {1}:
        raise Refusal("with dilation is not supported")
    lead = x.ndim - 2
    blocks = []  # how many patches lie along each of the two axes, or 0 along time
    for size, kernel, edge, step in zip(output_size, kernel_size, padding, stride, strict=True):
        blocks.append(0 if isinstance(size, Varying) else (size + 2 * edge - kernel) // step + 1)
    x = x.regroup(lead, 1, x.shape[lead] // math.prod(kernel_size), *kernel_size)
    if x.axis != x.ndim - 1:
        x = x.regroup(x.ndim - 1, 1, *blocks)
    elif blocks[0]:
        x = x.reshape_around_time((*x.shape[:-1], blocks[0]), ())
    else:
        x = x.reshape_around_time(x.shape[:-1], (blocks[1],))
    # To (..., channels, patches down, their height, patches across, their width).
    x = x.permute([*range(lead + 1), -2, -4, -1, -3])
    for axis, edge, step in zip((lead + 1, lead + 2), padding, stride, strict=True):
        x = axes.crop(axes.overlap_add(x, axis, step), axis, edge)
        if time := x.time_along(axis):
            length = time.length.then(1, -edge)  # the usual case, which spares a search
            is_known = op.surely_has(length, time.rate, axis, step)
            x = axes.with_length(x, length if is_known else op.measured_length(time))
        else:
            x = axes.pad(x, axis, 0, op.shape[axis] - x.shape[axis])
    return x
