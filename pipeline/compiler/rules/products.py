"""Linear layers and matrix products"""

from __future__ import annotations

from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal, align
from hopline.program import ops


def matmul(a: Signal, b: Signal) -> Signal:
    if a.ndim == 1:
        row = matmul(a.regroup(0, 0, 1), b)
        return row.regroup(row.ndim - min(b.ndim, 2), 1)
    if b.ndim == 1:
        return matmul(a, b.regroup(1, 0, 1)).regroup(a.ndim - 1, 1)
    if a.axis == a.ndim - 1 or b.axis == b.ndim - 2:
        raise Refusal("sums over the whole signal", WINDOWED)
    if (a.axis == a.ndim - 2 and not b.time) or (b.axis == b.ndim - 1 and not a.time):
        moving = a if a.time else b  # the other is a matrix of weights
        value = ops.matmul(a.value, b.value)
        return moving.like(value, (moving.axis or 0) + value.ndim - moving.ndim)
    (left, right), time = align([a, b])
    return Signal(ops.matmul(left, right), time)


@rule("matmul")
def matrix_product(op: Operation, a: Signal, other: Signal) -> Signal:
    return matmul(a, other)
