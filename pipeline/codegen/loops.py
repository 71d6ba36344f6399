"""Loop nests, and the schedule that runs them in order. All of it is plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from hopline.codegen.expressions import (
    Apply,
    Buffer,
    Expression,
    Fold,
    Read,
    RingCursor,
    fold_in,
    guard_along,
    reads,
    rewrite,
)
from hopline.program.value import Shape


@dataclass(frozen=True)
class Axis:
    """One loop of a nest.

    The turns of a `parallel` axis write different elements and read nothing that another turn
    writes, so they may run in any order or all at once. A `reduce` axis belongs to the Fold.
    """

    extent: int
    role: Literal["parallel", "reduce"]
    tile: int = 1
    """How many indices one turn works on, in registers. The last turn may have fewer."""
    lanes: int = 0
    """On the one axis along which vectors lie, their width."""


@dataclass(frozen=True, eq=False)
class LoopNest:
    """For each index along the parallel axes, `into = expression`. It becomes one kernel."""

    into: Read
    expression: Expression
    axes: tuple[Axis, ...]
    """The parallel ones, and then the Fold's. Each read has its strides in this order."""
    order: tuple[int, ...]
    """The parallel axes, outermost loop first."""
    sources: tuple[str, ...]
    """The places in the model whose work is fused here."""

    @staticmethod
    def untiled(
        into: Read, expression: Expression, shape: Shape, sources: tuple[str, ...]
    ) -> LoopNest:
        fold = fold_in(expression)
        axes = [Axis(extent, "parallel") for extent in shape]
        axes += [Axis(extent, "reduce") for extent in (fold.extents if fold else ())]
        return LoopNest(into, expression, tuple(axes), tuple(range(len(shape))), sources)

    @cached_property
    def extents(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    @property
    def shape(self) -> Shape:
        """The shape of what it writes: the extents of its parallel axes."""
        return self.extents[: len(self.order)]

    @cached_property
    def fold(self) -> Fold | None:
        return fold_in(self.expression)

    @property
    def vector_axis(self) -> int | None:
        return next((index for index, axis in enumerate(self.axes) if axis.lanes), None)

    @property
    def row_axis(self) -> int | None:
        """The second axis of its register tile, if that has one."""
        tiled = (index for index, axis in enumerate(self.axes) if axis.tile > 1 and not axis.lanes)
        return next(tiled, None)

    @property
    def guarded_axis(self) -> int | None:
        """The axis whose loop may end early, if it has one."""
        return next((a for a in range(len(self.axes)) if guard_along(self.expression, a)), None)

    @property
    def statement(self) -> Apply:
        """The write and the expression as one tree, for code that treats all accesses alike."""
        return Apply("store", (self.into, self.expression), self.into.dtype)

    @cached_property
    def accesses(self) -> list[Read]:
        """The write, and then each read that needs memory. A kernel takes a pointer for each."""
        return [read for read in reads(self.statement) if not read.is_literal]

    @property
    def multiply_adds(self) -> int:
        fold = self.fold
        if fold and fold.kind == "sum" and isinstance(fold.body, Apply):
            each = 2 if fold.is_grouped else 1
            return each * math.prod(self.extents) if fold.body.function == "mul" else 0
        return 0

    def with_accesses(
        self, change: Callable[[Read], Read], fold_extents: Shape | None = None
    ) -> LoopNest:
        statement = rewrite(self.statement, change, fold_extents)
        assert isinstance(statement, Apply)
        into, expression = statement.args
        assert isinstance(into, Read)
        return replace(self, into=into, expression=expression)


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs `body` `count` times, one turn after another. A scan becomes this."""

    number: int  # by which a `TurnCursor` names it
    count: int
    body: tuple[Statement, ...]


Statement: TypeAlias = LoopNest | Repeat


@dataclass(frozen=True)
class StateLayout:
    """Where a piece of state lives in its buffer.

    A history keeps its steps along `axis`. They end at `newest`, plus its ring's position. A ring
    is stored twice in a row, unless it is a cache. A cache's ring starts at `newest` and wraps.
    """

    read: Read
    shape: Shape
    axis: int | None = None
    newest: int = 0
    ring: RingCursor | None = None
    is_cache: bool = False


@dataclass(frozen=True, eq=False)
class Schedule:
    """One hop of one slot. Each statement may read what those before it wrote.

    It says nothing of slots or threads: how to spread the work is the emitter's choice.
    """

    body: tuple[Statement, ...]
    ports: tuple[Buffer, ...]
    """The Program's inputs, and then its outputs."""
    state: dict[str, StateLayout]

    def after(self, change: Callable[[LoopNest], LoopNest]) -> Schedule:
        """The schedule with a pass applied to each loop nest."""
        return self.expanded(lambda nest: [change(nest)])

    def expanded(self, change: Callable[[LoopNest], Iterable[LoopNest]]) -> Schedule:
        """As `after`, for a pass that may make several nests out of one."""

        def changed(statements: Iterable[Statement]) -> Iterator[Statement]:
            for statement in statements:
                if isinstance(statement, Repeat):
                    yield replace(statement, body=tuple(changed(statement.body)))
                else:
                    yield from change(statement)

        return replace(self, body=tuple(changed(self.body)))


def nests_in(statements: Iterable[Statement]) -> Iterator[LoopNest]:
    for statement in statements:
        if isinstance(statement, Repeat):
            yield from nests_in(statement.body)
        else:
            yield statement
