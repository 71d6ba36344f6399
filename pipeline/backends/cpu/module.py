"""Emits a schedule as an LLVM module: a kernel for each loop nest, and a `step` that calls them.

`step` takes the table of addresses.py, and runs the schedule for the active slots, in batches.
While its stopwatch is running, it also reads the processor's counter after each section.

The code is the same for any number of threads, and links to nothing. Threads come in only through
the table's `team`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from hopline.backends.cpu.addresses import (
    MEMBER_BYTES,
    WORD_BYTES,
    Addresses,
    Batch,
    Memory,
    from_table,
    word_at,
)
from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.backends.cpu.calls import (
    JOB_WORDS,
    PIECE_ARGUMENTS,
    SHARE,
    Calls,
    read_batch,
    write_job,
)
from hopline.backends.stopwatch import FIRST_SECTION, IS_RUNNING
from hopline.codegen.batching import stretches
from hopline.codegen.loops import LoopNest, Repeat, Schedule, Statement
from hopline.codegen.memory import Layout
from hopline.codegen.pieces import Pieces
from hopline.codegen.sections import sections_of
from hopline.codegen.target import Target
from hopline.program.program import COUNTER
from hopline.program.value import BOOL, INT

FLUSH_DENORMALS = 0x8040  # in x86's MXCSR; decaying state would otherwise slow to a crawl
_BATCHES, _TEAM = JOB_WORDS, JOB_WORDS + 1  # in the job of `@batch`, after all the hop's members


def module_text(
    schedule: Schedule,
    layout: Layout,
    target: Target,
    pieces: Mapping[LoopNest, Pieces] | None = None,
) -> str:
    """Without `pieces`, each nest runs whole and for one slot at a time."""
    calls = Calls(Memory(layout, schedule.ports), target)
    batch = _BatchWriter(schedule, pieces or {}, calls).write()
    step = _step_function(schedule, layout, target, calls.declarations)
    return "\n".join([*sorted(calls.declarations), *calls.definitions(), SHARE, batch, step])


@contextmanager
def flushing_denormals(f: Function, target: Target, declarations: set[str]) -> Iterator[None]:
    """What is written inside this takes denormal numbers as zero."""
    if not target.is_x86:
        yield
        return
    declarations |= {f"declare void @llvm.x86.sse.{op}mxcsr(ptr)" for op in ("st", "ld")}
    before, during = f.emit("alloca i32", "ptr"), f.emit("alloca i32", "ptr")
    f.lines.append(f"call void @llvm.x86.sse.stmxcsr({before})")
    f.store(during, f.binary("or", f.emit(f"load i32, {before}", "i32"), FLUSH_DENORMALS))
    f.lines.append(f"call void @llvm.x86.sse.ldmxcsr({during})")
    yield
    f.lines.append(f"call void @llvm.x86.sse.ldmxcsr({before})")


def _depth(statements: Iterable[Statement]) -> int:
    """How deeply Repeats are nested in these statements."""
    return max((1 + _depth(x.body) for x in statements if isinstance(x, Repeat)), default=0)


class _BatchWriter:
    """Writes `@batch`, which runs one hop of one batch. Its piece is the batch's number."""

    def __init__(self, schedule: Schedule, pieces: Mapping[LoopNest, Pieces], calls: Calls) -> None:
        self._schedule, self._pieces, self._calls = schedule, pieces, calls
        self._f = f = Function(calls.declarations)
        self._job = f.emit(f"alloca i64, i32 {JOB_WORDS + _depth(schedule.body)}", "ptr")
        self._last_reading = f.emit("alloca i64", "ptr")
        self._batch = self._own_members(read_batch(f))
        self._team = word_at(f, Register("%job", "ptr"), _TEAM, "ptr")
        self._turns: dict[int, Register | int] = {}  # of each enclosing Repeat, by its number

    def _own_members(self, hop: Batch) -> Batch:
        """The batches of a hop differ in size by one at most."""
        f, number, layout = self._f, Register("%piece", "i64"), self._calls.memory.layout
        batches = word_at(f, Register("%job", "ptr"), _BATCHES)
        first, end = (
            f.binary("udiv", f.binary("mul", index, hop.size), batches)
            for index in (number, f.binary("add", number, 1))
        )
        own_bytes = f.binary("mul", from_table(f, hop.table, "batch"), layout.slot_bytes)
        batch_bytes = f.binary("add", own_bytes, layout.common_bytes)
        common = f.advance(hop.common, f.binary("mul", Register("%thread", "i64"), batch_bytes))
        scratch = f.advance(common, layout.common_bytes)
        members = f.advance(hop.members, first, MEMBER_BYTES)
        return Batch(hop.table, members, f.binary("sub", end, first), scratch, common)

    def write(self) -> str:
        f = self._f
        stopwatch = from_table(f, self._batch.table, "stopwatch")
        is_timed = f.binary("icmp ne", word_at(f, stopwatch, IS_RUNNING), 0)
        with f.when(is_timed):
            self._read_counter()
        for word, section in enumerate(sections_of(self._schedule), FIRST_SECTION):
            self._run_for_batch(section.statements)
            with f.when(is_timed):
                self._add_ticks(f.advance(stopwatch, word, WORD_BYTES))
        head = f"define internal void @batch({PIECE_ARGUMENTS}) nounwind {{"
        return "\n".join([head, *f.lines, "ret void", "}"])

    def _read_counter(self) -> Register:
        self._calls.declarations.add("declare i64 @llvm.readcyclecounter()")
        now = self._f.emit("call i64 @llvm.readcyclecounter()", "i64")
        self._f.store(self._last_reading, now)
        return now

    def _add_ticks(self, total: Register) -> None:
        """Adds the ticks since the counter was last read. Other threads add theirs at any time."""
        before = self._f.load(self._last_reading, INT)
        ticks = self._f.binary("sub", self._read_counter(), before)
        self._f.emit(f"atomicrmw add {total}, {ticks} monotonic", "i64")

    def _is_batched(self, nest: LoopNest) -> bool:
        return nest in self._pieces and self._pieces[nest].is_batched

    def _run_for_batch(self, statements: Iterable[Statement]) -> None:
        for is_batched, stretch in stretches(statements, self._is_batched):
            if not is_batched:
                self._run_for_each_member(stretch)
                continue
            for statement in stretch:
                self._run(statement, self._batch, None)

    def _run_for_each_member(self, statements: list[Statement]) -> None:
        f, memory = self._f, self._calls.memory

        def run(index: Register | int, _: list[Register]) -> None:
            member = self._batch.starting_at(f, index, memory)
            addresses = Addresses(f, memory, member, self._turns)
            for statement in statements:
                self._run(statement, member, addresses)

        f.loop(self._batch.size, run)

    def _run(self, statement: Statement, batch: Batch, addresses: Addresses | None) -> None:
        """With `addresses` it runs for the batch's first member alone, and without for them all."""
        if isinstance(statement, Repeat):
            self._repeat(statement, batch, addresses)
        elif statement in self._pieces:
            self._share(statement, batch)
        else:
            assert addresses is not None
            self._calls.call(self._f, statement, addresses)

    def _repeat(self, repeat: Repeat, batch: Batch, addresses: Addresses | None) -> None:
        def body(turn: Register | int, _: list[Register]) -> None:
            self._turns[repeat.number] = turn
            if addresses is None:
                self._run_for_batch(repeat.body)
            else:
                for statement in repeat.body:
                    self._run(statement, batch, addresses)
            del self._turns[repeat.number]

        self._f.loop(repeat.count, body)

    def _share(self, nest: LoopNest, batch: Batch) -> None:
        f, pieces = self._f, self._pieces[nest]
        function = self._calls.piece_function(nest, pieces, list(self._turns))
        write_job(f, self._job, [*batch, *self._turns.values()])
        threads = from_table(f, batch.table, "threads")
        arguments = f"{self._team}, {threads}, ptr {function}, {self._job}, i64 {pieces.count}"
        f.lines.append(f"call void @share({arguments})")


