"""Gaussian elimination and Cholesky's method, written out in the Program's operations.

The matrices are small and many: one for each bin of each frame. So every operation here works on
all of them at once, and each backend vectorises across the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hopline.program import ops
from hopline.program.value import Value, constant


@dataclass(frozen=True)
class Matrices:
    """Values of (rows, columns, batch): a real part, and perhaps an imaginary one.

    Arithmetic is element by element, and broadcasts.
    """

    parts: tuple[Value, ...]

    @property
    def rows(self) -> int:
        return self.parts[0].shape[0]

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]

    def each(self, change: Callable[[Value], Value]) -> Matrices:
        return Matrices(tuple(map(change, self.parts)))

    def __getitem__(self, spans: tuple[slice, slice]) -> Matrices:
        rows, columns = range(self.rows)[spans[0]], range(self.columns)[spans[1]]
        lower = self.each(lambda part: ops.narrow(part, 0, rows.start, len(rows)))
        return lower.each(lambda part: ops.narrow(part, 1, columns.start, len(columns)))

    def __sub__(self, other: Matrices) -> Matrices:
        return Matrices(tuple(a - b for a, b in zip(self.parts, other.parts, strict=True)))

    def __mul__(self, other: Matrices) -> Matrices:
        if len(self.parts) == 1:
            return other.each(lambda part: self.parts[0] * part)
        (a, b), (c, d) = self.parts, other.parts
        return Matrices((a * c - b * d, a * d + b * c))

    def __truediv__(self, divisor: Matrices) -> Matrices:
        if len(divisor.parts) == 1:
            return self.divided_by_real(divisor.parts[0])
        # The square of a quiet signal's covariance would underflow, so we scale it first.
        size = divisor.size()
        scaled = divisor.divided_by_real(size)
        return self * scaled.conjugate().divided_by_real(scaled.power() * size)

    def divided_by_real(self, divisor: Value) -> Matrices:
        return self.each(lambda part: part / divisor)

    def conjugate(self) -> Matrices:
        return Matrices((self.parts[0], *(-imag for imag in self.parts[1:])))

    def adjoint(self) -> Matrices:
        return self.conjugate().each(lambda part: ops.transpose(part, (1, 0, 2)))

    def size(self) -> Value:
        """|real| + |imaginary|, by which LAPACK chooses its pivots too."""
        real, *imag = (part.map("abs") for part in self.parts)
        return sum(imag, real)

    def power(self) -> Value:
        real, *imag = (part * part for part in self.parts)
        return sum(imag, real)

    def magnitude(self) -> Value:
        size = self.size()
        return size.map("eq", 0).where(0.0, self.divided_by_real(size).power().sqrt() * size)

    def identity(self) -> Matrices:
        """Of the same shape and type."""
        real = self.parts[0]
        tables = (np.eye(self.rows), np.zeros((self.rows, self.rows)))[: len(self.parts)]
        ones = Matrices(tuple(constant(table[..., None], real.dtype) for table in tables))
        return ones.each(lambda part: ops.broadcast(part, real.shape))

    def column_sums(self) -> Matrices:
        return self.each(lambda part: ops.reduce("sum", part, [0]))


Solver = Callable[[Matrices, Matrices], Matrices]


def _joined(blocks: Sequence[Matrices], axis: int) -> Matrices:
    parts = zip(*(block.parts for block in blocks), strict=True)
    return Matrices(tuple(ops.concat(each, axis) for each in parts))


def _where(mask: Value, chosen: Matrices, otherwise: Matrices) -> Matrices:
    return Matrices(tuple(map(mask.where, chosen.parts, otherwise.parts)))


class Reduced(NamedTuple):
    """An upper triangle, as elimination leaves it."""

    pivots: list[Matrices]
    rows: list[Matrices]
    """What lies to the right of each pivot, divided by it."""
    sign: Matrices
    """-1 where an odd number of rows were exchanged, and otherwise 1."""


def eliminate(matrices: Matrices) -> Reduced:
    """With partial pivoting. Columns beyond the square are right-hand sides."""
    pivots, rows, sign = [], [], constant(1.0, matrices.parts[0].dtype)
    while True:
        best = _best_row(matrices[:, :1].size())
        is_best = best.map("eq", constant(np.arange(matrices.rows)[:, None, None]))
        zeros = matrices.each(lambda part: constant(0.0, part.dtype))
        row = _where(is_best, matrices, zeros).column_sums()
        sign = best.map("eq", 0).where(sign, -sign)
        pivots.append(row[:, :1])
        rows.append(row[:, 1:] / row[:, :1])
        if matrices.rows == 1:
            return Reduced(pivots, rows, Matrices((sign,)))
        # The first row takes the place of the pivot's.
        is_replaced = ops.narrow(is_best, 0, 1, matrices.rows - 1)
        others = _where(is_replaced, matrices[:1, :], matrices[1:, :])
        # Under a pivot of zero there are only zeros, so the determinant is 0 and not NaN.
        is_singular = pivots[-1].size().map("eq", 0)
        matrices = others[:, 1:] - others[:, :1] * _where(is_singular, zeros, rows[-1])


def _best_row(sizes: Value) -> Value:
    """The first of the largest. If one is NaN, it is the last row."""
    count = sizes.shape[0]
    is_largest = sizes.map("eq", ops.reduce("max", sizes, [0]))
    numbers = constant(np.arange(count)[:, None, None])
    return ops.reduce("min", is_largest.where(numbers, count - 1), [0])


def _substitute_back(rows: Sequence[Matrices]) -> Matrices:
    """Each row holds a unit upper triangle's part beyond the diagonal, and then its right side."""
    solved = rows[-1]
    for row in reversed(rows[:-1]):
        factors = row[:, : solved.rows].each(lambda part: ops.transpose(part, (1, 0, 2)))
        solved = _joined([row[:, solved.rows :] - (factors * solved).column_sums(), solved], 0)
    return solved


