"""A Program as text for people: a line for each value, under the source line that it came from."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hopline.program.operations import Scan
from hopline.program.value import DType, Shape, Value

if TYPE_CHECKING:
    from hopline.program.program import Program

INDENT = "  "


def type_text(shape: Shape, dtype: DType) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def source_comment(source: str) -> str:
    """A file under the working folder is named from there."""
    if not source:
        return "# the stream's own bookkeeping"
    return f"# {source.removeprefix(f'{Path.cwd()}{os.sep}')}"


def program_text(program: Program) -> str:
    printer = _Printer()
    printer.write(program.values, depth=0, turns=1)
    for state, update in program.updates.items():
        printer.lines.append(f"next {printer.names([state])} = {printer.names([update])}")
    printer.lines.append(f"return {printer.names(program.outputs)}")
    return "\n".join(printer.lines)


class _Printer:
    """Gathers the lines, and numbers each value where it first appears."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers: dict[Value, int] = {}
        self._source = ""

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._name, values))

    def _name(self, value: Value) -> str:
        if _is_number(value):
            return str(value.array.flat[0])
        return f"%{self._numbers.setdefault(value, len(self._numbers))}"

    def write(self, values: Iterable[Value], depth: int, turns: int) -> None:
        indent = INDENT * depth
        for value in values:
            if _is_number(value):
                continue
            if value.args and value.source != self._source:
                self._source = value.source
                self.lines.append(indent + source_comment(value.source))
            if isinstance(value.op, Scan):
                self._write_scan(value, value.op, depth, turns)
            else:
                self.lines.append(indent + self._line(value, turns))

    def _line(self, value: Value, turns: int) -> str:
        op = value.op
        shown = (field.name for field in dataclasses.fields(op) if field.repr)
        settings = [f"{name}={getattr(op, name)!r}" for name in shown]
        arguments = ", ".join([*map(self._name, value.args), *settings])
        line = f"{self._name(value)} = {op.opcode}({arguments}): "
        line += type_text(value.shape, value.dtype)
        if value.is_constant:
            return f"{line}  ; {value.nbytes:,} bytes"
        if (shape := value.state_shape) is not None:
            return f"{line}  ; {math.prod(shape) * value.dtype.itemsize:,} bytes of state"
        if work := turns * op.multiply_adds(value.args):
            return f"{line}  ; {work:,} multiply-adds"
        return line

    def _write_scan(self, value: Value, scan: Scan, depth: int, turns: int) -> None:
        body, indent = scan.body, INDENT * depth
        self.lines.append(f"{indent}{self._name(value)} = scan of {scan.count} turns:")
        for parameter, given in zip(body.carried + body.frames, value.args, strict=False):
            role = "carried, from" if parameter in body.carried else "a row of"
            meaning = f"{role} {self._name(given)}: {type_text(parameter.shape, parameter.dtype)}"
            self.lines.append(f"{indent}{INDENT}{self._name(parameter)} = {meaning}")
        self.write(body.values, depth + 1, turns * scan.count)
        self.lines.append(f"{indent}{INDENT}carry {self.names(body.updated)}")
        if body.emitted:
            self.lines.append(f"{indent}{INDENT}emit {self.names(body.emitted)}")


def _is_number(value: Value) -> bool:
    """A constant of one element is printed in place."""
    return value.is_constant and value.size == 1
