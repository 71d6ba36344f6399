"""Emits a schedule as an LLVM module: a kernel for each loop nest, and a `step` that calls them.

`step` takes one table of 64-bit words: the number of slots, the address of each of `AREAS`, and
then the address of each port. It runs the schedule for each active slot in turn.
While its stopwatch is running, it also reads the processor's counter after each section.
"""

from __future__ import annotations

from collections.abc import Iterable

from hopline.backends.cpu.assembly import Function, Register
from hopline.backends.cpu.kernel import kernel_text
from hopline.backends.stopwatch import FIRST_SECTION, IS_RUNNING, LAST_READING
from hopline.codegen.expressions import Read, RingCursor
from hopline.codegen.loops import LoopNest, Repeat, Schedule, Statement
from hopline.codegen.memory import Layout
from hopline.codegen.sections import sections_of
from hopline.codegen.target import Target
from hopline.program.program import COUNTER
from hopline.program.value import BOOL, INT

AREAS = ("active", "weights", "scratch", "state", "stopwatch")
FLUSH_DENORMALS = 0x8040  # in x86's MXCSR; decaying state would otherwise slow to a crawl


def module_text(schedule: Schedule, layout: Layout, target: Target) -> str:
    if target.threads != 1:
        raise ValueError(f"the CPU emitter writes code for one thread, not {target.threads}")
    declarations: set[str] = set()
    slot = _SlotWriter(schedule, layout, declarations)
    functions = [slot.write(), _step_function(target, declarations)]
    kernels = [f"define internal void {symbol}{text}" for text, symbol in slot.symbols.items()]
    return "\n".join([*sorted(declarations), *kernels, *functions])


def _from_table(f: Function, index: int, scalar: str = "ptr") -> Register:
    return f.emit(f"load {scalar}, {f.advance(Register('%table', 'ptr'), index, 8)}", scalar)


class _SlotWriter:
    """Writes the function that runs one hop of one slot."""

    def __init__(self, schedule: Schedule, layout: Layout, declarations: set[str]) -> None:
        self.symbols: dict[str, str] = {}
        """By each kernel's text, so that equal loop nests share their code."""
        self._schedule, self._layout, self._declarations = schedule, layout, declarations
        self._f = f = Function(declarations)
        slot = Register("%slot", "i64")
        self._areas = {name: _from_table(f, index) for index, name in enumerate(AREAS, 1)}
        self._areas["state"] = f.advance(self._areas["state"], slot, layout.state_bytes)
        self._ports = {
            port: f.advance(_from_table(f, index), slot, port.nbytes)
            for index, port in enumerate(schedule.ports, 1 + len(AREAS))
        }
        self._turns: dict[int, Register | int] = {}  # of each Repeat, by its number

    def write(self) -> str:
        if counter := self._schedule.state.get(COUNTER):
            self._hops = self._f.load(self._pointer(counter.read), INT)
        is_timed = self._f.binary("icmp ne", self._f.load(self._stopwatch_word(IS_RUNNING), INT), 0)
        with self._f.when(is_timed):
            self._read_counter()
        for word, section in enumerate(sections_of(self._schedule), FIRST_SECTION):
            self._run(section.statements)
            with self._f.when(is_timed):
                self._add_ticks(self._stopwatch_word(word))
        head = "define internal void @slot(ptr %table, i64 %slot) nounwind {"
        return "\n".join([head, *self._f.lines, "ret void", "}"])

    def _stopwatch_word(self, index: int) -> Register:
        return self._f.advance(self._areas["stopwatch"], index, INT.itemsize)

    def _read_counter(self) -> Register:
        self._declarations.add("declare i64 @llvm.readcyclecounter()")
        now = self._f.emit("call i64 @llvm.readcyclecounter()", "i64")
        self._f.store(self._stopwatch_word(LAST_READING), now)
        return now

    def _add_ticks(self, total: Register) -> None:
        """Those since the counter was last read."""
        f = self._f
        before = f.load(self._stopwatch_word(LAST_READING), INT)
        ticks = f.binary("sub", self._read_counter(), before)
        f.store(total, f.binary("add", f.load(total, INT), ticks))

    def _run(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Repeat):
                self._repeat(statement)
            else:
                self._call(statement)

    def _repeat(self, repeat: Repeat) -> None:
        def body(turn: Register | int, _: list[Register]) -> None:
            self._turns[repeat.number] = turn
            self._run(repeat.body)

        self._f.loop(repeat.count, body)

    def _call(self, nest: LoopNest) -> None:
        text = kernel_text(nest, self._declarations)
        symbol = self.symbols.setdefault(text, f"@k{len(self.symbols)}")
        arguments = ", ".join(str(self._pointer(read)) for read in nest.accesses)
        self._f.lines.append(f"call void {symbol}({arguments})")

    def _pointer(self, read: Read) -> Register:
        f, buffer, item = self._f, read.buffer, read.dtype.itemsize
        if buffer.area == "port":
            at = f.advance(self._ports[buffer], read.offset, item)
        else:
            start = self._layout.addresses[buffer] + read.offset * item
            at = f.advance(self._areas[buffer.area], start)
        for cursor in read.cursors:
            position: Register | int
            if isinstance(cursor, RingCursor):
                written = f.binary("mul", self._hops, cursor.advance)
                position = f.binary("urem", written, cursor.capacity)
            else:
                position = self._turns[cursor.repeat]
            at = f.advance(at, position, cursor.stride * item)
        return at


def _step_function(target: Target, declarations: set[str]) -> str:
    f = Function(declarations)
    if target.is_x86:
        declarations |= {f"declare void @llvm.x86.sse.{op}mxcsr(ptr)" for op in ("st", "ld")}
        before, during = f.emit("alloca i32", "ptr"), f.emit("alloca i32", "ptr")
        f.lines.append(f"call void @llvm.x86.sse.stmxcsr({before})")
        f.store(during, f.binary("or", f.emit(f"load i32, {before}", "i32"), FLUSH_DENORMALS))
        f.lines.append(f"call void @llvm.x86.sse.ldmxcsr({during})")

    def visit(slot: Register | int, _: list[Register]) -> None:
        active = f.load(f.advance(_from_table(f, 1), slot), BOOL)
        f.lines.append(f"br {active}, label %run, label %skip")
        f.start_block("run")
        f.lines += [f"call void @slot(ptr %table, {slot})", "br label %skip"]
        f.start_block("skip")

    f.loop(_from_table(f, 0, "i64"), visit)
    if target.is_x86:
        f.lines.append(f"call void @llvm.x86.sse.ldmxcsr({before})")
    return "\n".join(["define void @step(ptr %table) nounwind {", *f.lines, "ret void", "}"])
