"""Constructors for the Program's structural, linear and stateful operations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopline.program.value import (
    DOUBLE,
    FLOAT,
    INT,
    DType,
    Shape,
    Value,
    cast,
    constant,
    make,
    reshape,
)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def placeholder(op: str, name: str, shape: Shape, dtype: DType) -> Value:
    """An `input`, a `state` (zero when a stream starts) or a scan's `parameter`."""
    return Value(op, (), shape, dtype, {"name": name})


def transpose(x: Value, order: Sequence[int]) -> Value:
    if x.op == "transpose":
        x, order = x.args[0], [x.attrs["order"][axis] for axis in order]
    order = tuple(order)
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return make("transpose", (x,), shape, x.dtype, lambda a: a.transpose(order), order=order)


def moved_order(ndim: int, source: int, target: int) -> list[int]:
    order = [axis for axis in range(ndim) if axis != source % ndim]
    order.insert(target % ndim, source % ndim)
    return order


def move_axis(x: Value, source: int, target: int) -> Value:
    return transpose(x, moved_order(x.ndim, source, target))


def narrow(x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    if count == x.shape[axis]:
        return x
    index = (slice(None),) * axis + (slice(start, start + count * step, step),)
    shape = resized(x.shape, axis, count)
    return make(
        "slice", (x,), shape, x.dtype, lambda a: a[index], axis=axis, start=start, step=step
    )


def broadcast(x: Value, shape: Shape) -> Value:
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    if x.shape == shape:
        return x
    return make("broadcast", (x,), shape, x.dtype, lambda a: np.broadcast_to(a, shape))


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    dtype = np.result_type(*(part.dtype for part in parts))
    if dtype.kind == "f" and not any(part.dtype == DOUBLE for part in parts):
        dtype = FLOAT
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    args = tuple(cast(part, dtype) for part in parts)
    return make("concat", args, shape, dtype, lambda *a: np.concatenate(a, axis), axis=axis)


def pad(x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    filler = constant(fill, x.dtype)
    head, tail = (broadcast(filler, resized(x.shape, axis, size)) for size in (before, after))
    return concat([head, x, tail], axis)


def take(table: Value, index: Value, axis: int = 0) -> Value:
    """`numpy.take`. Indices are clamped, since steps outside the signal hold anything."""
    rows = move_axis(table, axis, 0)
    index = cast(index, INT).map("max", 0).map("min", rows.shape[0] - 1)
    shape = index.shape + rows.shape[1:]
    taken = make("take", (rows, index), shape, table.dtype, lambda array, at: array[at])
    before = range(index.ndim, index.ndim + axis)
    return transpose(taken, [*before, *range(index.ndim), *range(before.stop, taken.ndim)])


def windows(x: Value, axis: int, size: int, step: int, dilation: int = 1) -> Value:
    """`Tensor.unfold`: each window's steps go on a new last axis."""
    starts = np.arange(0, x.shape[axis] - (size - 1) * dilation, step)
    index = constant(starts[:, None] + np.arange(size) * dilation)
    return move_axis(take(x, index, axis), axis + 1, -1)


_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.sum, "max": np.max, "min": np.min}


def reduce(kind: str, x: Value, axes: Iterable[int]) -> Value:
    """A sum, max or min that keeps its axes, at size one."""
    x = cast(x, INT) if x.dtype.kind == "b" else x
    over = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if not over:
        return x
    shape = tuple(1 if axis in over else size for axis, size in enumerate(x.shape))

    def fold(array: Any) -> Any:
        return _REDUCTIONS[kind](array, over, keepdims=True)

    return make("reduce", (x,), shape, x.dtype, fold, kind=kind, axes=over)


def matmul(a: Value, b: Value, exact: bool = False) -> Value:
    """Of matrices, or broadcast stacks of them. An `exact` one is never run in half precision."""
    rank = max(a.ndim, b.ndim)
    a, b = (reshape(x, (1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.dtype != FLOAT or b.dtype != FLOAT or a.shape[-1] == 1:
        terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return reshape(reduce("sum", terms, [rank - 1]), shape)
    return make("matmul", (a, b), shape, FLOAT, np.matmul, exact=exact)


def conv(x: Value, weight: Value, stride: Shape, dilation: Shape, groups: int) -> Value:
    """Without padding, of (batch, channels, *space) and (outputs, channels / groups, *kernel)."""
    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    space = ((size - (taps - 1) * spread - 1) // step + 1 for size, taps, step, spread in axes)
    shape = (x.shape[0], weight.shape[0], *space)
    if DOUBLE in (x.dtype, weight.dtype):
        return reshape(_conv_by_product(x, weight, stride, dilation, groups), shape)
    args = (cast(x, FLOAT), cast(weight, FLOAT))
    return make("conv", args, shape, FLOAT, stride=stride, dilation=dilation, groups=groups)


def _conv_by_product(x: Value, weight: Value, stride: Shape, dilation: Shape, groups: int) -> Value:
    """As (batch, groups, outputs in a group, places). Backends convolve only float32."""
    space = range(2, x.ndim)
    for axis, taps, step, spread in zip(space, weight.shape[2:], stride, dilation, strict=True):
        x = windows(x, axis, taps, step, spread)
    x = transpose(x, [0, 1, *range(space.stop, x.ndim), *space])
    terms = weight.size // weight.shape[0]
    patches = reshape(x, (x.shape[0], groups, terms, x.size // (x.shape[0] * groups * terms)))
    return matmul(reshape(weight, (groups, weight.shape[0] // groups, terms)), patches)


def history(x: Value, axis: int, steps: int, name: str) -> Value:
    """`x`, after the `steps` steps that came before it. Those are state, and start at zero."""
    if not steps:
        return x
    shape = resized(x.shape, axis, steps + x.shape[axis])
    value = make("history", (x,), shape, x.dtype, axis=axis, steps=steps)
    value.attrs.setdefault("name", name)
    return value


@dataclass(frozen=True, eq=False)
class Body:
    """One turn of a scan. `values` may also read values from outside it."""

    values: tuple[Value, ...]
    carried: tuple[Value, ...]
    frames: tuple[Value, ...]
    updated: tuple[Value, ...]
    emitted: tuple[Value, ...]


Step = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]


def scan(
    step: Step, state: Sequence[Value], xs: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """Run `state, ys = step(state, frames)` along axis 0. Gives the last state and all ys."""
    count = xs[0].shape[0]
    if count == 1:
        last, ys = step(list(state), [reshape(x, x.shape[1:]) for x in xs])
        return last, [reshape(y, (1, *y.shape)) for y in ys]
    carried = [placeholder("parameter", "carried", s.shape, s.dtype) for s in state]
    frames = [placeholder("parameter", "frame", x.shape[1:], x.dtype) for x in xs]
    updated, emitted = step(carried, frames)
    inside: dict[Value, None] = dict.fromkeys(carried + frames)
    for value in in_order(updated + emitted):
        if any(arg in inside for arg in value.args):
            inside[value] = None
    values = tuple(value for value in inside if value.op != "parameter")
    read = itertools.chain(updated, emitted, *(value.args for value in values))
    outside = dict.fromkeys(value for value in read if value not in inside)
    body = Body(values, tuple(carried), tuple(frames), tuple(updated), tuple(emitted))
    loop = Value("scan", (*state, *xs, *outside), (), FLOAT, {"body": body, "count": count})
    kinds = [(s.shape, s.dtype) for s in state] + [((count, *y.shape), y.dtype) for y in emitted]
    results = [make("result", (loop,), *kind, index=index) for index, kind in enumerate(kinds)]
    return results[: len(state)], results[len(state) :]


def in_order(roots: Iterable[Value]) -> list[Value]:
    """Everything that `roots` need, each value after its arguments."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if ready:
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(done)
