"""Decides which of a Program's values get memory, and so what each kernel fuses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hopline.backends.cpu.expressions import (
    Apply,
    Buffer,
    Cursor,
    Expression,
    Fold,
    Read,
    dense_strides,
    fold_in,
    parts,
    reads,
    reshaped_strides,
    rewrite,
)
from hopline.backends.cpu.narrowing import narrowed
from hopline.backends.cpu.tiling import Target, memory_order
from hopline.program.ops import resized
from hopline.program.program import Program
from hopline.program.value import FLOAT, POINTWISE, Array, DType, Shape, Value, constant

_LARGEST_EXPRESSION = 48


@dataclass(frozen=True)
class Store:
    into: Read
    expression: Expression
    shape: Shape


@dataclass(eq=False)
class Loop:
    count: int
    steps: list[Store | Loop] = field(default_factory=list)


@dataclass(frozen=True)
class StateLayout:
    """Where a piece of state lives. A history's steps end at `newest`, plus its ring position."""

    read: Read
    shape: Shape
    axis: int | None = None
    newest: int = 0
    ring: Cursor | None = None


def _from(read: Read, axis: int, start: int) -> Read:
    return replace(read, offset=read.offset + start * read.strides[axis])


def _restrided(x: Expression, change: Callable[[Shape], Iterable[int]]) -> Expression:
    return rewrite(x, lambda read: replace(read, strides=tuple(change(read.strides))))


def _product(*factors: Read) -> Apply:
    widened = (x if x.dtype == FLOAT else Apply("widen", (x,), FLOAT) for x in factors)
    return Apply("mul", tuple(widened), FLOAT)


