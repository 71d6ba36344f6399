"""What rules build a Program with. Each function simplifies what it can, then makes operations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from hopline.program.operations import (
    Body,
    Broadcast,
    Concat,
    Conv,
    History,
    Input,
    Matmul,
    Parameter,
    Reduce,
    Result,
    Scan,
    Slice,
    State,
    Take,
    Transpose,
)
from hopline.program.operations import resized as resized
from hopline.program.value import (
    DOUBLE,
    FLOAT,
    INT,
    DType,
    Shape,
    Value,
    cast,
    constant,
    in_order,
    make,
    reshape,
    with_rank,
)


def placeholder(kind: Literal["input", "state"], name: str, shape: Shape, dtype: DType) -> Value:
    """An input, or a piece of state, which is zero when a stream starts."""
    return Value.of(Input(name, shape, dtype) if kind == "input" else State(name, shape, dtype))


def transpose(x: Value, order: Sequence[int]) -> Value:
    if isinstance(earlier := x.op, Transpose):
        x, order = x.args[0], [earlier.order[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, tuple(x.shape[axis] for axis in order))
    return make(Transpose(tuple(order)), x)


def moved_order(ndim: int, source: int, target: int) -> list[int]:
    order = [axis for axis in range(ndim) if axis != source % ndim]
    order.insert(target % ndim, source % ndim)
    return order


def move_axis(x: Value, source: int, target: int) -> Value:
    return transpose(x, moved_order(x.ndim, source, target))


def narrow(x: Value, axis: int, start: int, count: int, stride: int = 1) -> Value:
    return x if count == x.shape[axis] else make(Slice(axis, start, count, stride), x)


def broadcast(x: Value, shape: Shape) -> Value:
    x = with_rank(x, len(shape))
    return x if x.shape == shape else make(Broadcast(shape), x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    dtype = np.result_type(*(part.dtype for part in parts))
    if dtype.kind == "f" and not any(part.dtype == DOUBLE for part in parts):
        dtype = FLOAT
    return make(Concat(axis), *(cast(part, dtype) for part in parts))


def pad(x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    filler = constant(fill, x.dtype)
    head, tail = (broadcast(filler, resized(x.shape, axis, size)) for size in (before, after))
    return concat([head, x, tail], axis)


def take(table: Value, index: Value, axis: int = 0) -> Value:
    """`numpy.take`. Indices are clamped, since steps outside the signal hold anything."""
    rows = move_axis(table, axis, 0)
    index = cast(index, INT).map("max", 0).map("min", rows.shape[0] - 1)
    taken = make(Take(), rows, index)
    before = range(index.ndim, index.ndim + axis)
    return transpose(taken, [*before, *range(index.ndim), *range(before.stop, taken.ndim)])


def windows(x: Value, axis: int, size: int, stride: int, dilation: int = 1) -> Value:
    """`Tensor.unfold`: each window's steps go on a new last axis."""
    starts = np.arange(0, x.shape[axis] - (size - 1) * dilation, stride)
    index = constant(starts[:, None] + np.arange(size) * dilation)
    return move_axis(take(x, index, axis), axis + 1, -1)


def reduce(kind: str, x: Value, axes: Iterable[int]) -> Value:
    """A sum, max or min that keeps its axes, at size one."""
    x = cast(x, INT) if x.dtype.kind == "b" else x
    over = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if kind == "sum" and over and not x.size:  # generated loops take at least one turn
        return constant(np.zeros(Reduce(kind, over).result((x,))[0]), x.dtype)
    return make(Reduce(kind, over), x) if over else x


def matmul(a: Value, b: Value, exact: bool = False) -> Value:
    """Of matrices, or broadcast stacks of them. An `exact` one is never run in low precision."""
    rank = max(a.ndim, b.ndim)
    a, b = with_rank(a, rank), with_rank(b, rank)
    if a.dtype == b.dtype == FLOAT and a.shape[-1] != 1:
        return make(Matmul(exact), a, b)
    terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    shape, _ = Matmul().result((a, b))
    return reshape(reduce("sum", terms, [rank - 1]), shape)


def conv(x: Value, weight: Value, stride: Shape, dilation: Shape, groups: int) -> Value:
    """Without padding, of (batch, channels, *space) and (outputs, channels / groups, *taps)."""
    op = Conv(stride, dilation, groups)
    if DOUBLE in (x.dtype, weight.dtype):
        return _conv_by_product(op, x, weight)
    return make(op, cast(x, FLOAT), cast(weight, FLOAT))


def _conv_by_product(op: Conv, x: Value, weight: Value) -> Value:
    """Backends convolve only float32, so float64 multiplies the weights with unfolded windows."""
    shape, _ = op.result((x, weight))
    batch, groups, space = x.shape[0], op.groups, range(2, x.ndim)
    for axis, stride, dilation in zip(space, op.stride, op.dilation, strict=True):
        x = windows(x, axis, weight.shape[axis], stride, dilation)
    x = transpose(x, [0, 1, *range(space.stop, x.ndim), *space])
    terms = weight.size // weight.shape[0]
    patches = reshape(x, (batch, groups, terms, x.size // (batch * groups * terms)))
    filters = reshape(weight, (groups, weight.shape[0] // groups, terms))
    return reshape(matmul(filters, patches), shape)


def history(x: Value, axis: int, steps: int, name: str) -> Value:
    """`x`, after the `steps` steps that came before it. Those are state, and start at zero."""
    return make(History(axis, steps, name), x) if steps else x


Turn = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]


def scan(
    turn: Turn, state: Sequence[Value], xs: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """Run `state, ys = turn(state, frames)` along axis 0. Gives the last state and all ys."""
    if xs[0].shape[0] == 1:
        last, ys = turn(list(state), [reshape(x, x.shape[1:]) for x in xs])
        return last, [reshape(y, (1, *y.shape)) for y in ys]
    carried = [Value.of(Parameter("carried", s.shape, s.dtype)) for s in state]
    frames = [Value.of(Parameter("frame", x.shape[1:], x.dtype)) for x in xs]
    updated, emitted = turn(carried, frames)
    whole = loop([*state, *xs], carried, frames, updated, emitted)
    results = [make(Result(index), whole) for index in range(len(state) + len(emitted))]
    return results[: len(state)], results[len(state) :]


def loop(
    given: Sequence[Value],
    carried: Sequence[Value],
    frames: Sequence[Value],
    updated: Sequence[Value],
    emitted: Sequence[Value],
) -> Value:
    """The `Scan` itself. What depends on no parameter stays outside it, and is computed once."""
    inside: dict[Value, None] = dict.fromkeys([*carried, *frames])
    for value in in_order([*updated, *emitted]):
        if any(arg in inside for arg in value.args):
            inside[value] = None
    values = tuple(value for value in inside if not isinstance(value.op, Parameter))
    read = itertools.chain(updated, emitted, *(value.args for value in values))
    outside = dict.fromkeys(value for value in read if value not in inside)
    body = Body(values, tuple(carried), tuple(frames), tuple(updated), tuple(emitted))
    return Value.of(Scan(body, count=given[len(carried)].shape[0]), *given, *outside)