def _list_members(f: Function, table: Register, schedule: Schedule, layout: Layout) -> Register:
    """Writes the active slots into the table's `members`, and returns how many they are.

    Each one's count of hops is noted with it, since the schedule raises that count as it runs.
    """
    active, members, state = (from_table(f, table, x) for x in ("active", "members", "state"))
    count_at = f.emit("alloca i64", "ptr")
    f.store(count_at, literal(0, "i64"))

    def visit(slot: Register | int, _: list[Register]) -> None:
        with f.when(f.load(f.advance(active, slot), BOOL)):
            count, hops = f.load(count_at, INT), literal(0, "i64")
            if counter := schedule.state.get(COUNTER):
                own_state = f.advance(state, slot, layout.state_bytes)
                hops = f.load(f.advance(own_state, layout.addresses[counter.read.buffer]), INT)
            write_job(f, f.advance(members, count, MEMBER_BYTES), [slot, hops])
            f.store(count_at, f.binary("add", count, 1))

    f.loop(from_table(f, table, "slots"), visit)
    return f.load(count_at, INT)


def _step_function(
    schedule: Schedule, layout: Layout, target: Target, declarations: set[str]
) -> str:
    f, table, nobody = Function(declarations), Register("%table", "ptr"), Register("null", "ptr")

    def divided_up(a: Register, b: Register) -> Register:
        return f.binary("udiv", f.binary("add", f.binary("sub", a, 1), b), b)

    job = f.emit(f"alloca i64, i32 {_TEAM + 1}", "ptr")
    with flushing_denormals(f, target, declarations):
        count = _list_members(f, table, schedule, layout)
        with f.when(f.binary("icmp ne", count, 0)):
            team, threads = from_table(f, table, "team"), from_table(f, table, "threads")
            batches = divided_up(count, from_table(f, table, "batch"))
            # Threads that take whole batches never wait for each other. Each should get as many.
            splits = f.binary("icmp uge", count, from_table(f, table, "fewest_to_split"))
            even = f.binary("mul", divided_up(batches, threads), threads)
            even = f.select(f.binary("icmp ult", even, count), even, count)
            batches = f.select(splits, even, batches)
            members, scratch = from_table(f, table, "members"), from_table(f, table, "scratch")
            within, across = f.select(splits, nobody, team), f.select(splits, team, nobody)
            write_job(f, job, [*Batch(table, members, count, scratch, scratch), batches, within])
            f.lines.append(f"call void @share({across}, {threads}, ptr @batch, {job}, {batches})")
    return "\n".join(["define void @step(ptr %table) nounwind {", *f.lines, "ret void", "}"])
