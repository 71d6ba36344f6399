"""Turns a Program into loop nests, by deciding which of its values get memory.

A value starts as an expression that nothing has computed yet. Views only change its strides, and
pointwise operations grow it. It is stored, by a loop nest, once it has several readers, grows too
large, or meets an operation that needs memory. Whatever is not stored is thereby fused.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np

from hopline.codegen.caches import Cache
from hopline.codegen.expressions import (
    Apply,
    Area,
    Buffer,
    Expression,
    Fold,
    Read,
    RingCursor,
    TurnCursor,
    broadcasting,
    dense_strides,
    fold_in,
    guard_along,
    parts,
    reads,
    reshaped_strides,
    rewrite,
)
from hopline.codegen.loops import LoopNest, Repeat, Schedule, StateLayout, Statement
from hopline.codegen.products import badly_laid_signal, product
from hopline.codegen.target import Target
from hopline.codegen.tiling import memory_order
from hopline.program import operations as op
from hopline.program.operations import resized
from hopline.program.ops import moved_order
from hopline.program.program import Program
from hopline.program.streaming import output_name
from hopline.program.value import Array, DType, Shape, Value

_LARGEST_EXPRESSION = 48  # parts


def schedule(program: Program, target: Target) -> Schedule:
    """The Program as untiled loop nests. The target only decides which axis lies innermost."""
    return _Scheduler(program, target).run()


def _allocate(
    shape: Shape,
    dtype: DType,
    order: Sequence[int] | None = None,
    area: Area = "scratch",
    name: str = "",
) -> Read:
    return Read(Buffer(math.prod(shape), dtype, area, name), dense_strides(shape, order))


def _from(read: Read, axis: int, start: int) -> Read:
    return replace(read, offset=read.offset + start * read.strides[axis])


def _restrided(x: Expression, change: Callable[[Shape], Iterable[int]]) -> Expression:
    return rewrite(x, lambda read: replace(read, strides=tuple(change(read.strides))))


def _guarded_like(stored: Read, expression: Expression) -> Read:
    """Where the loop that stores an expression ends early, so must the loops that read it."""
    guards = (guard_along(expression, axis) for axis in range(len(stored.strides)))
    guard = next(filter(None, guards), None)
    return replace(stored, guard=guard and replace(guard, inner=()))


def _constant(array: Array, may_be_replaced: bool) -> Read:
    """A read of the array as weights. Values that only repeat are stored once."""
    if array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all():
        array = array[(slice(1),) * array.ndim]
    elif 0 in array.strides:
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    shape = np.shape(array)
    arranged = functools.partial(np.asarray, array)
    buffer = Buffer(np.size(array), array.dtype, "weights", "", arranged, may_be_replaced)
    return Read(buffer, broadcasting(dense_strides(shape), shape))


class _Scheduler:
    """Keeps an expression for each value so far, and the nests that have stored some of them."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self._body: list[Statement] = []
        self._state: dict[str, StateLayout] = {}
        self._inputs = {
            name: _allocate(x.shape, x.dtype, area="port", name=name)
            for name, x in program.inputs.items()
        }
        self._expressions: dict[Value, Expression] = {}
        self._scan_results: dict[Value, list[Read]] = {}
        self._repeat_numbers = itertools.count()
        self._uses = program.uses()

    def run(self) -> Schedule:
        program, ports = self._program, list(self._inputs.values())
        self._schedule(program.values)
        for index, y in enumerate(program.outputs):
            ports.append(_allocate(y.shape, y.dtype, area="port", name=output_name(index)))
            self._store(ports[-1], y)
        places = [self._state[state.name].read for state in program.updates]
        self._overwrite(places, list(program.updates.values()))
        return Schedule(tuple(self._body), tuple(port.buffer for port in ports), self._state)

    def _schedule(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value.op, op.Scan):
                self._scan_results[value] = self._scan(value.op, value.args)
                continue
            expression = self._expressions[value] = self._expression(value)
            is_large = sum(1 for _ in parts(expression)) > _LARGEST_EXPRESSION
            if is_large or self._uses[value] > 1:
                self._stored(value)

    def _expression(self, value: Value) -> Expression:
        args = value.args
        match value.op:
            case op.Constant(array, may_be_replaced):
                return _constant(array, may_be_replaced)
            case op.Input(name):
                return self._inputs[name]
            case op.State(name):
                read = _allocate(value.shape, value.dtype, area="state", name=name)
                self._state[name] = StateLayout(read, value.shape)
                return read
            case op.Pointwise() | op.Cast():
                return self._pointwise(value)
            case op.Reshape(shape):
                (x,) = args
                return self._reshape(self._expressions[x], x.shape, shape, x.source)
            case op.Transpose(order):
                return _restrided(self._expressions[args[0]], lambda old: (old[a] for a in order))
            case op.Slice():
                return self._slice(value.op, *args)
            case op.Broadcast(shape):
                return self._broadcast(args[0], shape)
            case op.Concat(axis):
                return self._concat(value, axis)
            case op.Take():
                return self._take(*args)
            case op.Reduce():
                return self._reduce(value, value.op)
            case op.Matmul() | op.Conv():
                return self._product(value)
            case Cache():
                return self._cache(value, value.op)
            case op.History():
                return self._history(value, value.op)
            case op.Result(index):
                return self._scan_results[args[0]][index]
            case op.Scan() | op.Parameter() | op.Torch():
                raise ValueError(f"{value} cannot be part of a loop nest")
            case _:
                assert_never(value.op)

    def _add_nest(self, into: Read, expression: Expression, shape: Shape, source: str) -> None:
        if 0 in shape:
            return
        fused = [part.source for part in parts(expression) if not isinstance(part, Read)]
        sources = tuple(dict.fromkeys(filter(None, [*reversed(fused), source])))
        self._body.append(LoopNest.untiled(into, expression, shape, sources))

    def _store(self, into: Read, value: Value) -> None:
        self._add_nest(into, self._expressions[value], value.shape, value.source)

    def _order(self, value: Value) -> list[int]:
        return memory_order(self._expressions[value], value.shape, self._target)

    def _copied(self, value: Value, order: Sequence[int] | None) -> Read:
        into = _allocate(value.shape, value.dtype, order)
        self._store(into, value)
        return _guarded_like(into, self._expressions[value])

    def _stored(self, value: Value, direct: bool = False) -> Read:
        """The value as a read of memory. With `direct`, a look-up in a table is stored too."""
        expression = self._expressions[value]
        if not isinstance(expression, Read) or (direct and expression.row):
            expression = self._expressions[value] = self._copied(value, self._order(value))
        return expression

    def _overwrite(self, places: Sequence[Read], values: Sequence[Value]) -> None:
        """Writes each value to its place. One that reads any of those places is copied first."""
        replaced = {place.buffer for place in places}
        expressions = []
        for value in values:
            expression = self._expressions[value]
            if any(read.buffer in replaced for read in reads(expression)):
                expression = self._copied(value, None)
            expressions.append(expression)
        for place, expression, value in zip(places, expressions, values, strict=True):
            self._add_nest(place, expression, value.shape, value.source)

    def _broadcast(self, x: Value, shape: Shape) -> Expression:
        if x.shape == shape:
            return self._expressions[x]
        # It is stored first, so that no element is computed twice.
        stored = self._stored(x)
        if stored.row and any(stored.row.strides):
            stored = self._stored(x, direct=True)
        return _restrided(stored, lambda old: broadcasting(old, x.shape))

    def _pointwise(self, value: Value) -> Apply:
        folding = [arg for arg in dict.fromkeys(value.args) if fold_in(self._expressions[arg])]
        for arg in folding[1:]:  # a loop nest holds only one Fold
            self._stored(arg)
        operands = {arg: self._broadcast(arg, value.shape) for arg in value.args}
        args = tuple(operands[arg] for arg in value.args)
        return Apply(value.op.opcode, args, value.dtype, value.source)

    def _reshape(self, expression: Expression, old: Shape, new: Shape, source: str) -> Expression:
        """It is a view where strides can express it. Otherwise the expression is stored first."""

        def fits(strides: Shape) -> bool:
            return reshaped_strides(strides, old, new) is not None

        regroups = [size for size in old if size > 1] != [size for size in new if size > 1]
        is_view = all(fits(read.strides) for read in reads(expression))
        if not is_view or (regroups and fold_in(expression)):
            order = memory_order(expression, old, self._target)
            keeps_order = fits(dense_strides(old, order))
            into = _allocate(old, expression.dtype, order if keeps_order else None)
            self._add_nest(into, expression, old, source)
            expression = _guarded_like(into, expression)
        return _restrided(expression, lambda strides: reshaped_strides(strides, old, new) or ())

    def _slice(self, part: op.Slice, x: Value) -> Expression:
        moved = rewrite(self._expressions[x], lambda read: _from(read, part.axis, part.start))
        return _restrided(moved, lambda old: resized(old, part.axis, old[part.axis] * part.stride))

    def _concat(self, value: Value, axis: int) -> Read:
        lead = max(value.args, key=lambda piece: (not piece.is_constant, piece.size))
        joined, start = _allocate(value.shape, value.dtype, self._order(lead)), 0
        for piece in value.args:
            into = _from(joined, axis, start)
            self._add_nest(into, self._expressions[piece], piece.shape, value.source)
            start += piece.shape[axis]
        return joined

    def _take(self, table: Value, index: Value) -> Read:
        rows = self._stored(table, direct=True)
        if index.is_constant and (gaps := _even_gaps(index.array)) is not None:
            strides = tuple(gap * rows.strides[0] for gap in gaps) + rows.strides[1:]
            return replace(_from(rows, 0, int(index.array.flat[0])), strides=strides)
        row = self._stored(index, direct=True)
        row = replace(row, strides=row.strides + (0,) * (table.ndim - 1))
        strides = (0,) * index.ndim + rows.strides[1:]
        return replace(rows, strides=strides, row=row, row_stride=rows.strides[0])

    def _reduce(self, value: Value, reduce: op.Reduce) -> Fold:
        (x,), axes = value.args, reduce.axes
        body = self._stored(x) if fold_in(self._expressions[x]) else self._expressions[x]

        def change(read: Read) -> Read:
            outer = tuple(0 if axis in axes else s for axis, s in enumerate(read.strides))
            return replace(read, strides=outer, inner=tuple(read.strides[axis] for axis in axes))

        extents = tuple(x.shape[axis] for axis in axes)
        return Fold(reduce.kind, rewrite(body, change), extents, value.dtype, value.source)

    def _product(self, value: Value) -> Expression:
        stored = [self._stored(arg, direct=True) for arg in value.args]
        if packing := badly_laid_signal(value, stored):
            place, axis = packing
            x = value.args[place]
            stored[place] = self._copied(x, moved_order(x.ndim, axis, -1))
            self._expressions[x] = stored[place]
        sums = product(value, stored)
        if not isinstance(conv := value.op, op.Conv):
            return sums
        grouped = resized(value.shape, 1, conv.groups, value.shape[1] // conv.groups)
        return self._reshape(sums, grouped, value.shape, value.source)

    def _history(self, value: Value, history: op.History) -> Read:
        (x,), axis, steps = value.args, history.axis, history.steps
        fresh = x.shape[axis]
        capacity = -(-(steps + fresh) // fresh) * fresh
        shape = value.shape if steps <= fresh else resized(x.shape, axis, 2 * capacity)
        memory = _allocate(shape, value.dtype, self._order(x), "state", history.name)
        if steps <= fresh:
            # A short history is moved to the front of its buffer, and this hop's steps follow it.
            kept = resized(x.shape, axis, steps)
            self._add_nest(memory, _from(memory, axis, fresh), kept, value.source)
            self._add_nest(_from(memory, axis, steps), self._expressions[x], x.shape, value.source)
            self._state[history.name] = StateLayout(memory, shape, axis, steps + fresh)
            return memory
        # A long one is a ring. Each step is written twice, `capacity` apart, so that every window
        # is one run of memory and never wraps around.
        ring = RingCursor(memory.strides[axis], advance=fresh, capacity=capacity)
        head = replace(memory, cursors=(ring,))
        self._add_nest(head, self._expressions[x], x.shape, value.source)
        self._add_nest(_from(head, axis, capacity), head, x.shape, value.source)
        self._state[history.name] = StateLayout(memory, shape, axis, capacity, ring)
        return _from(head, axis, capacity - steps)

    def _cache(self, value: Value, cache: Cache) -> Read:
        (x, places, sinks, guard), axis, shape = value.args[:4], cache.axis, value.shape
        fresh, first = x.shape[axis], sinks.shape[axis]

        def along_keys(vector: Value) -> Read:
            read = self._stored(vector, direct=True)
            return replace(read, strides=resized((0,) * x.ndim, axis, read.strides[0]))

        # Many queries are quickest with vectors along the last axis, even if that is the keys'. Few
        # are bound by memory, and are quickest if each key is one run of it.
        order, room = list(range(x.ndim)), shape
        if axis == x.ndim - 1 and (fresh >= self._target.lanes or axis == 0):
            room = resized(shape, axis, -(-shape[axis] // self._target.lanes) * self._target.lanes)
        elif axis == x.ndim - 1:
            order[-2:] = axis, axis - 1
        memory = _allocate(room, value.dtype, order, "state", cache.name)
        stride = memory.strides[axis]
        into = replace(memory, strides=resized(memory.strides, axis, 0))
        into = replace(into, row=along_keys(places), row_stride=stride)
        self._add_nest(into, self._expressions[x], x.shape, value.source)
        self._add_nest(memory, self._expressions[sinks], sinks.shape, value.source)
        ring = RingCursor(stride, advance=fresh, capacity=cache.steps + fresh)
        self._state[cache.name] = StateLayout(memory, shape, axis, first, ring, is_cache=True)
        return memory if guard.is_constant else replace(memory, guard=along_keys(guard))

    def _scan(self, scan: op.Scan, args: Sequence[Value]) -> list[Read]:
        body, number = scan.body, next(self._repeat_numbers)

        def this_turn(read: Read) -> Read:
            cursor = TurnCursor(read.strides[0], number)
            return replace(read, strides=read.strides[1:], cursors=(*read.cursors, cursor))

        carried = [self._copied(start, None) for start in args[: len(body.carried)]]
        given = [self._stored(arg, direct=True) for arg in args[len(body.carried) :]]
        self._expressions.update(zip(body.carried, carried, strict=True))
        self._expressions.update(zip(body.frames, map(this_turn, given), strict=False))
        outer, self._body = self._body, []
        self._schedule(body.values)
        emitted = []
        for y in body.emitted:
            order = [0, *(axis + 1 for axis in self._order(y))]
            emitted.append(_allocate((scan.count, *y.shape), y.dtype, order))
            self._store(this_turn(emitted[-1]), y)
        self._overwrite(carried, body.updated)
        outer.append(Repeat(number, scan.count, tuple(self._body)))
        self._body = outer
        return carried + emitted


def _even_gaps(index: Array) -> list[int] | None:
    """How far an index moves along each of its axes, if it moves evenly. Then it is a view."""
    gaps = [int(np.diff(index, axis=a).flat[0]) if n > 1 else 0 for a, n in enumerate(index.shape)]
    grids: tuple[Array, ...] = np.indices(index.shape, sparse=True)
    even = index.flat[0] + sum(gap * grid for gap, grid in zip(gaps, grids, strict=True))
    return gaps if (index == even).all() else None
