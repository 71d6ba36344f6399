"""Lazy tensors: arithmetic over strided reads, not yet tied to any loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from hopline.program.value import Array, DType, Shape


@dataclass(eq=False)
class Buffer:
    size: int  # in elements
    dtype: DType
    area: str = "scratch"  # or state, weights, io
    data: Array | None = None  # of weights
    address: int = 0  # in bytes from the area's start; for io, which array


@dataclass(frozen=True)
class Cursor:
    """A run-time offset: `stride` times a loop's turn, or a ring's write position."""

    stride: int
    loop: int | None = None
    advance: int = 0
    capacity: int = 0


@dataclass(frozen=True, eq=False)
class Read:
    """Element `offset + strides · position`. `inner` strides belong to an enclosing Fold."""

    buffer: Buffer
    strides: Shape
    offset: int = 0
    inner: Shape = ()
    cursors: tuple[Cursor, ...] = ()
    row: Read | None = None  # a look-up adds `row_stride` times the integer read here
    row_stride: int = 0

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def is_packable(self) -> bool:
        return self.buffer.data is not None and not self.cursors and self.row is None


@dataclass(frozen=True, eq=False)
class Apply:
    op: str
    args: tuple[Expression, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Fold:
    """The sum, max or min of `body` over inner axes. A matrix product is a sum of products."""

    kind: str
    body: Expression
    extents: Shape
    dtype: DType


Expression: TypeAlias = Read | Apply | Fold


def parts(expression: Expression, into_folds: bool = True) -> Iterator[Expression]:
    """Each distinct part, once."""
    seen, stack = set(), [expression]
    while stack:
        part = stack.pop()
        if part not in seen:
            seen.add(part)
            yield part
            if isinstance(part, Apply):
                stack.extend(reversed(part.args))
            elif isinstance(part, Fold) and into_folds:
                stack.append(part.body)
            elif isinstance(part, Read) and part.row:
                stack.append(part.row)


def reads(expression: Expression, into_folds: bool = True) -> list[Read]:
    return [part for part in parts(expression, into_folds) if isinstance(part, Read)]


def fold_in(expression: Expression) -> Fold | None:
    return next((part for part in parts(expression) if isinstance(part, Fold)), None)


def rewrite(
    expression: Expression, change: Callable[[Read], Read], extents: Shape | None = None
) -> Expression:
    """The same arithmetic over changed reads."""
    done: dict[Expression, Expression] = {}

    def visit(part: Expression) -> Expression:
        if part not in done:
            if isinstance(part, Read):
                row = part.row and change(part.row)
                done[part] = replace(change(part), row=row)
            elif isinstance(part, Apply):
                done[part] = replace(part, args=tuple(map(visit, part.args)))
            else:
                inner = part.extents if extents is None else extents
                done[part] = replace(part, body=visit(part.body), extents=inner)
        return done[part]

    return visit(expression)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with the axes laid out in `order`, outermost first."""
    order = range(len(shape)) if order is None else order
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def reshaped_strides(strides: Shape, old: Shape, new: Shape) -> Shape | None:
    """The strides of a reshape that moves nothing, if there is one."""
    runs: list[tuple[int, int]] = []  # size and stride of each evenly spaced run, innermost first
    for size, stride in zip(old[::-1], strides[::-1], strict=True):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    result = []
    for size in reversed(new):
        if size == 1:
            result.append(0)
            continue
        left, stride = runs.pop(0)
        if left % size:
            return None
        result.append(stride)
        if left > size:
            runs.insert(0, (left // size, stride * size))
    return tuple(result[::-1])
