"""Finds work that a Program does more than once, as when a solver calls one network many times.

Equal operations on equal values are one value from the start. That misses whatever follows a
recurrence, since each call makes its own state, and weights that each call computes anew.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from hopline.program.operations import Constant, Scan, State
from hopline.program.passes import rewritten
from hopline.program.program import COUNTER, Program, multiply_adds
from hopline.program.sources import node_in
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Value


def without_repeats(streaming: StreamingProgram) -> StreamingProgram:
    """Keeps only the first of each set of values that are equal at every hop."""
    program = streaming.program
    numbers = _value_numbers(program)
    first: dict[int, Value] = {}
    for value in program.values:
        first.setdefault(numbers[value], value)
    repeats = {x: first[numbers[x]] for x in program.values if first[numbers[x]] is not x}
    if not repeats:
        return streaming
    saved = Counter[str]()
    for value in repeats:
        saved[node_in(value.source)] += multiply_adds([value])
    marks = {}
    for name, mark in streaming.marks.items():
        work = mark.multiply_adds - saved.pop(name.rpartition(".")[0], 0)
        marks[name] = replace(mark, multiply_adds=max(work, 0))
    return replace(streaming, program=rewritten(program, lambda x: x, repeats), marks=marks)


def _value_numbers(program: Program) -> dict[Value, int]:
    """Equal values get equal numbers.

    All state starts as zeros, so we first assume that pieces of one type stay equal. Then we tell
    apart those whose updates differ, until that finds nothing new.
    """
    leaves: dict[Value, Any] = {x: _digest(x) for x in program.values if isinstance(x.op, Constant)}
    leaves |= {state: state.name == COUNTER for state in program.updates}
    distinct = 0
    while True:
        numbering = _Numbering(leaves)
        numbering.visit(program.values)
        numbers = numbering.numbers
        refined = {x: (numbers[x], numbers[update]) for x, update in program.updates.items()}
        if len(set(refined.values())) == distinct:
            return numbers
        distinct = len(set(refined.values()))
        leaves |= refined


def _digest(constant: Value) -> bytes:
    return hashlib.sha256(constant.array.tobytes()).digest()


class _Numbering:
    """One pass of value numbering: equal operations on equal numbers get one number."""

    def __init__(self, leaves: dict[Value, Any]) -> None:
        """`leaves` has what tells constants apart, and pieces of state."""
        self.numbers: dict[Value, int] = {}
        self._leaves = leaves
        self._known: dict[Any, int] = {}

    def _note(self, value: Value, key: Any) -> None:
        key = (value.shape, value.dtype, key)
        self.numbers[value] = self._known.setdefault(key, len(self._known))

    def _of(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(self.numbers[value] for value in values)

    def visit(self, values: Iterable[Value], depth: int = 0) -> None:
        """`depth` counts the scans around these values."""
        for value in values:
            op = value.op
            if isinstance(op, Constant | State):
                self._note(value, (type(op), self._leaves[value]))
            elif isinstance(op, Scan):
                for index, parameter in enumerate((*op.body.carried, *op.body.frames)):
                    self._note(parameter, (depth, index))
                self.visit(op.body.values, depth + 1)
                results = self._of(op.body.updated), self._of(op.body.emitted)
                self._note(value, (Scan, op.count, self._of(value.args), results))
            else:
                self._note(value, (op, self._of(value.args)))
