"""A recurrence that is written as a lower-triangular matrix, as state space models do.

Entry (i, j) of the matrix is `exp(a[j + 1] + ... + a[i])`: how much of step j is left at step i.
Its product with a signal x is then the recurrence `h[i] = exp(a[i]) * h[i - 1] + x[i]`. We follow
the matrix as the model builds it, compute none of it, and give that recurrence at the product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import Refusal
from hopline.compiler.rules.shape import RESHAPES, swapped
from hopline.compiler.signal import Signal, align, as_number
from hopline.compiler.tracing.calls import Call, Ref, leaves
from hopline.program import ops
from hopline.program.value import Value, constant, reshape

_MOST_CALLS_BEFORE_EXP = 5


def _no_recurrence() -> Refusal:
    return Refusal(
        "pairs every step with every other, in a way that is neither attention nor a decay",
        "If it stands for a recurrence, write that as a loop over time. If it is not causal, "
        "run the model in a `windowed` node.",
    )


class Stage(Enum):
    """What entry (i, j) holds, for j up to i."""

    SPREAD = auto()  # a[i]
    BELOW_DIAGONAL = auto()  # a[i], but zero where j = i
    SUMS = auto()  # a[j + 1] + ... + a[i]
    DECAYS = auto()  # the exponential of that sum


@dataclass(frozen=True, eq=False)
class DecayMatrix:
    """`rates` is a, with its time on the axis of i, and a size of one on the axis of j."""

    rates: Signal
    column_axis: int
    stage: Stage
    above: float = math.nan
    """What it holds for j past i, if that is one number."""
    weights: Signal | None = None
    """A factor for each j, with its time on the axis of i as well."""


def involves_decays(op: Operation, args: dict[str, Any]) -> bool:
    if any(isinstance(x, DecayMatrix) for x in leaves(args)):
        return True
    may_start = op.name in ("expand", "sub") and isinstance(args["self"], Signal)
    if not may_start or not args["self"].time or len(op.output.growing) != 2:
        return False
    traced = op.call.first.args
    # A difference must be of one running total and itself, as in `total[:, None] - total`.
    if op.name == "sub" and _unsqueezed(traced["self"]) is not _unsqueezed(traced["other"]):
        return False
    return op.call.first.outputs[0].from_data and _leads_to_exp(op)


def _unsqueezed(tensor: Any) -> Any:
    while isinstance(tensor, Ref) and tensor.call and tensor.call.name == "unsqueeze":
        tensor = tensor.call.args["self"]
    return tensor


def _leads_to_exp(op: Operation) -> bool:
    """Whether its result is soon exponentiated, which tells decays from other pairs of steps."""
    units, start = next(iter(op.call.by_length.items()))
    calls: list[Call] = op.lowering.probes.traces[units].calls
    reached = set(start.outputs)
    for _ in range(_MOST_CALLS_BEFORE_EXP):
        users = [
            c for c in calls if any(isinstance(x, Ref) and x in reached for x in leaves(c.args))
        ]
        if any(call.name == "exp" for call in users):
            return True
        reached = {y for call in users for y in call.outputs}
    return False


def lower(op: Operation, args: dict[str, Any]) -> DecayMatrix | Signal:
    """The rule for every call that `involves_decays`."""
    matrices = [x for x in leaves(args) if isinstance(x, DecayMatrix)]
    if not matrices:
        return _started(op, args)
    matrix, name, rank = matrices[0], op.name, len(op.shape)
    other = next((x for x in args.values() if isinstance(x, Signal)), None)
    if len(matrices) > 1:
        raise _no_recurrence()
    if name in ("clone", "contiguous") or (name in ("to", "_to_copy") and op.dtype.kind == "f"):
        return matrix
    if name == "permute":
        return _permuted(matrix, args["dims"])
    if name == "transpose":
        return _permuted(matrix, swapped(rank, args["dim0"], args["dim1"]))
    if name in RESHAPES and not matrix.weights:
        return _reshaped(op, matrix)
    if name == "where" and not matrix.weights:
        return _masked(op, matrix, args)
    if name == "cumsum" and matrix.stage is Stage.BELOW_DIAGONAL:
        if args["dim"] % rank == matrix.rates.axis:
            return replace(matrix, stage=Stage.SUMS)
    elif name == "exp" and matrix.stage is Stage.SUMS:
        return replace(matrix, stage=Stage.DECAYS, above=math.exp(matrix.above))
    elif name == "mul" and other:
        return _weighted(matrix, other)
    elif name == "sum" and [dim % matrix.rates.ndim for dim in args["dim"]] == [matrix.column_axis]:
        total = _summed(matrix)
        return total if args["keepdim"] else total.regroup(matrix.column_axis, 1)
    elif name == "matmul" and other and other.ndim > 1 and not matrix.weights:
        return _product(matrix, other, matrix_first=args["self"] is matrix)
    raise _no_recurrence()


def _started(op: Operation, args: dict[str, Any]) -> DecayMatrix:
    x: Signal = args["self"].with_rank(len(op.shape))
    assert x.axis is not None
    (column_axis,) = set(op.output.growing) - {x.axis}
    if op.name == "expand":
        shape = ops.resized(ops.resized(op.shape, x.axis, x.shape[x.axis]), column_axis, 1)
        return DecayMatrix(x.like(ops.broadcast(x.value, shape)), column_axis, Stage.SPREAD)
    if args["alpha"] != 1:
        raise _no_recurrence()
    # `total[i] - total[j]`, for a running total of a.
    return DecayMatrix(x - axes.pad(x, x.axis, 1, -1), column_axis, Stage.SUMS)


def _permuted(matrix: DecayMatrix, order: list[int]) -> DecayMatrix:
    order = [axis % len(order) for axis in order]
    return replace(
        matrix,
        rates=matrix.rates.permute(order),
        column_axis=order.index(matrix.column_axis),
        weights=matrix.weights and matrix.weights.permute(order),
    )


def _reshaped(op: Operation, matrix: DecayMatrix) -> DecayMatrix:
    """Both time axes must stay whole."""
    rates, old, new = matrix.rates, op.traced("self"), op.output
    assert rates.time is not None

    def outline(shape: tuple[int, ...], growing: list[int]) -> list[tuple[int, int]]:
        return [(math.prod(shape[:axis]), shape[axis]) for axis in growing]

    if outline(old.first.shape, old.growing) != outline(new.first.shape, new.growing):
        raise _no_recurrence()
    moved = dict(zip(old.growing, new.growing, strict=True))
    row_axis, column_axis = moved[rates.time.axis], moved[matrix.column_axis]
    shape = ops.resized(ops.resized(op.shape, row_axis, rates.time.steps), column_axis, 1)
    rates = rates.like(reshape(rates.value, shape), row_axis)
    return replace(matrix, rates=rates, column_axis=column_axis)


def _masked(op: Operation, matrix: DecayMatrix, args: dict[str, Any]) -> DecayMatrix:
    keeps_true = args["self"] is matrix
    fill = as_number(args["other" if keeps_true else "self"])
    condition = op.traced("condition")
    if fill is None or condition.first.from_data:
        raise _no_recurrence()
    diagonal = -1 if matrix.stage is Stage.SPREAD else 0
    for units, mask in condition.by_length.items():
        if units == op.lowering.probes.far and not op.lowering.probes.far_has_masks:
            continue
        kept = mask.value.numpy() == keeps_true
        kept = kept.reshape((1,) * (matrix.rates.ndim - kept.ndim) + kept.shape)
        kept = np.moveaxis(kept, (matrix.rates.axis or 0, matrix.column_axis), (-2, -1))
        if not (kept == np.tri(kept.shape[-1], k=diagonal, dtype=bool)).all():
            raise _no_recurrence()
    if matrix.stage in (Stage.SUMS, Stage.DECAYS):
        return replace(matrix, above=fill)
    if fill:
        raise _no_recurrence()
    return replace(matrix, stage=Stage.BELOW_DIAGONAL, above=0)


def _weighted(matrix: DecayMatrix, factor: Signal) -> DecayMatrix:
    """Times a signal that runs along j."""
    rank, row_axis = matrix.rates.ndim, matrix.rates.axis or 0
    if matrix.stage is not Stage.DECAYS or matrix.above != 0 or factor.ndim > rank:
        raise _no_recurrence()
    factor = factor.with_rank(rank)
    if factor.axis != matrix.column_axis or factor.shape[row_axis] != 1:
        raise _no_recurrence()
    factor = factor.permute(swapped(rank, row_axis, matrix.column_axis))
    return replace(matrix, weights=matrix.weights * factor if matrix.weights else factor)


def _summed(matrix: DecayMatrix) -> Signal:
    """Over j, whose axis is kept."""
    if not matrix.weights:
        raise _no_recurrence()
    values, time = align([matrix.rates.map("exp"), matrix.weights])
    assert time is not None
    decay, x = (Signal(value, time).move_axis(time.axis, 0) for value in values)
    shape = np.broadcast_shapes(decay.shape[1:], x.shape[1:])

    def step(state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        total = inputs[0] * state[0] + inputs[1]
        return [total], [total]

    start = ops.broadcast(constant(0, x.value.dtype), shape)
    return axes.recur(step, [start], [decay, x])[0].move_axis(0, time.axis)


def _product(matrix: DecayMatrix, x: Signal, matrix_first: bool) -> Signal:
    """A matrix product, as a product of (..., rows, terms, columns) that is summed over terms."""
    rank = max(matrix.rates.ndim, x.ndim)
    column_axis = matrix.column_axis + rank - matrix.rates.ndim
    rates, x = matrix.rates.with_rank(rank), x.with_rank(rank)
    if column_axis != (rank - 1 if matrix_first else rank - 2):
        raise _no_recurrence()
    rates = rates.regroup(rank if matrix_first else rank - 2, 0, 1)
    x = x.regroup(rank - 2 if matrix_first else rank, 0, 1)
    total = _summed(_weighted(replace(matrix, rates=rates, column_axis=rank - 1), x))
    return total.regroup(rank - 1, 1)
