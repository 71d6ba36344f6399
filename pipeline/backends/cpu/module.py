"""Lays out memory and writes the LLVM module whose `step` calls each kernel in turn."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from hopline.backends.cpu.assembly import Function, Register
from hopline.backends.cpu.expressions import Buffer, Read
from hopline.backends.cpu.kernel import Kernel
from hopline.backends.cpu.schedule import Loop, Schedule, StateLayout, Store
from hopline.backends.cpu.tiling import Target
from hopline.program.program import COUNTER, Program
from hopline.program.value import BOOL, INT, Array

ALIGNMENT = 64
# `step` takes one table: the slot count, then these addresses, then the inputs' and outputs'.
AREAS = ("active", "weights", "scratch", "state")
_FLUSH_DENORMALS = 0x8040  # in x86's MXCSR; decaying state would otherwise slow to a crawl


@dataclass(frozen=True)
class Layout:
    weights: Array
    scratch_bytes: int
    state_bytes: int  # of one slot
    state: dict[str, StateLayout]


def _padded(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT


def write_module(program: Program, target: Target, x86: bool) -> tuple[str, Layout]:
    writer = _Writer(program, target)
    return writer.text(x86), writer.layout


class _Writer:
    def __init__(self, program: Program, target: Target) -> None:
        self._schedule = schedule = Schedule(program, target)
        self._io = [*program.inputs.values(), *program.outputs]
        self._declared: set[str] = set()
        self._kernels = {
            id(store): Kernel(store.into, store.expression, store.shape, target, self._declared)
            for store in _stores(schedule.steps)
        }
        self._symbols: dict[str, str] = {}  # kernels with the same text share their code
        state_bytes = 0
        for piece in schedule.state.values():
            piece.read.buffer.address = state_bytes
            state_bytes += _padded(piece.read.buffer)
        self.layout = Layout(
            self._place_weights(), self._place_scratch(), state_bytes, schedule.state
        )

    def _buffers(self, steps: Iterable[Store | Loop], area: str) -> list[Buffer]:
        used = (r.buffer for store in _stores(steps) for r in self._kernels[id(store)].arguments)
        return [buffer for buffer in dict.fromkeys(used) if buffer.area == area]

    def _place_weights(self) -> Array:
        """In the order of use, and once each, however many solver calls read them."""
        blob, addresses = bytearray(), dict[bytes, int]()
        for buffer in self._buffers(self._schedule.steps, "weights"):
            assert buffer.data is not None
            content = buffer.data.tobytes()
            buffer.address = addresses.setdefault(hashlib.sha256(content).digest(), len(blob))
            if buffer.address == len(blob):
                blob += content.ljust(_padded(buffer), b"\0")
        return np.frombuffer(blob, np.uint8)

    def _place_scratch(self) -> int:
        """Each buffer takes the lowest gap left by those that are finished with."""
        used = [self._buffers([step], "scratch") for step in self._schedule.steps]
        last_use = {buffer: when for when, buffers in enumerate(used) for buffer in buffers}
        live: list[Buffer] = []
        total = 0
        for when, buffers in enumerate(used):
            live = [buffer for buffer in live if last_use[buffer] >= when]
            for buffer in (buffer for buffer in buffers if buffer not in live):
                buffer.address = 0
                for other in sorted(live, key=lambda other: other.address):
                    if other.address < buffer.address + _padded(buffer):
                        buffer.address = max(buffer.address, other.address + _padded(other))
                live.append(buffer)
                total = max(total, buffer.address + _padded(buffer))
        return total

    def text(self, x86: bool) -> str:
        slot, step = self._slot_function(), self._step_function(x86)
        kernels = [f"define internal void {symbol}{text}" for text, symbol in self._symbols.items()]
        return "\n".join([*sorted(self._declared), *kernels, slot, step])

    @staticmethod
    def _table(f: Function, index: int, scalar: str = "ptr") -> Register:
        return f.emit(f"load {scalar}, {f.advance(Register('%table', 'ptr'), index, 8)}", scalar)

    def _slot_function(self) -> str:
        f, slot = Function(self._declared), Register("%slot", "i64")
        areas = {name: self._table(f, index) for index, name in enumerate(AREAS, 1)}
        areas["state"] = f.advance(areas["state"], slot, self.layout.state_bytes)
        arrays = [
            f.advance(self._table(f, index), slot, value.size * value.dtype.itemsize)
            for index, value in enumerate(self._io, 1 + len(AREAS))
        ]
        turns: dict[int | None, Register | int] = {}

        def pointer(read: Read) -> Register:
            buffer, item = read.buffer, read.dtype.itemsize
            if buffer.area == "io":
                at = f.advance(arrays[buffer.address], read.offset, item)
            else:
                at = f.advance(areas[buffer.area], buffer.address + read.offset * item)
            for cursor in read.cursors:
                turn = turns[cursor.loop]
                if cursor.loop is None and isinstance(turn, Register):
                    turn = f.binary("urem", f.binary("mul", turn, cursor.advance), cursor.capacity)
                at = f.advance(at, turn, cursor.stride * item)
            return at

        def run(steps: list[Store | Loop]) -> None:
            for step in steps:
                if isinstance(step, Loop):

                    def body(turn: Register | int, _: list[Register], loop: Loop = step) -> None:
                        turns[id(loop)] = turn
                        run(loop.steps)

                    f.loop(step.count, body)
                elif id(step) in self._kernels:
                    kernel = self._kernels[id(step)]
                    symbol = self._symbols.setdefault(kernel.text, f"@k{len(self._symbols)}")
                    arguments = ", ".join(str(pointer(read)) for read in kernel.arguments)
                    f.lines.append(f"call void {symbol}({arguments})")

        if COUNTER in self.layout.state:
            turns[None] = f.load(pointer(self.layout.state[COUNTER].read), INT)
        run(self._schedule.steps)
        head = "define internal void @slot(ptr %table, i64 %slot) nounwind {"
        return "\n".join([head, *f.lines, "ret void", "}"])

    def _step_function(self, x86: bool) -> str:
        f = Function(self._declared)
        if x86:
            self._declared |= {f"declare void @llvm.x86.sse.{op}mxcsr(ptr)" for op in ("st", "ld")}
            before, during = f.emit("alloca i32", "ptr"), f.emit("alloca i32", "ptr")
            f.lines.append(f"call void @llvm.x86.sse.stmxcsr({before})")
            f.store(during, f.binary("or", f.emit(f"load i32, {before}", "i32"), _FLUSH_DENORMALS))
            f.lines.append(f"call void @llvm.x86.sse.ldmxcsr({during})")

        def visit(slot: Register | int, _: list[Register]) -> None:
            active = f.load(f.advance(self._table(f, 1), slot), BOOL)
            f.lines.append(f"br {active}, label %run, label %skip")
            f.start_block("run")
            f.lines += [f"call void @slot(ptr %table, {slot})", "br label %skip"]
            f.start_block("skip")

        f.loop(self._table(f, 0, "i64"), visit)
        if x86:
            f.lines.append(f"call void @llvm.x86.sse.ldmxcsr({before})")
        return "\n".join(["define void @step(ptr %table) nounwind {", *f.lines, "ret void", "}"])


def _stores(steps: Iterable[Store | Loop]) -> Iterator[Store]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _stores(step.steps)
        elif 0 not in step.shape:
            yield step