def solve(matrices: Matrices, right: Matrices) -> Matrices:
    return _substitute_back(eliminate(_joined([matrices, right], 1)).rows)


def _reversed(matrices: Matrices, axis: int) -> Matrices:
    order = constant(np.arange(matrices.parts[0].shape[axis])[::-1])
    return matrices.each(lambda part: ops.take(part, order, axis))


def solve_triangular(
    triangle: Matrices, right: Matrices, upper: bool, has_unit_diagonal: bool = False
) -> Matrices:
    """It never reads the other side of the diagonal."""
    if not upper:  # with the unknowns and the equations in reverse order, it is an upper one
        turned = _reversed(_reversed(triangle, 0), 1)
        return _reversed(solve_triangular(turned, _reversed(right, 0), True, has_unit_diagonal), 0)
    both, rows = _joined([triangle, right], 1), []
    for index in range(triangle.rows):
        row = both[index : index + 1, index:]
        rows.append(row[:, 1:] if has_unit_diagonal else row[:, 1:] / row[:, :1])
    return _substitute_back(rows)


def cholesky(matrices: Matrices) -> tuple[Matrices, list[Value]]:
    """The lower factor, from the lower triangle alone, and where each pivot is not positive."""
    count, columns, failed = matrices.rows, [], []
    for index in range(count):
        pivot = matrices[:1, :1].parts[0]
        failed.append(~(pivot > 0))
        root = pivot.sqrt()
        # The diagonal is real, whatever rounding has left in its imaginary part.
        parts = (root, ops.broadcast(constant(0.0, root.dtype), root.shape))
        blocks = [Matrices(parts[: len(matrices.parts)])]
        if matrices.rows > 1:
            below = matrices[1:, :1].divided_by_real(root)
            matrices = matrices[1:, 1:] - below * below.adjoint()
            blocks.append(below)
        column = _joined(blocks, 0)
        columns.append(Matrices(tuple(ops.pad(part, 0, index, 0) for part in column.parts)))
    return _joined(columns, 1), failed
