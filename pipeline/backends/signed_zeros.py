"""Finds the values of a Program in which -0 must stay apart from 0.

Keeping them apart costs time in ONNX Runtime, and few operations can tell the difference.
"""

from __future__ import annotations

from hopline.program.operations import Conv, Matmul, Parameter, Pointwise, Scan
from hopline.program.program import Program
from hopline.program.value import Value

# The operand whose sign of zero changes the result, as in 1 / -0.
_READS_THE_SIGN = {"div": 1, "copysign": 1, "pow": 0}
_SAME_FOR_BOTH_ZEROS = ("abs", "exp", "log", "sigmoid", "cos")


def values_whose_zero_is_signed(program: Program) -> set[Value]:
    """Works backwards from each operation that reads the sign, for as far as a sign can travel."""
    scans = [value for value in program.walk() if isinstance(value.op, Scan)]
    pending = [
        value.args[_READS_THE_SIGN[value.op.function]]
        for value in program.walk()
        if isinstance(value.op, Pointwise) and value.op.function in _READS_THE_SIGN
    ]
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value in found or not _passes_on_a_sign(value):
            continue
        found.add(value)
        pending += value.args
        if value in program.updates:
            pending.append(program.updates[value])
        elif isinstance(value.op, Scan):
            pending += value.op.body.updated + value.op.body.emitted
        elif isinstance(value.op, Parameter):
            pending += scans  # one of them supplies it
    return found


def _passes_on_a_sign(value: Value) -> bool:
    if value.dtype.kind != "f" or isinstance(value.op, Matmul | Conv):
        return False
    if value.op.opcode == "add":  # such as the epsilon of a norm
        return not any(arg.is_constant and arg.array.all() for arg in value.args)
    return value.op.opcode not in _SAME_FOR_BOTH_ZEROS
