import dataclasses
import typing

import numpy as np
import pytest
import torch

import hopline
from hopline.compiler.rules.registry import RULES
from hopline.program import operations as op
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.quantisation import GroupedConv, GroupedMatmul
from hopline.program.value import DOUBLE, FLOAT, INT, Value, cast, constant, made_at
from hopline.program.verifier import InvalidProgram, verify

from support.small_programs import PROGRAMS, given, recurrence, weights

X = given(2, 3, 8)
STATE = ops.placeholder("state", "s", (2, 3, 8), FLOAT)


def carrying(change):
    return ops.scan(lambda s, now: ([change(s[0] + now[0])], now), [weights(3, 8)], [X])[0][0]


WRONG = {
    "takes 2 arguments": lambda: Value.of(op.Pointwise("add"), X),
    "one rank": lambda: Value.of(op.Pointwise("add"), X, weights(8)),
    "one dtype": lambda: Value.of(op.Pointwise("add"), X, cast(X, INT)),
    "takes float32": lambda: Value.of(op.Pointwise("exp"), cast(X, DOUBLE)),
    "mask must be bool": lambda: Value.of(op.Pointwise("where"), X, X, X),
    "row in POINTWISE": lambda: Value(op.Pointwise("gamma"), (X,), X.shape, FLOAT),
    "number of elements": lambda: Value.of(op.Reshape((7,)), X),
    "each axis once": lambda: Value.of(op.Transpose((0, 0, 1)), X),
    "stay inside": lambda: ops.narrow(X, 2, 4, 3, 2),
    "size one can grow": lambda: ops.broadcast(X, (2, 6, 8)),
    "other axes": lambda: ops.concat([X, weights(2, 4, 8)], 2),
    "must be int64": lambda: Value.of(op.Take(), X, X),
    "argument lacks": lambda: Value.of(op.Reduce("sum", (3,)), X),
    "one size": lambda: ops.matmul(X, weights(7, 5)),
    "fit its channels": lambda: ops.conv(X, weights(4, 2, 3), (1,), (1,), 1),
    "not be negative": lambda: ops.conv(X, weights(4, 3, 12), (1,), (1,), 1),
    "keep its type": lambda: carrying(lambda y: cast(y, DOUBLE)),
    "keep no history": lambda: carrying(lambda y: ops.narrow(ops.history(y, 1, 1, "h"), 1, 0, 8)),
    r"must be float32\[2, 3, 8\]": lambda: Value(op.Pointwise("neg"), (X,), (2, 3), FLOAT),
    "among the Program's inputs": lambda: X + given(8, name="stray"),
    "must have an update": lambda: X + STATE,
    "has the name 'h' too": lambda: ops.history(X, 2, 1, "h") + ops.history(-X, 2, 1, "h"),
    "only inside its scan": lambda: X + Value.of(op.Parameter("frame", (8,), FLOAT)),
}


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_program_cannot_be_built(words):
    with pytest.raises(InvalidProgram, match=words):
        Program.build([X], [WRONG[words]()], {})


def test_an_update_must_fit_its_state():
    with pytest.raises(InvalidProgram, match="update must have its type"):
        Program.build([X], [X + STATE], {STATE: ops.reduce("sum", X, [2])})


def test_values_must_be_complete_and_in_order():
    program = recurrence()
    with pytest.raises(InvalidProgram, match="come before it"):
        verify(dataclasses.replace(program, values=program.values[::-1]))
    with pytest.raises(InvalidProgram, match="never computed"):
        verify(dataclasses.replace(program, outputs=(X,)))


def test_a_mistake_in_a_rule_is_named_with_the_model_s_line(monkeypatch):
    def past_the_end(operation, x):
        rows = Value.of(op.Slice(axis=0, start=1, count=x.shape[0], stride=1), x.value)
        return x.like(rows)

    monkeypatch.setitem(RULES, "tanh", dataclasses.replace(RULES["tanh"], lower=past_the_end))
    with pytest.raises(InvalidProgram, match=r"<slice .*test_verifier.py:\d+.*stay inside"):
        hopline.streamify(lambda x: x.tanh(), torch.zeros(2, 40))


def test_the_table_lists_every_operation_and_the_small_programs_use_them():
    def concrete(base):
        for cls in base.__subclasses__():
            yield from concrete(cls) if cls.__name__.startswith("_") else [cls]

    listed = set(typing.get_args(op.Op))
    # The CPU's quantised products derive from listed operations, and reach no other backend.
    assert listed | {GroupedConv, GroupedMatmul} == set(concrete(op.BaseOp))
    used = {type(value.op) for build in PROGRAMS for value in build().walk()}
    assert listed - used == {op.Parameter, op.Torch}


def test_a_printed_program_shows_sources_costs_and_loops():
    x, kept = given(4, 1, 2), ops.placeholder("state", "kept", (1, 2), FLOAT)

    def turn(carried, frames):
        with made_at("net.py:7"):
            return [ops.matmul(carried[0] + frames[0], constant(np.eye(2)))], [frames[0] * 0.5]

    with made_at("net.py:5"):
        (last,), (y,) = ops.scan(turn, [kept], [x])
    assert str(Program.build([x], [y], {kept: last})).splitlines() == [
        "%0 = state(name='kept'): float32[1,2]  ; 8 bytes of state",
        "%1 = input(name='x'): float32[4,1,2]",
        "%2 = constant(): float32[2,2]  ; 16 bytes",
        "# net.py:5",
        "%3 = scan of 4 turns:",
        "  %4 = carried, from %0: float32[1,2]",
        "  %5 = a row of %1: float32[1,2]",
        "  # net.py:7",
        "  %6 = add(%4, %5): float32[1,2]",
        "  %7 = matmul(%6, %2, exact=False): float32[1,2]  ; 16 multiply-adds",
        "  %8 = mul(%5, 0.5): float32[1,2]",
        "  carry %7",
        "  emit %8",
        "# net.py:5",
        "%9 = result(%3, index=1): float32[4,1,2]",
        "%10 = result(%3, index=0): float32[1,2]",
        "next %0 = %10",
        "return %9",
    ]
