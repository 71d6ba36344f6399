"""Passes from one Program to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from hopline.program import ops
from hopline.program.operations import Constant, Conv, Matmul, Pointwise, Scan
from hopline.program.program import Program
from hopline.program.value import Array, Value, made_at

_LEAST_QUANTISED = 4096  # elements. Fewer stay in cache, and are often filters that must be exact


def rewritten(
    program: Program, change: Callable[[Value], Value], repeats: Mapping[Value, Value] | None = None
) -> Program:
    """The Program with `change(value)` in the place of each operation, inside scans too.

    `change` sees a value whose arguments are changed already, and must keep its type.
    Each key of `repeats` gives way to an earlier value, which equals it.
    """
    changed: dict[Value, Value] = {}

    def new(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(changed.get(value, value) for value in values)

    def visit(values: Iterable[Value]) -> None:
        for value in values:
            with made_at(value.source):
                if repeats and value in repeats:
                    (changed[value],) = new([repeats[value]])
                elif isinstance(value.op, Scan):
                    body = value.op.body
                    visit(body.values)
                    given = new(value.args[: len(body.carried) + len(body.frames)])
                    updated, emitted = new(body.updated), new(body.emitted)
                    changed[value] = ops.loop(given, body.carried, body.frames, updated, emitted)
                elif value.args:
                    changed[value] = change(replace(value, args=new(value.args)))

    visit(program.values)
    updates = dict(zip(program.updates, new(program.updates.values()), strict=True))
    return Program.build(program.inputs.values(), new(program.outputs), updates)


def with_constants(program: Program, constants: Mapping[Value, Constant]) -> Program:
    """The Program with other constants of the same types. Each value keeps its place."""
    changed = {value: replace(value, op=op) for value, op in constants.items()}

    def new(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(changed.get(value, value) for value in values)

    def copied(values: tuple[Value, ...]) -> tuple[Value, ...]:
        for value in values:
            if isinstance(op := value.op, Scan):
                inside, updated, emitted = op.body.values, op.body.updated, op.body.emitted
                body = replace(op.body, values=copied(inside))
                op = replace(op, body=replace(body, updated=new(updated), emitted=new(emitted)))
            if value.args:
                changed[value] = replace(value, op=op, args=new(value.args))
        return new(values)

    values = copied(program.values)
    updates = dict(zip(program.updates, new(program.updates.values()), strict=True))
    return replace(program, values=values, outputs=new(program.outputs), updates=updates, key="")


def quantised(program: Program, precision: str) -> Program:
    """The Program with the large weights of its products stored as `fp16` or `int8`.

    Reading weights is most of what a live hop costs. Arithmetic stays in float32, and each product
    is followed by a multiplication that restores the scale of each of its outputs.
    """
    # A solver calls one network several times, and its weights are still stored once.
    known: dict[tuple[Value, tuple[int, ...]], tuple[Value, Array] | None] = {}

    def change(product: Value) -> Value:
        if (found := _weight_of(product)) is None:
            return product
        position, summed = found
        key = (product.args[position], summed)
        if key not in known:
            known[key] = _quantised_weight(product.args[position].array, summed, precision)
        if (stored := known[key]) is None:
            return product
        weight, scale = stored
        if isinstance(product.op, Conv):
            scale = scale.swapaxes(0, 1)  # outputs are the weights' first axis, the result's second
        args = list(product.args)
        args[position] = weight
        scales = Value.of(Constant(np.broadcast_to(scale, product.shape), may_be_replaced=True))
        return Value.of(Pointwise("mul"), Value.of(product.op, *args), scales)

    return rewritten(program, change)


def _weight_of(value: Value) -> tuple[int, tuple[int, ...]] | None:
    """Which argument is a weight that may be quantised, and which of its axes are summed over."""
    match value.op:
        case Conv() if value.args[1].is_constant:
            return 1, tuple(range(1, value.ndim))
        case Matmul(exact=False) if value.args[1].is_constant:
            return 1, (-2,)
        case Matmul(exact=False) if value.args[0].is_constant:
            return 0, (-1,)
    return None


def _quantised_weight(
    weight: Array, summed: tuple[int, ...], precision: str
) -> tuple[Value, Array] | None:
    """The weight in fewer bits, and its scale for each output. None if it should stay as it is."""
    if weight.size < _LEAST_QUANTISED:
        return None
    peak = np.abs(weight).max(summed, keepdims=True)
    if not np.isfinite(peak).all() or weight.min() == weight.max():
        return None
    scale = np.where(peak > 0, peak / np.float32(127), np.float32(1))
    scaled = weight / scale
    stored = np.rint(scaled).astype(np.int8) if precision == "int8" else scaled.astype(np.float16)
    return Value.of(Constant(stored)), scale
