"""Passes from one Program to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from hopline.program import ops
from hopline.program.operations import Constant, Scan
from hopline.program.program import Program
from hopline.program.value import Value, made_at


def rewritten(
    program: Program, change: Callable[[Value], Value], repeats: Mapping[Value, Value] | None = None
) -> Program:
    """The Program with `change(value)` in the place of each operation, inside scans too.

    `change` sees a value whose arguments are changed already, and must keep its type.
    Each key of `repeats` gives way to an earlier value, which equals it.
    """
    return replaced(program, lambda _, value: change(value), repeats)


def replaced(
    program: Program,
    change: Callable[[Value, Value], Value],
    repeats: Mapping[Value, Value] | None = None,
) -> Program:
    """As `rewritten`, but `change` is first given the value as it is in the Program."""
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
                    args = new(value.args)
                    same = value if args == value.args else replace(value, args=args)
                    changed[value] = change(value, same)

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
