"""Turns one lazy tensor into a loop nest. Maps, reductions and products all come through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from hopline.backends.cpu.arithmetic import Arithmetic
from hopline.backends.cpu.assembly import SCALAR_TYPES, Function, Register, literal
from hopline.backends.cpu.expressions import (
    Apply,
    Buffer,
    Expression,
    Fold,
    Read,
    fold_in,
    reads,
    rewrite,
)
from hopline.backends.cpu.tiling import (
    Target,
    choose_tiling,
    in_panels,
    merge_axes,
    relaid,
    spans,
)
from hopline.program.value import Shape

Pointers: TypeAlias = dict[Read, Register]
_NEUTRAL = {"sum": (0, 0), "max": (-float("inf"), -(2**63)), "min": (float("inf"), 2**63 - 1)}
_UNROLLED_TERMS = 16  # multiply-adds that a turn of the innermost loop should hold


class Kernel:
    """`text` is a function that takes one pointer for each of `arguments`."""

    def __init__(
        self, into: Read, expression: Expression, shape: Shape, target: Target, declared: set[str]
    ) -> None:
        store, self._shape = merge_axes(Apply("store", (into, expression), into.dtype), shape)
        self._tiling = choose_tiling(store, self._shape, target)
        self._lanes, self._rank = target.lanes, len(self._shape)
        fold = fold_in(store)
        self._extents = self._shape + (fold.extents if fold else ())
        self._panelled: set[Buffer] = set()
        self._panel = self._tiling.vectors // self._tiling.panels * target.lanes
        self._store = rewrite(store, self._pack)
        self._fold = fold_in(self._store)
        self._f = Function(declared)
        self._math = Arithmetic(self._f)
        self.arguments = [read for read in reads(self._store) if not self._is_literal(read)]
        pointers = {read: Register(f"%p{i}", "ptr") for i, read in enumerate(self.arguments)}
        if self._fold:
            self._sums = self._f.emit("alloca i8, i32 4096, align 64", "ptr")
        self._nest(self._loop_order(), pointers, {})
        signature = ", ".join(map(str, pointers.values()))
        self.text = f"({signature}) nounwind {{\n" + "\n".join(self._f.lines) + "\nret void\n}"

    @staticmethod
    def _is_literal(read: Read) -> bool:
        return read.is_packable and not any(read.strides + read.inner)

    def _pack(self, read: Read) -> Read:
        axis, strides = self._tiling.vector_axis, read.strides + read.inner
        if not read.is_packable or axis >= len(strides) or not strides[axis]:
            return read
        if read.inner and axis < self._rank:
            packed = in_panels(read, self._extents, axis, self._panel)
            self._panelled.add(packed.buffer)
            return packed
        return relaid(read, self._extents, sorted(range(len(strides)), key=lambda a: a == axis))

    def _loop_order(self) -> list[int]:
        tiling = self._tiling
        order = sorted(range(self._rank), key=lambda axis: axis == tiling.row_axis)
        return sorted(order, key=lambda axis: (axis == tiling.vector_axis) != tiling.panels_first)

    def _stride(self, read: Read, axis: int | None, in_tile: bool = False) -> int:
        strides = read.strides + read.inner
        if axis is None or axis >= len(strides):
            return 0
        in_panel = in_tile and axis == self._tiling.vector_axis and read.buffer in self._panelled
        return 1 if in_panel else strides[axis]

    def _place(self, read: Read, column: int) -> int:
        """Of a tile's column, in elements. A tile may span several panels."""
        axis, within = self._tiling.vector_axis, column % self._panel
        return (column - within) * self._stride(read, axis) + within * self._stride(
            read, axis, True
        )

    def _moved(
        self, pointers: Pointers, axis: int | None, by: Register | int, scale: int = 1
    ) -> Pointers:
        return {
            read: self._f.advance(at, by, scale * self._stride(read, axis) * read.dtype.itemsize)
            for read, at in pointers.items()
        }

    def _tiles(
        self,
        axis: int | None,
        extent: int,
        size: int,
        pointers: Pointers,
        body: Callable[[Pointers, int, list[Register]], list[Register] | None],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """Call `body` for each tile along an axis, the short one at its end included."""
        start, values = 0, list(carried)
        for span, count in spans(extent, size):
            origin = self._moved(pointers, axis, start)

            def turn(
                index: Register | int, values: list[Register], at: Pointers = origin, n: int = span
            ) -> list[Register] | None:
                return body(self._moved(at, axis, index, n), n, values)

            values = self._f.loop(count, turn, values)
            start += span * count
        return values

    def _nest(self, axes: list[int], pointers: Pointers, tile: dict[int | None, int]) -> None:
        tiling = self._tiling
        if not axes:
            self._tile(pointers, tile.get(tiling.row_axis, 1), tile.get(tiling.vector_axis, 1))
            return
        sizes = {tiling.row_axis: tiling.rows, tiling.vector_axis: tiling.vectors * self._lanes}
        axis = axes[0]

        def inside(at: Pointers, span: int, _: list[Register]) -> None:
            self._nest(axes[1:], at, tile | {axis: span})

        self._tiles(axis, self._shape[axis], sizes.get(axis, 1), pointers, inside)

    def _tile(self, pointers: Pointers, rows: int, width: int) -> None:
        if self._fold is None:
            self._finish(pointers, width, {})
            return
        fold, item = self._fold, self._fold.dtype.itemsize
        inside = {read: pointers[read] for read in reads(fold) if read in pointers}
        across = self._tiling.vector_axis >= self._rank
        sums = (self._dot_products if across else self._outer_products)(fold, inside, rows, width)
        # The sums wait in memory, so that what follows them is compiled once, not per register.
        sums_at = Read(Buffer(0, fold.dtype), self._tile_strides(width))
        place = 0
        for total in sums:
            self._f.store(self._f.advance(self._sums, place, item), total)
            place += total.lanes
        outside = {r: pointers[r] for r in reads(self._store, into_folds=False) if r in pointers}

        def finish_vector(at: Pointers, lanes: int, _: list[Register]) -> None:
            self._finish(at, lanes, {fold: self._f.load(at[sums_at], fold.dtype, lanes)})

        def finish_row(at: Pointers, *_: object) -> None:
            self._tiles(self._tiling.vector_axis, width, self._lanes, at, finish_vector)

        self._tiles(self._tiling.row_axis, rows, 1, outside | {sums_at: self._sums}, finish_row)

    def _tile_strides(self, width: int) -> Shape:
        strides = {self._tiling.row_axis: width, self._tiling.vector_axis: 1}
        return tuple(strides.get(axis, 0) for axis in range(self._rank))

    def _neutral(self, fold: Fold, lanes: int) -> Register:
        number = _NEUTRAL[fold.kind][fold.dtype.kind == "i"]
        return literal(number, SCALAR_TYPES[fold.dtype.name], lanes)

    def _combine(self, fold: Fold, total: Register, term: Register) -> Register:
        return self._math("add" if fold.kind == "sum" else fold.kind, total, term)

    def _inner_loops(
        self,
        axes: Sequence[int],
        innermost: Callable[[Pointers, list[Register]], list[Register]],
        pointers: Pointers,
        sums: list[Register],
    ) -> list[Register]:
        if not axes:
            return innermost(pointers, sums)
        unrolled = 1 if axes[1:] else min(max(_UNROLLED_TERMS // len(sums), 2), 4)

        def turn(at: Pointers, span: int, sums: list[Register]) -> list[Register]:
            for index in range(span):
                sums = self._inner_loops(axes[1:], innermost, self._moved(at, axes[0], index), sums)
            return sums

        return self._tiles(axes[0], self._extents[axes[0]], unrolled, pointers, turn, sums)

    def _outer_products(self, fold: Fold, at: Pointers, rows: int, width: int) -> list[Register]:
        """A tile of sums held in registers, with vectors along one of the kernel's own axes."""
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

        start = [self._neutral(fold, lanes) for _, _, lanes in cells]
        return self._inner_loops(range(self._rank, len(self._extents)), add_terms, at, start)

    def _dot_products(self, fold: Fold, at: Pointers, rows: int, _: int) -> list[Register]:
        """One sum for each row, with vectors along an axis that is summed over."""
        axis, lanes = self._tiling.vector_axis, self._lanes

        def add_terms(at: Pointers, span: int, sums: list[Register]) -> list[Register]:
            load, added = partial(self._load, at, {}), []
            for row, total in enumerate(sums):
                term = self._evaluate(fold.body, partial(load, row, 0, span), {})
                if span < lanes:
                    wide = self._f.shuffle(term, [min(lane, span - 1) for lane in range(lanes)])
                    used = self._f.assemble([literal(lane < span, "i1") for lane in range(lanes)])
                    term = self._f.select(used, wide, self._neutral(fold, lanes))
                added.append(self._combine(fold, total, term))
            return added

        def along_vectors(at: Pointers, sums: list[Register]) -> list[Register]:
            return self._tiles(axis, self._extents[axis], lanes, at, add_terms, sums)

        others = [other for other in range(self._rank, len(self._extents)) if other != axis]
        sums = self._inner_loops(others, along_vectors, at, [self._neutral(fold, lanes)] * rows)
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
        """Cells of a tile that want the same memory share one load."""
        if self._is_literal(read):
            assert read.buffer.data is not None
            return literal(read.buffer.data[read.offset], SCALAR_TYPES[read.dtype.name], lanes)
        f, item = self._f, read.dtype.itemsize
        stride = self._stride(read, self._tiling.vector_axis, in_tile=True)
        offset = row * self._stride(read, self._tiling.row_axis) + self._place(read, column)
        if read.row is None:
            key = (read, offset, lanes)
            if key not in loaded:
                at = f.advance(pointers[read], offset, item)
                loaded[key] = f.load(at, read.dtype, lanes, stride)
            return loaded[key]
        differ = self._stride(read.row, self._tiling.vector_axis) != 0
        index = self._load(pointers, loaded, row, column, lanes if differ else 1, read.row)
        at = f.advance(pointers[read], offset, item)
        starts = [
            f.advance(at, f.lane(index, i), read.row_stride * item) for i in range(index.lanes)
        ]
        if not differ:
            return f.load(starts[0], read.dtype, lanes, stride)
        places = (f.advance(start, lane, stride * item) for lane, start in enumerate(starts))
        return f.assemble([f.load(place, read.dtype) for place in places])

    def _evaluate(
        self, part: Expression, load: Callable[[Read], Register], known: dict[Expression, Register]
    ) -> Register:
        if part not in known:
            if isinstance(part, Read):
                known[part] = load(part)
            elif isinstance(part, Apply):
                args = [self._evaluate(arg, load, known) for arg in part.args]
                is_cast = part.op == "cast"
                known[part] = (
                    self._math.cast(args[0], part.dtype) if is_cast else self._math(part.op, *args)
                )
        return known[part]

    def _finish(self, pointers: Pointers, lanes: int, known: dict[Expression, Register]) -> None:
        assert isinstance(self._store, Apply)
        into, expression = self._store.args
        assert isinstance(into, Read)
        result = self._evaluate(expression, partial(self._load, pointers, {}, 0, 0, lanes), known)
        stride = self._stride(into, self._tiling.vector_axis)
        self._f.store(pointers[into], result, None if stride == 1 else stride * into.dtype.itemsize)
