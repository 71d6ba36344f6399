"""Moves the work that depends only on static inputs into a Program that runs once.

Cross-attention is the usual case: without this, every token would compute its keys again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hopline.program import ops
from hopline.program.operations import Broadcast, History
from hopline.program.program import Program
from hopline.program.streaming import Port, StreamingProgram, input_name
from hopline.program.substitution import substituted
from hopline.program.value import Value, in_order


def split_static_part(
    forms: Sequence[StreamingProgram],
) -> tuple[Program | None, list[StreamingProgram]]:
    """For one model at several hops, whose first input runs in time and whose others are static.

    The Program takes the static inputs, and each new form takes its outputs in their place.
    There is none if nothing is computed from those inputs alone.
    """
    first = forms[0]
    names = [input_name(index) for index in range(1, len(first.inputs))]
    given = [first.program.inputs[name] for name in names]
    # Equal operations on the same inputs are one value, so the forms then share their static work.
    programs = [
        _with_inputs(form.program, {form.program.inputs[x.name]: x for x in given}, names)
        for form in forms
    ]
    handed = list(dict.fromkeys(x for each in programs for x in _handed_over(each, given)))
    if not any(value.op.computes for value in in_order(handed)):
        return None, list(forms)
    taken = {
        value: ops.placeholder("input", input_name(index), value.shape, value.dtype)
        for index, value in enumerate(handed, 1)
    }
    ports = [Port(value.shape, value.dtype, None) for value in handed]
    return Program.build(given, handed, {}), [
        replace(form, program=_with_inputs(program, taken, names), inputs=(form.inputs[0], *ports))
        for form, program in zip(forms, programs, strict=True)
    ]


def _with_inputs(program: Program, new: Mapping[Value, Value], dropped: list[str]) -> Program:
    results = substituted([*program.outputs, *program.updates.values()], new)
    count = len(program.outputs)
    kept = [value for name, value in program.inputs.items() if name not in dropped]
    updates = dict(zip(program.updates, results[count:], strict=True))
    return Program.build([*kept, *new.values()], results[:count], updates)


def _handed_over(program: Program, given: Sequence[Value]) -> Iterator[Value]:
    """The static values that the rest of the Program reads."""
    static, moving = set(given), set[Value]()
    read = [*program.outputs, *program.updates.values()]
    for value in program.values:
        if value in static or value.is_constant:
            continue
        if not value.args or isinstance(value.op, History) or not moving.isdisjoint(value.args):
            moving.add(value)
            read += value.args
        elif not static.isdisjoint(value.args):
            static.add(value)
    for value in read:
        if value in static:  # a broadcast costs nothing where it is read, and memory if it is kept
            yield value.args[0] if isinstance(value.op, Broadcast) else value
