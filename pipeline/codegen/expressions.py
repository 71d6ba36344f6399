"""What a loop nest computes at one position: arithmetic over strided reads of buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from hopline.program.value import Array, DType, Shape


class Neutral(NamedTuple):
    """What a Fold starts from, since it changes no result."""

    of_floats: float
    of_integers: int

    def of(self, dtype: DType) -> float:
        return self.of_floats if dtype.kind == "f" else self.of_integers


NEUTRAL = {
    "sum": Neutral(0, 0),
    "max": Neutral(-math.inf, -(2**63)),
    "min": Neutral(math.inf, 2**63 - 1),
}

Area: TypeAlias = Literal["port", "state", "weights", "scratch"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of memory.

    Each slot has its own ports (the inputs and outputs) and state. All slots read the same weights.
    Scratch holds values only within one hop.
    """

    size: int  # in elements
    dtype: DType
    area: Area = "scratch"
    name: str = ""  # of a port, or of a piece of state
    arranged: Callable[[], Array] | None = None
    """Gives weights in any shape, and as a view if it can. So no pass has to copy a large model."""
    may_be_replaced: bool = False  # by new weights, under the same code

    @property
    def data(self) -> Array | None:
        """The weights as a flat array, which is made anew at each use. None for other areas."""
        return self.arranged().ravel() if self.arranged else None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class TurnCursor:
    """Moves a read by `stride` at each turn of the `Repeat` that has this number."""

    stride: int
    repeat: int


@dataclass(frozen=True)
class RingCursor:
    """Moves a read by `stride` times the position at which a ring buffer is written in this hop."""

    stride: int
    advance: int
    capacity: int

    def position(self, hops: int) -> int:
        return hops * self.advance % self.capacity


@dataclass(frozen=True)
class Panels:
    """Weights that are packed as panels, each `width` wide along `axis`.

    Within a panel, neighbours along that axis are adjacent. Its stride holds only between the
    panels' first elements.
    """

    axis: int
    width: int


@dataclass(frozen=True, eq=False)
class Read:
    """The element at `offset`, plus each index times its stride, plus what the cursors add."""

    buffer: Buffer
    strides: Shape
    offset: int = 0
    inner: Shape = ()
    """The strides along the axes of the `Fold` that encloses it."""
    cursors: tuple[TurnCursor | RingCursor, ...] = ()
    row: Read | None = None
    """For a look-up in a table: the integer that is read here, times `row_stride`, is added too."""
    row_stride: int = 0
    panels: Panels | None = None
    guard: Read | None = None
    """Booleans along one axis, first true and then false. From the first false one on, the buffer
    may hold anything, and a loop over that axis ends.
    """

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def is_packable(self) -> bool:
        """Whether it reads weights in an order that is known ahead, so they can be rearranged."""
        return self.buffer.area == "weights" and not self.cursors and self.row is None

    @property
    def is_literal(self) -> bool:
        """Whether it always gives the same number, which code can then hold without memory."""
        is_fixed = self.is_packable and not self.buffer.may_be_replaced
        return is_fixed and not any(self.strides + self.inner)

    def stride(self, axis: int | None) -> int:
        """Along one of its loop nest's axes. Outside a Fold, a read ignores the Fold's axes."""
        strides = self.strides + self.inner
        return 0 if axis is None or axis >= len(strides) else strides[axis]

    def distance(self, axis: int | None, index: int) -> int:
        """How many elements lie between index 0 and `index` along an axis."""
        within = index % self.panels.width if self.panels and self.panels.axis == axis else 0
        return (index - within) * self.stride(axis) + within


@dataclass(frozen=True, eq=False)
class Apply:
    """A function from `POINTWISE`, or `cast`. With int8 weights there are two more.

    `pair` rounds two floats and keeps them in one integer. `dot` takes such a pair and a pair of
    weights, and gives the sum of the two products.
    """

    function: str
    args: tuple[Expression, ...]
    dtype: DType
    source: str = ""


@dataclass(frozen=True, eq=False)
class Fold:
    """The sum, max or min of `body` over inner axes. A matrix product is a sum of products."""

    kind: str
    body: Expression
    extents: Shape
    dtype: DType
    source: str = ""
    is_grouped: bool = False
    """Whether the body is an integer, cast to a float, times a scale that does not change along the
    last axis. The integers along that axis can then be added up first.
    """

    @property
    def term(self) -> Expression:
        """The part of the body that changes along the last axis."""
        if not self.is_grouped:
            return self.body
        assert isinstance(self.body, Apply) and isinstance(self.body.args[0], Apply)
        return self.body.args[0].args[0]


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
            elif isinstance(part, Read):
                stack.extend(filter(None, (part.guard, part.row)))


def reads(expression: Expression, into_folds: bool = True) -> list[Read]:
    return [part for part in parts(expression, into_folds) if isinstance(part, Read)]


def guard_along(expression: Expression, axis: int) -> Read | None:
    """The guard that ends the loop over an axis, if any. All guards along it are the same."""
    guards = (read.guard for read in reads(expression) if read.guard)
    return next((guard for guard in guards if guard.stride(axis) == 1), None)


def fold_in(expression: Expression) -> Fold | None:
    """The expression's Fold, if it has one. The scheduler never puts two into one."""
    return next((part for part in parts(expression) if isinstance(part, Fold)), None)


def rewrite(
    expression: Expression, change: Callable[[Read], Read], extents: Shape | None = None
) -> Expression:
    """The same arithmetic over changed reads. With `extents`, its Fold runs over those."""
    done: dict[Expression, Expression] = {}

    def visit(part: Expression) -> Expression:
        if part not in done:
            if isinstance(part, Read):
                row, guard = (other and change(other) for other in (part.row, part.guard))
                done[part] = replace(change(part), row=row, guard=guard)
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


def broadcasting(strides: Shape, shape: Shape) -> Shape:
    """Strides with which an axis of size one can be read at any index."""
    return tuple(stride if size > 1 else 0 for stride, size in zip(strides, shape, strict=True))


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
