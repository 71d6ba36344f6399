"""Writes LLVM assembly: registers, loops and memory access."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopline.program.value import DType

SCALAR_TYPES = {
    "bool": "i1",
    "uint8": "i8",
    "int8": "i8",
    "int16": "i16",
    "uint16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
_SUFFIXES = {"float": "f32", "double": "f64"}


@dataclass(frozen=True)
class Register:
    """A vector of `lanes` values, or with `lanes` zero a scalar."""

    text: str
    scalar: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in _SUFFIXES

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def literal(number: Any, scalar: str, lanes: int = 0) -> Register:
    if scalar in _SUFFIXES:
        exact = float(np.float32(number)) if scalar == "float" else float(number)
        text = f"0x{struct.pack('>d', exact).hex()}"
    else:
        text = str(int(number))
    return Register(f"splat ({scalar} {text})" if lanes else text, scalar, lanes)


class Function:
    """The body of one LLVM function, as it is being written.

    Each method appends instructions to `lines`, and returns the register that holds their result.
    `declarations` gathers the intrinsics that it calls.
    """

    def __init__(self, declarations: set[str]) -> None:
        self.lines = ["entry:"]
        self._declarations, self._numbers, self._block = declarations, itertools.count(), "entry"

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def emit(self, instruction: str, scalar: str, lanes: int = 0) -> Register:
        result = Register(self.name(), scalar, lanes)
        self.lines.append(f"{result.text} = {instruction}")
        return result

    def binary(self, op: str, a: Register, b: Register | float) -> Register:
        b = b if isinstance(b, Register) else literal(b, a.scalar, a.lanes)
        scalar = "i1" if op.startswith(("fcmp", "icmp")) else a.scalar
        return self.emit(f"{op} {a}, {b.text}", scalar, a.lanes)

    def select(self, mask: Register, a: Register, b: Register) -> Register:
        return self.emit(f"select {mask}, {a}, {b}", a.scalar, a.lanes)

    def convert(self, op: str, x: Register, scalar: str) -> Register:
        return self.emit(f"{op} {x} to {Register('', scalar, x.lanes).type}", scalar, x.lanes)

    def split_lanes(self, x: Register, scalar: str) -> Register:
        """The same bits as twice as many lanes, of a type that is half as wide."""
        lanes = 2 * x.lanes
        return self.emit(f"bitcast {x} to {Register('', scalar, lanes).type}", scalar, lanes)

    def intrinsic(self, name: str, x: Register) -> Register:
        return self.call(f"llvm.{name}.v{x.lanes}{_SUFFIXES[x.scalar]}", [x], x.scalar, x.lanes)

    def call(self, name: str, args: Sequence[Register], scalar: str, lanes: int = 0) -> Register:
        head = f"{Register('', scalar, lanes).type} @{name}"
        self._declarations.add(f"declare {head}({', '.join(x.type for x in args)})")
        return self.emit(f"call {head}({', '.join(map(str, args))})", scalar, lanes)

    def shuffle(self, x: Register, picks: Sequence[int], more: Register | None = None) -> Register:
        """The lanes of `more` are counted on from those of `x`."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = more or Register("poison", x.scalar, x.lanes)
        return self.emit(f"shufflevector {x}, {second}, {mask}", x.scalar, len(picks))

    def assemble(self, scalars: Sequence[Register]) -> Register:
        vector = Register("poison", scalars[0].scalar, len(scalars))
        for lane, scalar in enumerate(scalars):
            instruction = f"insertelement {vector}, {scalar}, i32 {lane}"
            vector = self.emit(instruction, vector.scalar, vector.lanes)
        return vector

    def lane(self, x: Register, lane: int) -> Register:
        return self.emit(f"extractelement {x}, i32 {lane}", x.scalar)

    def advance(self, pointer: Register, offset: Register | int, size: int = 1) -> Register:
        """`pointer` moved on by `offset` times `size` bytes."""
        if not size or offset == 0:
            return pointer
        if isinstance(offset, int):
            return self.emit(f"getelementptr i8, {pointer}, i64 {offset * size}", "ptr")
        return self.emit(f"getelementptr i8, {pointer}, {self.binary('mul', offset, size)}", "ptr")

    def load(self, pointer: Register, dtype: DType, lanes: int = 0, stride: int = 1) -> Register:
        """`stride` is in elements, between lanes. At 0, one value fills them all."""
        scalar = SCALAR_TYPES[dtype.name]
        if lanes and stride == 0:
            return self.shuffle(self.load(pointer, dtype, 1), [0] * lanes)
        if lanes > 1 and stride != 1:
            places = (self.advance(pointer, lane, stride * dtype.itemsize) for lane in range(lanes))
            return self.assemble([self.load(place, dtype) for place in places])
        stored = Register("", "i8" if scalar == "i1" else scalar, lanes)
        x = self.emit(f"load {stored.type}, {pointer}, align 1", stored.scalar, lanes)
        return self.binary("icmp ne", x, 0) if scalar == "i1" else x

    def prefetch(self, pointer: Register) -> None:
        """Asks for a line of memory without waiting for it. Any address is harmless."""
        self._declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")

    def store(self, pointer: Register, x: Register, stride_bytes: int | None = None) -> None:
        """Lanes go side by side, unless `stride_bytes` is given."""
        x = self.convert("zext", x, "i8") if x.scalar == "i1" else x
        if stride_bytes is None:
            self.lines.append(f"store {x}, {pointer}, align 1")
        else:
            for lane in range(x.lanes):
                self.store(self.advance(pointer, lane, stride_bytes), self.lane(x, lane))

    def loop(
        self,
        count: Register | int,
        body: Callable[[Register | int, list[Register]], list[Register] | None],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """Run `carried = body(turn, carried)`, `count` times and at least once."""
        if count == 1:
            return body(0, list(carried)) or []
        before, label = self._block, self.name()[1:]
        self.lines.append(f"br label %{label}")
        self.start_block(label)
        first = [literal(0, "i64"), *carried]
        current = [Register(self.name(), x.scalar, x.lanes) for x in first]
        head = len(self.lines)
        after = body(current[0], current[1:]) or []
        following = [self.binary("add nuw nsw", current[0], 1), *after]
        self._insert_phis(head, before, current, first, following)
        more, done = self.binary("icmp ne", following[0], count), self.name()
        self.lines.append(f"br {more}, label %{label}, label {done}")
        self.start_block(done[1:])
        return after

    def loop_while(
        self,
        count: int,
        goes_on: Callable[[Register], Register],
        body: Callable[[Register | int, list[Register]], list[Register] | None],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """As `loop`, but it ends before the first turn for which `goes_on(turn)` is false."""
        before = self._block
        label, check, run, done = (self.name()[1:] for _ in range(4))
        self.lines.append(f"br label %{label}")
        self.start_block(label)
        first = [literal(0, "i64"), *carried]
        current = [Register(self.name(), x.scalar, x.lanes) for x in first]
        head, more = len(self.lines), self.binary("icmp ne", current[0], count)
        self.lines.append(f"br {more}, label %{check}, label %{done}")
        self.start_block(check)
        condition = goes_on(current[0])
        self.lines.append(f"br {condition}, label %{run}, label %{done}")
        self.start_block(run)
        after = body(current[0], current[1:]) or []
        following = [self.binary("add nuw nsw", current[0], 1), *after]
        self._insert_phis(head, before, current, first, following)
        self.lines.append(f"br label %{label}")
        self.start_block(done)
        return current[1:]

    def _insert_phis(self, line: int, before: str, *values: Sequence[Register]) -> None:
        """Phis open a loop's block, but what each turn hands on is known only at its end.

        `values` are their results, their values at the first turn, and those at the next.
        """
        self.lines[line:line] = [
            f"{x.text} = phi {x.type} [{a.text}, %{before}], [{b.text}, %{self._block}]"
            for x, a, b in zip(*values, strict=True)
        ]

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """What is written inside this runs only if the condition holds."""
        then, after = self.name()[1:], self.name()[1:]
        self.lines.append(f"br {condition}, label %{then}, label %{after}")
        self.start_block(then)
        yield
        self.lines.append(f"br label %{after}")
        self.start_block(after)

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label
