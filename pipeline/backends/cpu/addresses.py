"""Where the generated code finds its memory.

`step` takes one *table* of 64-bit words: `COUNTS`, the address of each of `AREAS`, and then the
address of each port. It lists the active slots as the *members* of this hop, and runs them in
batches. Each member of a batch has a scratch memory of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hopline.backends.cpu.assembly import Function, Register
from hopline.codegen.expressions import Buffer, Read, RingCursor
from hopline.codegen.memory import Layout
from hopline.program.value import INT

COUNTS = (
    "slots",
    "batch",  # the most members that one batch has
    "threads",
    "fewest_to_split",  # from so many members on, each thread takes whole batches
)
AREAS = (
    "active",
    "weights",
    "scratch",  # for each thread that takes batches: the common part, and then each member's
    "state",
    "stopwatch",
    "members",  # two words for each: its slot, and the hops that the slot had made before this one
    "team",  # null where the calling thread works alone. Otherwise see team_code.py
)
WORDS = (*COUNTS, *AREAS)
WORD_BYTES = 8
MEMBER_BYTES = 2 * WORD_BYTES


def word_at(f: Function, pointer: Register, index: int, scalar: str = "i64") -> Register:
    return f.emit(f"load {scalar}, {f.advance(pointer, index, WORD_BYTES)}", scalar)


def from_table(f: Function, table: Register, name: str) -> Register:
    return word_at(f, table, WORDS.index(name), "i64" if name in COUNTS else "ptr")


@dataclass(frozen=True)
class Memory:
    """What is known about a schedule's memory before it runs."""

    layout: Layout
    ports: tuple[Buffer, ...]


class Batch(NamedTuple):
    """Members that follow one another, as registers of the function being written."""

    table: Register
    members: Register
    size: Register
    scratch: Register
    """The scratch memory of its first member."""
    common: Register

    def starting_at(self, f: Function, index: Register | int, memory: Memory) -> Batch:
        """The batch from one of its members on. `size` is not adjusted."""
        members = f.advance(self.members, index, MEMBER_BYTES)
        scratch = f.advance(self.scratch, index, memory.layout.slot_bytes)
        return self._replace(members=members, scratch=scratch)


class Addresses:
    """Where a batch's first member has its buffers.

    Making one writes instructions, so it serves only the code that comes after those.
    """

    def __init__(
        self, f: Function, memory: Memory, batch: Batch, turns: Mapping[int, Register | int]
    ) -> None:
        """`turns` has the current turn of each enclosing `Repeat`, by its number."""
        self._f, self._layout, self._turns = f, memory.layout, turns
        slot, self.hops = f.load(batch.members, INT), word_at(f, batch.members, 1)
        self._common = batch.common
        state = from_table(f, batch.table, "state")
        self._areas = {
            "weights": from_table(f, batch.table, "weights"),
            "scratch": batch.scratch,
            "state": f.advance(state, slot, memory.layout.state_bytes),
        }
        self._ports = {
            port: f.advance(word_at(f, batch.table, index, "ptr"), slot, port.nbytes)
            for index, port in enumerate(memory.ports, len(WORDS))
        }

    def of(self, read: Read) -> Register:
        f, buffer, item = self._f, read.buffer, read.dtype.itemsize
        if buffer.area == "port":
            at = f.advance(self._ports[buffer], read.offset, item)
        else:
            start = self._layout.addresses[buffer] + read.offset * item
            is_common = buffer in self._layout.common
            at = f.advance(self._common if is_common else self._areas[buffer.area], start)
        for cursor in read.cursors:
            position: Register | int
            if isinstance(cursor, RingCursor):
                written = f.binary("mul", self.hops, cursor.advance)
                position = f.binary("urem", written, cursor.capacity)
            else:
                position = self._turns[cursor.repeat]
            at = f.advance(at, position, cursor.stride * item)
        return at