class Schedule:
    """`steps` run in order. Inputs, then outputs, are the `io` arrays."""

    def __init__(self, program: Program, target: Target) -> None:
        self.steps: list[Store | Loop] = []
        self.state: dict[str, StateLayout] = {}
        self._target, self._inputs = target, list(program.inputs)
        self._lazy: dict[Value, Any] = {}
        self._uses = Counter([*program.outputs, *program.updates.values()])
        for value in program.walk():
            self._uses.update(set(value.args))
            if value.op == "scan":
                self._uses.update(value.attrs["body"].updated + value.attrs["body"].emitted)
        self._run(program.values)
        for index, output in enumerate(program.outputs, len(self._inputs)):
            into = self._allocate(output.shape, output.dtype, area="io", address=index)
            self.steps.append(Store(into, self._lazy[output], output.shape))
        self._overwrite([self._lazy[s] for s in program.updates], list(program.updates.values()))

    def _run(self, values: Iterable[Value]) -> None:
        for value in values:
            kind = "pointwise" if value.op in POINTWISE or value.op == "cast" else value.op
            self._lazy[value] = getattr(self, f"_{kind}")(value, *value.args)
            if value.op != "scan":
                large = sum(1 for _ in parts(self._lazy[value])) > _LARGEST_EXPRESSION
                if large or self._uses[value] > 1:
                    self._stored(value)

    @staticmethod
    def _allocate(
        shape: Shape, dtype: DType, order: Sequence[int] | None = None, **where: Any
    ) -> Read:
        return Read(Buffer(math.prod(shape), dtype, **where), dense_strides(shape, order))

    def _order(self, value: Value) -> list[int]:
        return memory_order(self._lazy[value], value.shape, self._target)

    def _copied(self, value: Value, order: Sequence[int] | None) -> Read:
        into = self._allocate(value.shape, value.dtype, order)
        self.steps.append(Store(into, self._lazy[value], value.shape))
        return into

    def _stored(self, value: Value, direct: bool = False) -> Read:
        """The value as a read of memory; with `direct`, one that is no look-up."""
        lazy = self._lazy[value]
        if not isinstance(lazy, Read) or (direct and lazy.row):
            lazy = self._lazy[value] = self._copied(value, self._order(value))
        return lazy

    def _overwrite(self, places: Sequence[Read], values: Sequence[Value]) -> None:
        """Write all values at once, though they may read what they replace."""
        replaced = {place.buffer for place in places}
        sources = [
            self._copied(value, None)
            if any(read.buffer in replaced for read in reads(self._lazy[value]))
            else self._lazy[value]
            for value in values
        ]
        for place, source, value in zip(places, sources, values, strict=True):
            self.steps.append(Store(place, source, value.shape))

    def _constant(self, value: Value) -> Read:
        array = value.array
        if array.size and (array == array.flat[0]).all():
            array = array[(slice(1),) * array.ndim]
        elif 0 in array.strides:
            array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        data = np.array(array).ravel()
        dense = dense_strides(np.shape(array))
        strides = tuple(s if n > 1 else 0 for s, n in zip(dense, np.shape(array), strict=True))
        return Read(Buffer(data.size, value.dtype, "weights", data), strides)

    def _input(self, value: Value) -> Read:
        index = self._inputs.index(value.attrs["name"])
        return self._allocate(value.shape, value.dtype, area="io", address=index)

    def _state(self, value: Value) -> Read:
        read = self._allocate(value.shape, value.dtype, area="state")
        self.state[value.attrs["name"]] = StateLayout(read, value.shape)
        return read

    def _broadcast(self, value: Value, x: Value) -> Expression:
        if x.shape == value.shape:
            return self._lazy[x]  # type: ignore[no-any-return]
        sizes = x.shape  # stored first, so that no element is computed twice
        return _restrided(
            self._stored(x), lambda old: (s * (n > 1) for s, n in zip(old, sizes, strict=True))
        )

    def _pointwise(self, value: Value, *args: Value) -> Apply:
        folding = [arg for arg in dict.fromkeys(args) if fold_in(self._lazy[arg])]
        for arg in folding[1:]:
            self._stored(arg)
        operands = {arg: self._broadcast(value, arg) for arg in args}
        return Apply(value.op, tuple(operands[arg] for arg in args), value.dtype)

    def _reshape(self, value: Value, x: Value) -> Expression:
        def fits(strides: Shape) -> bool:
            return reshaped_strides(strides, x.shape, value.shape) is not None

        lazy = self._lazy[x]
        regroups = [n for n in x.shape if n > 1] != [n for n in value.shape if n > 1]
        if not all(fits(read.strides) for read in reads(lazy)) or (regroups and fold_in(lazy)):
            order = self._order(x)
            lazy = self._copied(x, order if fits(dense_strides(x.shape, order)) else None)
        return _restrided(lazy, lambda old: reshaped_strides(old, x.shape, value.shape) or ())

    def _transpose(self, value: Value, x: Value) -> Expression:
        return _restrided(self._lazy[x], lambda old: (old[axis] for axis in value.attrs["order"]))

    def _slice(self, value: Value, x: Value) -> Expression:
        axis, start, step = (value.attrs[name] for name in ("axis", "start", "step"))
        moved = rewrite(self._lazy[x], lambda read: _from(read, axis, start))
        return _restrided(moved, lambda old: resized(old, axis, old[axis] * step))

    def _concat(self, value: Value, *pieces: Value) -> Read:
        axis, start = value.attrs["axis"], 0
        lead = max(pieces, key=lambda piece: (not piece.is_constant, piece.size))
        joined = self._allocate(value.shape, value.dtype, self._order(lead))
        for piece in pieces:
            self.steps.append(Store(_from(joined, axis, start), self._lazy[piece], piece.shape))
            start += piece.shape[axis]
        return joined

    def _take(self, value: Value, table: Value, index: Value) -> Read:
        rows = self._stored(table, direct=True)
        if index.is_constant and (steps := _even_steps(index.array)) is not None:
            strides = tuple(step * rows.strides[0] for step in steps) + rows.strides[1:]
            return replace(_from(rows, 0, int(index.array.flat[0])), strides=strides)
        row = self._stored(index, direct=True)
        row = replace(row, strides=row.strides + (0,) * (table.ndim - 1))
        strides = (0,) * index.ndim + rows.strides[1:]
        return replace(rows, strides=strides, row=row, row_stride=rows.strides[0])

    def _reduce(self, value: Value, x: Value) -> Fold:
        axes = value.attrs["axes"]
        body = self._stored(x) if fold_in(self._lazy[x]) else self._lazy[x]

        def change(read: Read) -> Read:
            outer = tuple(0 if axis in axes else s for axis, s in enumerate(read.strides))
            return replace(read, strides=outer, inner=tuple(read.strides[axis] for axis in axes))

        extents = tuple(x.shape[axis] for axis in axes)
        return Fold(value.attrs["kind"], rewrite(body, change), extents, value.dtype)

    def _factor(self, x: Value) -> tuple[Read, Shape]:
        read = self._stored(x, direct=True)
        return read, tuple(s * (n > 1) for s, n in zip(read.strides, x.shape, strict=True))

    def _narrowed(self, weight: Value, summed: tuple[int, ...]) -> tuple[Value, Array | None]:
        narrow, scale = narrowed(weight, summed, self._target.weights)
        if narrow is not weight:
            self._lazy[narrow] = self._constant(narrow)
        return narrow, scale

    def _scaled(self, product: Expression, scale: Array | None, shape: Shape) -> Expression:
        if scale is None:
            return product
        return Apply(
            "mul", (product, self._constant(constant(np.broadcast_to(scale, shape)))), FLOAT
        )

    def _matmul(self, value: Value, a: Value, b: Value) -> Expression:
        scale = None
        if b.is_constant and not value.attrs["exact"]:
            b, scale = self._narrowed(b, (-2,))
        elif a.is_constant and not value.attrs["exact"]:
            a, scale = self._narrowed(a, (-1,))
        (left, by_a), (right, by_b) = self._factor(a), self._factor(b)
        left = replace(left, strides=(*by_a[:-1], 0), inner=by_a[-1:])
        right = replace(right, strides=(*by_b[:-2], 0, by_b[-1]), inner=by_b[-2:-1])
        return self._scaled(
            Fold("sum", _product(left, right), a.shape[-1:], FLOAT), scale, value.shape
        )

    def _conv(self, value: Value, x: Value, weight: Value) -> Expression:
        weight, scale = self._narrowed(weight, tuple(range(1, weight.ndim)))
        (signal, by_x), (filters, by_weight) = self._factor(x), self._factor(weight)
        groups, space = value.attrs["groups"], by_x[2:]
        outputs = value.shape[1] // groups
        steps = (s * k for s, k in zip(space, value.attrs["stride"], strict=True))
        taps = (s * k for s, k in zip(space, value.attrs["dilation"], strict=True))
        by_group = by_x[1] * weight.shape[1]
        signal = replace(signal, strides=(by_x[0], by_group, 0, *steps), inner=(by_x[1], *taps))
        by_output = (0, by_weight[0] * outputs, by_weight[0], *[0] * len(space))
        filters = replace(filters, strides=by_output, inner=by_weight[1:])
        grouped = Value("grouped", (), resized(value.shape, 1, groups, outputs), value.dtype)
        self._lazy[grouped] = Fold("sum", _product(signal, filters), weight.shape[1:], value.dtype)
        scale = None if scale is None else scale.swapaxes(0, 1)
        return self._scaled(self._reshape(value, grouped), scale, value.shape)

    def _history(self, value: Value, x: Value) -> Read:
        axis, steps = value.attrs["axis"], value.attrs["steps"]
        fresh = x.shape[axis]
        capacity = -(-(steps + fresh) // fresh) * fresh
        shape = value.shape if steps <= fresh else resized(x.shape, axis, 2 * capacity)
        memory = self._allocate(shape, value.dtype, self._order(x), area="state")
        if steps <= fresh:
            kept = resized(x.shape, axis, steps)
            self.steps.append(Store(memory, _from(memory, axis, fresh), kept))
            self.steps.append(Store(_from(memory, axis, steps), self._lazy[x], x.shape))
            self.state[value.attrs["name"]] = StateLayout(memory, shape, axis, steps + fresh)
            return memory
        # A ring that is written twice, a turn apart, so that any window of it is one run.
        ring = Cursor(memory.strides[axis], advance=fresh, capacity=capacity)
        head = replace(memory, cursors=(ring,))
        self.steps.append(Store(head, self._lazy[x], x.shape))
        self.steps.append(Store(_from(head, axis, capacity), head, x.shape))
        self.state[value.attrs["name"]] = StateLayout(memory, shape, axis, capacity, ring)
        return _from(head, axis, capacity - steps)

    def _scan(self, value: Value, *args: Value) -> list[Read]:
        body, loop = value.attrs["body"], Loop(value.attrs["count"])

        def this_turn(read: Read) -> Read:
            cursor = Cursor(read.strides[0], loop=id(loop))
            return replace(read, strides=read.strides[1:], cursors=(*read.cursors, cursor))

        carried = [self._copied(start, None) for start in args[: len(body.carried)]]
        given = [self._stored(arg, direct=True) for arg in args[len(body.carried) :]]
        self._lazy.update(zip(body.carried, carried, strict=True))
        self._lazy.update(zip(body.frames, map(this_turn, given), strict=False))
        outer, self.steps = self.steps, loop.steps
        self._run(body.values)
        emitted = []
        for y in body.emitted:
            order = [0, *(axis + 1 for axis in self._order(y))]
            emitted.append(self._allocate((loop.count, *y.shape), y.dtype, order))
            self.steps.append(Store(this_turn(emitted[-1]), self._lazy[y], y.shape))
        self._overwrite(carried, body.updated)
        self.steps = outer
        outer.append(loop)
        return carried + emitted

    def _result(self, value: Value, loop: Value) -> Read:
        return self._lazy[loop][value.attrs["index"]]  # type: ignore[no-any-return]


def _even_steps(index: Any) -> list[int] | None:
    """How far an index moves along each of its axes, if it moves evenly: then it is a view."""
    steps = [int(np.diff(index, axis=a).flat[0]) if n > 1 else 0 for a, n in enumerate(index.shape)]
    grids = np.indices(index.shape, sparse=True)
    even = index.flat[0] + sum(step * grid for step, grid in zip(steps, grids, strict=True))
    return steps if (index == even).all() else None
