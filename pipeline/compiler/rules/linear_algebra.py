"""Linear algebra within a frame, real and complex"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hopline.compiler import axes, elimination
from hopline.compiler.clock import Time
from hopline.compiler.elimination import Matrices
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.registry import real_and_complex_rule, rule
from hopline.compiler.signal import Complex, Signal, align, each_part, parts_of
from hopline.program import ops
from hopline.program.value import INT, Array, Shape, Value, constant, reshape

Tensor = Signal | Complex
MOST_ROWS = 128  # each row adds its own operations to the Program
_WHOLE_SIGNAL = "takes a matrix that holds the whole signal"


@dataclass(frozen=True)
class _Batch:
    """The axes before a matrix's two, time among them. `Matrices` holds them as one."""

    shape: Shape
    time: Time | None

    def signal(self, value: Value, *shape: int) -> Signal:
        """From values whose last axis is the batch. Each item gets this shape."""
        return Signal(reshape(ops.move_axis(value, -1, 0), (*self.shape, *shape)), self.time)

    def tensor(self, matrices: Matrices, *shape: int) -> Tensor:
        parts = [self.signal(part, *shape) for part in matrices.parts]
        return Complex(*parts) if len(parts) == 2 else parts[0]

    def matrices(self, matrices: Matrices) -> Tensor:
        return self.tensor(matrices, matrices.rows, matrices.columns)


def _in_one_batch(*tensors: Tensor) -> tuple[list[Matrices], _Batch]:
    """Aligns stacks of matrices in time, and broadcasts them against each other."""
    values, time = align([part for tensor in tensors for part in parts_of(tensor)])
    if time and time.axis >= values[0].ndim - 2:
        raise Refusal(_WHOLE_SIGNAL, WINDOWED)
    if (rows := values[0].shape[-2]) > MOST_ROWS:
        raise Refusal(
            f"takes matrices of {rows} rows, and at most {MOST_ROWS} are compiled", WINDOWED
        )
    shape = np.broadcast_shapes(*(value.shape[:-2] for value in values))

    def batch_last(value: Value) -> Value:
        whole = ops.broadcast(value, (*shape, *value.shape[-2:]))
        return ops.move_axis(reshape(whole, (math.prod(shape), *value.shape[-2:])), 0, -1)

    parts = map(batch_last, values)
    stacks = [Matrices(tuple(next(parts) for _ in parts_of(tensor))) for tensor in tensors]
    return stacks, _Batch(shape, time)


def _transposed(x: Tensor) -> Tensor:
    swapped: Tensor = each_part(lambda part: part.move_axis(-1, -2), x)
    return swapped


def _with_column_axis(x: Tensor) -> Tensor:
    column: Tensor = each_part(lambda part: part.regroup(part.ndim, 0, 1), x)
    return column


def _without_column_axis(x: Tensor) -> Tensor:
    vector: Tensor = each_part(lambda part: part.regroup(part.ndim - 1, 1), x)
    return vector


def _solved(solve: elimination.Solver, a: Tensor, b: Tensor) -> Tensor:
    """X, where A X = B. The columns of B may be the signal's steps, if A is fixed."""
    left, right = parts_of(a)[0], parts_of(b)[0]
    if right.axis == right.ndim - 1 and not left.time:
        a = each_part(lambda part: part.regroup(part.ndim - 2, 0, 1), a)
        by_step = _solved(solve, a, _with_column_axis(_transposed(b)))
        return _transposed(_without_column_axis(by_step))
    stacks, batch = _in_one_batch(a, b)
    return batch.matrices(solve(*stacks))


def _status(batch: _Batch, failed: Sequence[Value]) -> Signal:
    """LAPACK's `info`: the first step that failed, counted from 1, or else 0."""
    status = constant(0, INT)
    for step in reversed(range(len(failed))):
        status = failed[step].where(step + 1, status)
    return batch.signal(status)


def _singular_at(a: Tensor) -> Signal:
    (matrices,), batch = _in_one_batch(a)
    pivots = elimination.eliminate(matrices).pivots
    return _status(batch, [pivot.size().map("eq", 0) for pivot in pivots])


@real_and_complex_rule("linalg_solve", "linalg_solve_ex")
def solve(op: Operation, a: Tensor, B: Tensor, left: bool) -> list[Tensor]:
    shape_of_a, shape_of_b = op.traced("A").first.shape, op.traced("B").first.shape
    if len(shape_of_b) == 1 or shape_of_b == shape_of_a[:-1]:  # torch then takes B as vectors
        x = _without_column_axis(_solved(elimination.solve, a, _with_column_axis(B)))
    elif left:
        x = _solved(elimination.solve, a, B)
    else:
        x = _transposed(_solved(elimination.solve, _transposed(a), _transposed(B)))
    return [x, _singular_at(a)] if op.name.endswith("_ex") else [x]


