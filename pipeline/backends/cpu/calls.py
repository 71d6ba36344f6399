"""Writes the calls of kernels: of a whole nest, or of one of its pieces for a batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from hopline.backends.cpu.addresses import WORD_BYTES, Addresses, Batch, Memory, word_at
from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.backends.cpu.kernel import kernel_text
from hopline.codegen.loops import LoopNest
from hopline.codegen.pieces import Cut, Pieces, piece_forms
from hopline.codegen.target import Target
from hopline.program.value import INT

PIECE_ARGUMENTS = "ptr %job, i64 %piece, i64 %thread"
JOB_WORDS = len(Batch._fields)
"""A job is a `Batch`, and then the turn of each enclosing `Repeat`."""

SHARE = """
define internal void @share(ptr %team, i64 %threads, ptr %function, ptr %job, i64 %count) nounwind {
entry:
  %has_team = icmp ne ptr %team, null
  %has_several = icmp ugt i64 %count, 1
  %is_shared = and i1 %has_team, %has_several
  br i1 %is_shared, label %together, label %alone
together:
  %step = load ptr, ptr %team
  call void %step(ptr %team, i64 %threads, ptr %function, ptr %job, i64 %count)
  ret void
alone:
  %piece = phi i64 [0, %entry], [%next, %alone]
  call void %function(ptr %job, i64 %piece, i64 0)
  %next = add i64 %piece, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %alone, label %done
done:
  ret void
}"""
"""Calls a function for each of `%count` pieces. It is all that generated code knows of threads."""


def write_job(f: Function, job: Register, words: Sequence[Register | int]) -> None:
    for index, word in enumerate(words):
        value = word if isinstance(word, Register) else literal(word, "i64")
        f.store(f.advance(job, index, WORD_BYTES), value)


def read_batch(f: Function) -> Batch:
    """Loads the batch from the job, in a function that takes `PIECE_ARGUMENTS`."""
    job = Register("%job", "ptr")
    kinds = ("i64" if name == "size" else "ptr" for name in Batch._fields)
    return Batch(*(word_at(f, job, index, kind) for index, kind in enumerate(kinds)))


class Calls:
    """Writes calls, and gathers the functions that they need. Equal ones share their code."""

    def __init__(self, memory: Memory, target: Target) -> None:
        self._target = target
        self.memory, self.declarations = memory, set[str]()
        self._symbols: dict[str, str] = {}  # by the function's text

    def definitions(self) -> list[str]:
        return [f"define internal void {symbol}{text}" for text, symbol in self._symbols.items()]

    def _symbol(self, prefix: str, text: str) -> str:
        return self._symbols.setdefault(text, f"@{prefix}{len(self._symbols)}")

    def call(
        self,
        f: Function,
        nest: LoopNest,
        addresses: Addresses,
        parts: Mapping[Cut, Register] | None = None,
    ) -> None:
        """For a piece, `parts` says which part of each cut it is."""
        pointers = []
        for read in nest.accesses:
            at = addresses.of(read)
            for cut, part in (parts or {}).items():
                at = f.advance(at, part, read.distance(cut.axis, cut.size) * read.dtype.itemsize)
            pointers.append(str(at))
        symbol = self._symbol("k", kernel_text(nest, self.declarations, self._target))
        f.lines.append(f"call void {symbol}({', '.join(pointers)})")

    def piece_function(self, nest: LoopNest, pieces: Pieces, repeats: Sequence[int]) -> str:
        """The symbol of a function that runs one piece, for every member of its job's batch."""
        f = Function(self.declarations)
        done_at, batch = f.emit("alloca i64", "ptr"), read_batch(f)
        f.store(done_at, literal(0, "i64"))
        job = Register("%job", "ptr")
        turns = {number: word_at(f, job, index) for index, number in enumerate(repeats, JOB_WORDS)}
        parts, rest = {}, Register("%piece", "i64")
        for cut in reversed(pieces.cuts):
            parts[cut], rest = f.binary("urem", rest, cut.parts), f.binary("udiv", rest, cut.parts)

        def run_next(rows: int, form: LoopNest, *_: object) -> None:
            done = f.load(done_at, INT)
            addresses = Addresses(f, self.memory, batch.starting_at(f, done, self.memory), turns)
            self._call_piece(f, form, pieces.cuts, addresses, parts)
            f.store(done_at, f.binary("add", done, rows))

        if pieces.is_batched:
            for rows, form in (*pieces.stacks, (1, nest)):
                times = f.binary("udiv", f.binary("sub", batch.size, f.load(done_at, INT)), rows)
                with f.when(f.binary("icmp ne", times, 0)):
                    f.loop(times, functools.partial(run_next, rows, form))
        else:
            run_next(1, nest)
        lines = [f"({PIECE_ARGUMENTS}) nounwind {{", *f.lines, "ret void", "}"]
        return self._symbol("piece", "\n".join(lines))

    def _call_piece(
        self,
        f: Function,
        nest: LoopNest,
        cuts: Sequence[Cut],
        addresses: Addresses,
        parts: Mapping[Cut, Register],
    ) -> None:
        for is_last, form in piece_forms(nest, cuts):
            fits = literal(True, "i1")
            for cut, wanted in is_last.items():
                test = f.binary("icmp eq" if wanted else "icmp ne", parts[cut], cut.parts - 1)
                fits = f.binary("and", fits, test)
            with f.when(fits):
                self.call(f, form, addresses, parts)
