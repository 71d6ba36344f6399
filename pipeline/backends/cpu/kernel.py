"""Emits one tiled loop nest as an LLVM function. Maps, reductions and products all go this way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from hopline.backends.cpu.arithmetic import Vector, cast, pair
from hopline.backends.cpu.assembly import SCALAR_TYPES, Function, Register, literal
from hopline.backends.cpu.integers import PairSums
from hopline.backends.cpu.prefetch import prefetch_for
from hopline.codegen.expressions import (
    NEUTRAL,
    Apply,
    Buffer,
    Expression,
    Fold,
    Read,
    guard_along,
    reads,
)
from hopline.codegen.loops import LoopNest
from hopline.codegen.target import Target
from hopline.codegen.tiling import CACHE_LINE, spans
from hopline.program.value import BOOL

Pointers: TypeAlias = dict[Read, Register]
"""For each access, where it stands at the current turn of the enclosing loops."""
Turn: TypeAlias = Callable[[Pointers, int, list[Register]], list[Register] | None]

_UNROLLED_TERMS = 16  # multiply-adds that a turn of the innermost loop should hold
_TILE_BYTES = 4096  # the largest register tile: 32 vectors of 16 float64 values


def kernel_text(nest: LoopNest, declarations: set[str], target: Target) -> str:
    """A function without its name. It takes a pointer for each of `nest.accesses`."""
    return _KernelWriter(nest, declarations, target).write()


class _KernelWriter:
    """Writes a nest's loops from the outside in, with a moving pointer for each access."""

    def __init__(self, nest: LoopNest, declarations: set[str], target: Target) -> None:
        assert nest.vector_axis is not None, "the nest must be tiled"
        self._nest, self._fold, self._f = nest, nest.fold, Function(declarations)
        self._pair_sums, self._prefetch = PairSums(self._f, target), prefetch_for(nest)
        self._vector_axis, self._row_axis = nest.vector_axis, nest.row_axis
        self._lanes = nest.axes[nest.vector_axis].lanes
        self._reduce_axes = range(len(nest.shape), len(nest.axes))

    def write(self) -> str:
        pointers = {read: Register(f"%p{i}", "ptr") for i, read in enumerate(self._nest.accesses)}
        if self._fold:
            self._sums = self._f.emit(f"alloca i8, i32 {_TILE_BYTES}, align 64", "ptr")
        signature = ", ".join(map(str, pointers.values()))
        if prefetch := self._prefetch:
            pointers[prefetch.place] = self._f.advance(pointers[prefetch.weights], prefetch.ahead)
        self._parallel_loops(self._nest.order, pointers, {})
        return "\n".join([f"({signature}) nounwind {{", *self._f.lines, "ret void", "}"])

    def _moved(
        self, pointers: Pointers, axis: int | None, by: Register | int, scale: int = 1
    ) -> Pointers:
        return {
            read: self._f.advance(at, by, scale * read.stride(axis) * read.dtype.itemsize)
            for read, at in pointers.items()
        }

    def _tiles(
        self,
        axis: int | None,
        extent: int,
        size: int,
        pointers: Pointers,
        body: Turn,
        carried: Sequence[Register] = (),
        guard: Read | None = None,
    ) -> list[Register]:
        """Loops over the tiles along an axis, and then the short one at its end.

        `body` writes one turn. It takes the pointers, the tile's size and the carried registers.
        """
        start, values = 0, list(carried)
        for span, count in spans(extent, size):
            origin = self._moved(pointers, axis, start)

            def turn(
                index: Register | int, values: list[Register], at: Pointers = origin, n: int = span
            ) -> list[Register] | None:
                return body(self._moved(at, axis, index, n), n, values)

            if guard:
                goes_on = partial(self._is_true, origin[guard], span)
                values = self._f.loop_while(count, goes_on, turn, values)
            else:
                values = self._f.loop(count, turn, values)
            start += span * count
        return values

    def _is_true(self, booleans: Register, stride: int, index: Register) -> Register:
        return self._f.load(self._f.advance(booleans, index, stride), BOOL)

    def _along(
        self, axis: int, size: int, at: Pointers, body: Turn, carried: Sequence[Register] = ()
    ) -> list[Register]:
        """Loops over one of the nest's axes, as far as its guard allows."""
        guard = guard_along(self._nest.expression, axis)
        return self._tiles(axis, self._nest.axes[axis].extent, size, at, body, carried, guard)

    def _parallel_loops(
        self, axes: Sequence[int], pointers: Pointers, tile: dict[int | None, int]
    ) -> None:
        """`tile` holds how many indices the current turn has, along each axis outside these."""
        if not axes:
            self._tile(pointers, tile.get(self._row_axis, 1), tile.get(self._vector_axis, 1))
            return
        index, axis = axes[0], self._nest.axes[axes[0]]

        def inside(at: Pointers, span: int, _: list[Register]) -> None:
            self._parallel_loops(axes[1:], at, tile | {index: span})

        self._along(index, axis.tile, pointers, inside)

    def _tile(self, pointers: Pointers, rows: int, width: int) -> None:
        if self._fold is None:
            self._finish(pointers, width, {})
            return
        fold = self._fold
        moving = [*reads(fold), *([self._prefetch.place] if self._prefetch else [])]
        inside = {read: pointers[read] for read in moving if read in pointers}
        if self._vector_axis in self._reduce_axes:
            sums = self._dot_products(fold, inside, rows)
        else:
            sums = self._outer_products(fold, inside, rows, width)
        # The sums go through memory. What follows the Fold is then a loop over them, and its code
        # is written once instead of once for each register.
        place = 0
        for total in sums:
            self._f.store(self._f.advance(self._sums, place, fold.dtype.itemsize), total)
            place += total.lanes
        by_axis = {self._row_axis: width, self._vector_axis: 1}
        strides = tuple(by_axis.get(axis, 0) for axis in range(len(self._nest.shape)))
        sums_at = Read(Buffer(rows * width, fold.dtype), strides)
        after_fold = reads(self._nest.statement, into_folds=False)
        outside = {read: pointers[read] for read in after_fold if read in pointers}

        def finish_vector(at: Pointers, lanes: int, _: list[Register]) -> None:
            self._finish(at, lanes, {fold: self._f.load(at[sums_at], fold.dtype, lanes)})

        def finish_row(at: Pointers, *_: object) -> None:
            self._tiles(self._vector_axis, width, self._lanes, at, finish_vector)

        self._tiles(self._row_axis, rows, 1, outside | {sums_at: self._sums}, finish_row)

    def _neutral(self, fold: Fold, lanes: int) -> Register:
        return literal(NEUTRAL[fold.kind].of(fold.dtype), SCALAR_TYPES[fold.dtype.name], lanes)

    def _combine(self, fold: Fold, total: Register, term: Register) -> Register:
        function = "add" if fold.kind == "sum" else fold.kind
        return Vector(self._f, total).map(function, Vector(self._f, term)).register

    def _reduce_loops(
        self,
        axes: Sequence[int],
        innermost: Callable[[Pointers, list[Register]], list[Register]],
        pointers: Pointers,
        sums: list[Register],
    ) -> list[Register]:
        if not axes:
            return innermost(pointers, sums)
        is_innermost = axes[0] == self._reduce_axes[-1]
        # Two and four both divide the runs of a guard.
        unrolled = (2 if 4 * len(sums) > _UNROLLED_TERMS else 4) if is_innermost else 1

        def turn(at: Pointers, span: int, sums: list[Register]) -> list[Register]:
            if self._prefetch and is_innermost:
                place = self._prefetch.place
                for offset in range(0, span * place.stride(axes[0]), CACHE_LINE):
                    self._f.prefetch(self._f.advance(at[place], offset))
            for index in range(span):
                sums = self._reduce_loops(
                    axes[1:], innermost, self._moved(at, axes[0], index), sums
                )
            return sums

        return self._along(axes[0], unrolled, pointers, turn, sums)

    def _outer_products(self, fold: Fold, at: Pointers, rows: int, width: int) -> list[Register]:
        """A tile of sums held in registers, with vectors along a parallel axis."""
        cells = [
            (row, column, min(self._lanes, width - column))
            for row in range(rows)
            for column in range(0, width, self._lanes)
        ]

        def add_terms(at: Pointers, sums: list[Register]) -> list[Register]:
            load = partial(self._load, at, {})
            return [
                self._combine(fold, total, self._evaluate(fold.body, partial(load, *cell), {}))
                for total, cell in zip(sums, cells, strict=True)
            ]

        def add_pairs(at: Pointers, sums: list[Register]) -> list[Register]:
            load, factors = partial(self._load, at, {}), reads(fold.term)
            return [
                self._pair_sums.added(total, *(load(*cell, read) for read in factors))
                for total, cell in zip(sums, cells, strict=True)
            ]

        def add_group(at: Pointers, sums: list[Register]) -> list[Register]:
            zeros = [self._pair_sums.zeros(lanes) for _, _, lanes in cells]
            pair_sums = self._reduce_loops(self._reduce_axes[-1:], add_pairs, at, zeros)
            integers = map(self._pair_sums.total, pair_sums)
            load = partial(self._load, at, {})
            scaled = (
                self._evaluate(fold.body, partial(load, *cell), {fold.term: integer})
                for cell, integer in zip(cells, integers, strict=True)
            )
            return [self._combine(fold, *both) for both in zip(sums, scaled, strict=True)]

        start = [self._neutral(fold, lanes) for _, _, lanes in cells]
        if fold.is_grouped:
            return self._reduce_loops(self._reduce_axes[:-1], add_group, at, start)
        return self._reduce_loops(self._reduce_axes, add_terms, at, start)

    def _dot_products(self, fold: Fold, at: Pointers, rows: int) -> list[Register]:
        """One sum for each row, with vectors along a reduce axis."""
        axis, lanes = self._vector_axis, self._lanes

        def add_terms(at: Pointers, span: int, sums: list[Register]) -> list[Register]:
            load, added = partial(self._load, at, {}), []
            for row, total in enumerate(sums):
                term = self._evaluate(fold.body, partial(load, row, 0, span), {})
                if span < lanes:  # the lanes past the axis's end must not count
                    wide = self._f.shuffle(term, [min(lane, span - 1) for lane in range(lanes)])
                    used = self._f.assemble([literal(lane < span, "i1") for lane in range(lanes)])
                    term = self._f.select(used, wide, self._neutral(fold, lanes))
                added.append(self._combine(fold, total, term))
            return added

        def along_vectors(at: Pointers, sums: list[Register]) -> list[Register]:
            return self._along(axis, lanes, at, add_terms, sums)

        others = [other for other in self._reduce_axes if other != axis]
        sums = self._reduce_loops(others, along_vectors, at, [self._neutral(fold, lanes)] * rows)
        # Each vector's halves are combined until one lane is left.
        while (half := sums[0].lanes // 2) > 0:
            halves = (range(half), range(half, 2 * half))
            sums = [self._combine(fold, *(self._f.shuffle(x, h) for h in halves)) for x in sums]
        return sums

    def _load(
        self,
        pointers: Pointers,
        loaded: dict[tuple[Read, int, int], Register],
        row: int,
        column: int,
        lanes: int,
        read: Read,
    ) -> Register:
        """The vector at one cell of the tile. Cells that want the same memory share one load."""
        if read.is_literal:
            assert read.buffer.data is not None
            return literal(read.buffer.data[read.offset], SCALAR_TYPES[read.dtype.name], lanes)
        f, item = self._f, read.dtype.itemsize
        stride = read.distance(self._vector_axis, 1)
        offset = read.distance(self._row_axis, row) + read.distance(self._vector_axis, column)
        if read.row is None:
            key = (read, offset, lanes)
            if key not in loaded:
                at = f.advance(pointers[read], offset, item)
                loaded[key] = f.load(at, read.dtype, lanes, stride)
            return loaded[key]
        load = partial(self._load, pointers, loaded, row, column)
        places = self._looked_up(read, f.advance(pointers[read], offset, item), lanes, load)
        if len(places) == 1:
            return f.load(places[0], read.dtype, lanes, stride)
        return f.assemble([f.load(place, read.dtype) for place in places])

    def _looked_up(
        self, read: Read, at: Register, lanes: int, load: Callable[[int, Read], Register]
    ) -> list[Register]:
        """The address of each lane if each looks up its own row, and otherwise of the first."""
        if read.row is None:
            return [at]
        f, item = self._f, read.dtype.itemsize
        index = load(lanes if read.row.stride(self._vector_axis) else 1, read.row)
        places = (f.advance(at, i, read.stride(self._vector_axis) * item) for i in range(lanes))
        return [
            f.advance(place, f.lane(index, i), read.row_stride * item)
            for i, place in zip(range(index.lanes), places, strict=False)
        ]

    def _evaluate(
        self, part: Expression, load: Callable[[Read], Register], known: dict[Expression, Register]
    ) -> Register:
        """A Fold's result must be in `known` already."""
        if part not in known:
            if isinstance(part, Read):
                known[part] = load(part)
            elif isinstance(part, Apply):
                first, *rest = (Vector(self._f, self._evaluate(x, load, known)) for x in part.args)
                if part.function == "cast":
                    known[part] = cast(first, part.args[0].dtype, part.dtype).register
                elif part.function == "pair":
                    known[part] = pair(first, *rest).register
                else:
                    known[part] = first.map(part.function, *rest).register
        return known[part]

    def _finish(self, pointers: Pointers, lanes: int, known: dict[Expression, Register]) -> None:
        """Computes one vector of the nest's result, and writes it."""
        into, load = self._nest.into, partial(self._load, pointers, {}, 0, 0)
        result = self._evaluate(self._nest.expression, partial(load, lanes), known)
        places = self._looked_up(into, pointers[into], lanes, load)
        if len(places) > 1:
            for lane, place in enumerate(places):
                self._f.store(place, self._f.lane(result, lane))
            return
        stride = into.stride(self._vector_axis)
        self._f.store(places[0], result, None if stride == 1 else stride * into.dtype.itemsize)
