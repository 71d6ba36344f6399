"""A schedule as text for people: each loop nest with its source lines, and what it costs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from hopline.codegen.expressions import (
    Apply,
    Buffer,
    Expression,
    Fold,
    Read,
    RingCursor,
    guard_along,
    parts,
)
from hopline.codegen.loops import Axis, LoopNest, Repeat, Schedule, Statement
from hopline.program.printer import INDENT, source_comment


def schedule_text(schedule: Schedule) -> str:
    printer = _Printer()
    printer.write(schedule.body, depth=0, turns=1)
    return "\n".join(printer.lines)


def bytes_touched(read: Read, nest: LoopNest) -> int:
    """Each element counts once, though windows may overlap. For a look-up, it is an upper bound."""
    moving = [
        (abs(read.stride(axis)), extent)
        for axis, extent in enumerate(nest.extents)
        if read.stride(axis) or (read.row and read.row.stride(axis))
    ]
    count = math.prod(extent for _, extent in moving)
    if not read.row and not read.panels:
        count = min(count, 1 + sum(stride * (extent - 1) for stride, extent in moving))
    return min(count, read.buffer.size) * read.dtype.itemsize


class _Printer:
    """Gathers the lines, and names each buffer where it first appears."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Buffer, str] = {}
        self._counts = Counter[str]()

    def write(self, statements: Iterable[Statement], depth: int, turns: int) -> None:
        indent = INDENT * depth
        for statement in statements:
            if isinstance(statement, Repeat):
                self.lines.append(f"{indent}repeat turn{statement.number} < {statement.count}:")
                self.write(statement.body, depth + 1, turns * statement.count)
            else:
                self.lines += [indent + line for line in self._nest(statement, turns)]

    def _numbered(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind] - 1}"

    def _name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            is_state = buffer.area == "state"
            name = f"state({buffer.name!r})" if is_state else buffer.name
            self._names[buffer] = name or self._numbered(buffer.area)
        return self._names[buffer]

    def _nest(self, nest: LoopNest, turns: int) -> list[str]:
        inside = [source_comment(source) for source in nest.sources or ("",)]
        loops = (self._loop(index, nest) for index in nest.order)
        inside.append(f"parallel {'; '.join(loops)}")
        inside += [INDENT + line for line in self._statement(nest)]
        return [f"{self._numbered('nest ')}: {_costs(nest, turns)}"] + [INDENT + x for x in inside]

    def _statement(self, nest: LoopNest) -> list[str]:
        """The Fold, and any arithmetic that is used twice, get a line of their own."""
        applied = (part for part in parts(nest.expression) if isinstance(part, Apply))
        uses = Counter(arg for part in applied for arg in part.args)
        lines: list[str] = []
        named: dict[Expression, str] = {}

        def text(part: Expression) -> str:
            if isinstance(part, Read):
                return self._read(part)
            if part in named:
                return named[part]
            if isinstance(part, Fold):
                reduced = range(len(nest.shape), len(nest.axes))
                loops = "; ".join(self._loop(index, nest) for index in reduced)
                whole = f"{part.kind} over {loops or 'one term'} of {text(part.body)}"
            else:
                function = part.dtype.name if part.function == "cast" else part.function
                whole = f"{function}({', '.join(map(text, part.args))})"
                if uses[part] < 2:
                    return whole
            named[part] = f"t{len(named)}"
            lines.append(f"{named[part]} = {whole}")
            return named[part]

        result = text(nest.expression)
        return [*lines, f"{self._read(nest.into)} = {result}"]

    def _loop(self, index: int, nest: LoopNest) -> str:
        text, guard = _extent(index, nest.axes[index]), guard_along(nest.expression, index)
        return f"{text} while {self._read(guard)}" if guard else text

    def _read(self, read: Read) -> str:
        if read.is_literal:
            assert read.buffer.data is not None
            return str(read.buffer.data[read.offset])
        terms = [str(read.offset)] if read.offset else []
        for axis, stride in enumerate(read.strides + read.inner):
            if read.panels and read.panels.axis == axis:
                width = read.panels.width
                terms.append(f"{stride * width}*(i{axis}//{width}) + i{axis}%{width}")
            elif stride:
                terms.append(_scaled(stride, f"i{axis}"))
        for cursor in read.cursors:
            if isinstance(cursor, RingCursor):
                position = f"({_scaled(cursor.advance, 'hop')}%{cursor.capacity})"
            else:
                position = f"turn{cursor.repeat}"
            terms.append(_scaled(cursor.stride, position))
        if read.row:
            terms.append(_scaled(read.row_stride, self._read(read.row)))
        return f"{self._name(read.buffer)}[{' + '.join(terms) or 0}]"


def _scaled(factor: int, index: str) -> str:
    return index if factor == 1 else f"{factor}*{index}"


def _extent(index: int, axis: Axis) -> str:
    text = f"i{index} < {axis.extent}"
    if axis.tile > max(axis.lanes, 1):
        text += f" in tiles of {axis.tile}"
    return f"{text} as vectors of {axis.lanes}" if axis.lanes else text


def _costs(nest: LoopNest, turns: int) -> str:
    """For a whole hop, and so for all turns of the repeats around it."""
    into, *read = (turns * bytes_touched(access, nest) for access in nest.accesses)
    costs = [f"reads {sum(read):,} bytes", f"writes {into:,}"]
    state = {access.buffer for access in nest.accesses if access.buffer.area == "state"}
    if state:
        costs.append(f"uses {sum(buffer.nbytes for buffer in state):,} of state")
    if nest.multiply_adds:
        costs.append(f"{turns * nest.multiply_adds:,} multiply-adds")
    return ", ".join(costs)
