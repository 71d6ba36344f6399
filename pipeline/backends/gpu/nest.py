"""Emits one loop nest as a C function, which each of a number of threads calls for its share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hopline.backends.gpu.arithmetic import C_TYPES, applied, cast, literal
from hopline.codegen.expressions import NEUTRAL, Apply, Expression, Fold, Read, dense_strides
from hopline.codegen.gpu_passes import work_items
from hopline.codegen.loops import LoopNest

_UNROLLED_TERMS = 4  # turns of a Fold's innermost loop, whose loads can then overlap


class Code:
    """Lines of C, indented."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1

    def add(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    @contextmanager
    def loop(
        self, index: str, end: int, unrolled: int, start: str = "0", stride: int = 1
    ) -> Iterator[None]:
        """Left to itself, a compiler unrolls loops of a fixed length until the registers spill."""
        self.add(f"#pragma unroll {unrolled}")
        self.add(f"for (int {index} = {start}; {index} < {end}; {index} += {stride}) {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def as_body(self) -> str:
        return "\n".join(["{", *self._lines, "}"])


def sum_text(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    """Each name times its factor, and then the offset."""
    texts = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor]
    return " + ".join([*texts, str(offset)] if offset or not texts else texts)


def nest_text(nest: LoopNest, pointer_types: Sequence[str], threads: int) -> str:
    """A function without its name. It takes the caller's number among the `threads`, and then a
    pointer for each of `nest.accesses`.
    """
    pointers = "".join(f", {each} p{index}" for index, each in enumerate(pointer_types))
    return f"(int thread{pointers}) {_NestWriter(nest).write(threads)}"


class _NestWriter:
    """Writes the body of one nest's function."""

    def __init__(self, nest: LoopNest) -> None:
        self._nest, self._code, self._temporaries = nest, Code(), 0
        self._pointers = {read: f"p{index}" for index, read in enumerate(nest.accesses)}
        self._parallel = nest.axes[: len(nest.shape)]
        self._tiled = [index for index, axis in enumerate(self._parallel) if axis.tile > 1]

    def write(self, threads: int) -> str:
        nest, code = self._nest, self._code
        with code.loop("item", work_items(nest), 1, "thread", threads):
            counts = tuple(axis.extent // axis.tile for axis in self._parallel)
            for index, (count, inside) in enumerate(
                zip(counts, dense_strides(counts), strict=True)
            ):
                # Unsigned division is the cheaper, and `first` is the corner of a tile.
                place = "(unsigned)item" + (f" / {inside}" if inside > 1 else "")
                name = f"first{index}" if index in self._tiled else f"i{index}"
                code.add(f"const int {name} = {place}{f' % {count}' if index else ''};")
            if nest.fold:
                self._fold(nest.fold)
            with self._each_cell() as total:
                result = self._value(nest.expression, {nest.fold: total} if nest.fold else {})
                code.add(f"{self._element(nest.into, {})} = {result};")
        return code.as_body()

    @contextmanager
    def _each_cell(self) -> Iterator[str]:
        """Loops over the thread's tile, and gives the name of a cell's total.

        These loops are unrolled, so the totals stay in registers, and cells share their loads.
        """
        with ExitStack() as loops:
            for index in self._tiled:
                axis = self._parallel[index]
                loops.enter_context(self._code.loop(f"cell{index}", axis.tile, axis.tile))
                gap = axis.extent // axis.tile
                self._code.add(f"const int i{index} = first{index} + cell{index} * {gap};")
            yield "total" + "".join(f"[cell{index}]" for index in self._tiled)

    def _fold(self, fold: Fold) -> None:
        code, body = self._code, fold.body
        sides = "".join(f"[{self._parallel[index].tile}]" for index in self._tiled)
        code.add(f"{C_TYPES[fold.dtype.name]} total{sides};")
        neutral = NEUTRAL[fold.kind].of(fold.dtype)
        with self._each_cell() as total:
            code.add(f"{total} = {literal(neutral, fold.dtype)};")
        with ExitStack() as loops:
            for index, extent in enumerate(fold.extents, len(self._parallel)):
                unrolled = _UNROLLED_TERMS if index == len(self._nest.axes) - 1 else 1
                loops.enter_context(code.loop(f"i{index}", extent, unrolled))
            total = loops.enter_context(self._each_cell())
            known: dict[Expression, str] = {}
            if self._nest.multiply_adds and fold.dtype.kind == "f":
                assert isinstance(body, Apply)
                a, b = (self._value(factor, known) for factor in body.args)
                code.add(f"{total} = fma({a}, {b}, {total});")
            else:
                function = "add" if fold.kind == "sum" else fold.kind
                term = self._value(body, known)
                code.add(f"{total} = {applied(function, fold.dtype, total, term)};")

    def _element(self, read: Read, known: dict[Expression, str]) -> str:
        terms = [(f"i{axis}", read.stride(axis)) for axis in range(len(self._nest.axes))]
        if read.row:
            terms.append((self._value(read.row, known), read.row_stride))
        return f"{self._pointers[read]}[{sum_text(terms)}]"

    def _value(self, part: Expression, known: dict[Expression, str]) -> str:
        """A name or a number. A Fold's must be in `known` already."""
        if part in known:
            return known[part]
        assert not isinstance(part, Fold)
        if isinstance(part, Apply):
            operands = [self._value(arg, known) for arg in part.args]
            if part.function == "cast":
                text = cast(operands[0], part.args[0].dtype, part.dtype)
            else:
                text = applied(part.function, part.dtype, *operands)
        elif part.is_literal:
            assert part.buffer.data is not None
            return literal(part.buffer.data[part.offset], part.dtype)
        else:
            text = self._element(part, known)
        known[part] = name = f"t{self._temporaries}"
        self._temporaries += 1
        self._code.add(f"const {C_TYPES[part.dtype.name]} {name} = {text};")
        return name