@real_and_complex_rule("linalg_inv", "linalg_inv_ex")
def inverse(op: Operation, a: Tensor) -> list[Tensor]:
    (matrices,), batch = _in_one_batch(a)
    x = batch.matrices(elimination.solve(matrices, matrices.identity()))
    return [x, _singular_at(a)] if op.name.endswith("_ex") else [x]


@real_and_complex_rule("linalg_solve_triangular")
def solve_triangular(
    op: Operation, a: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    def substitute(triangle: Matrices, right: Matrices) -> Matrices:
        return elimination.solve_triangular(triangle, right, upper == left, unitriangular)

    if left:
        return _solved(substitute, a, B)
    return _transposed(_solved(substitute, _transposed(a), _transposed(B)))


@real_and_complex_rule("linalg_cholesky", "linalg_cholesky_ex")
def cholesky(op: Operation, a: Tensor, upper: bool) -> list[Tensor]:
    (matrices,), batch = _in_one_batch(a)
    lower, failed = elimination.cholesky(matrices.adjoint() if upper else matrices)
    factor = batch.matrices(lower.adjoint() if upper else lower)
    return [factor, _status(batch, failed)] if op.name.endswith("_ex") else [factor]


def _solve_by_factor(factor: Matrices, right: Matrices, upper: bool) -> Matrices:
    lower = factor.adjoint() if upper else factor
    halfway = elimination.solve_triangular(lower, right, upper=False)
    return elimination.solve_triangular(lower.adjoint(), halfway, upper=True)


@real_and_complex_rule("cholesky_solve")
def cholesky_solve(op: Operation, b: Tensor, input2: Tensor, upper: bool) -> Tensor:
    return _solved(lambda factor, right: _solve_by_factor(factor, right, upper), input2, b)


@real_and_complex_rule("cholesky_inverse")
def cholesky_inverse(op: Operation, a: Tensor, upper: bool) -> Tensor:
    (factor,), batch = _in_one_batch(a)
    return batch.matrices(_solve_by_factor(factor, factor.identity(), upper))


@real_and_complex_rule("linalg_det")
def determinant(op: Operation, a: Tensor) -> Tensor:
    (matrices,), batch = _in_one_batch(a)
    reduced = elimination.eliminate(matrices)
    return batch.tensor(math.prod(reduced.pivots, start=reduced.sign))


@real_and_complex_rule("linalg_slogdet")
def sign_and_log_of_determinant(op: Operation, a: Tensor) -> list[Tensor]:
    (matrices,), batch = _in_one_batch(a)
    reduced = elimination.eliminate(matrices)
    sign, logarithm = reduced.sign, constant(0.0)
    for pivot in reduced.pivots:
        magnitude = pivot.magnitude()
        sign = sign * pivot.divided_by_real(magnitude.map("eq", 0).where(1.0, magnitude))
        logarithm = logarithm + magnitude.log()
    return [batch.tensor(sign), batch.signal(logarithm)]


def _matrix_last(x: Signal, dim1: int, dim2: int) -> tuple[Signal, list[int]]:
    """With these two axes as its last. Also gives the order of axes that made it so."""
    pair = [dim1 % x.ndim, dim2 % x.ndim]
    if x.axis in pair:
        raise Refusal(_WHOLE_SIGNAL, WINDOWED)
    order = [axis for axis in range(x.ndim) if axis not in pair] + pair
    return x.permute(order), order


def _places(x: Signal) -> Array:
    """Where each element of a matrix lies once its rows are joined."""
    return np.arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:])


@rule("diagonal", linear=True)
def diagonal(op: Operation, x: Signal, offset: int, dim1: int, dim2: int) -> Signal:
    x, _ = _matrix_last(x, dim1, dim2)
    flat, wanted = x.merge_axes(x.ndim - 2), _places(x).diagonal(offset)
    return flat.like(ops.take(flat.value, constant(wanted), flat.ndim - 1))


@rule("diagonal_scatter", linear=True)
def write_diagonal(
    op: Operation, x: Signal, src: Signal, offset: int, dim1: int, dim2: int
) -> Signal:
    x, order = _matrix_last(x, dim1, dim2)
    both = axes.concat([x.merge_axes(x.ndim - 2), src], x.ndim - 2)
    sources = _places(x)
    sources.flat[_places(x).diagonal(offset)] = sources.size + np.arange(src.shape[-1])
    written = both.like(ops.take(both.value, constant(sources), both.ndim - 1))
    return written.permute(np.argsort(order).tolist())
