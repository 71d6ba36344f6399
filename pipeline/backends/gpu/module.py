"""Emits a GPU's launches as C: a function for each loop nest, and a kernel for each launch.

Every kernel takes the same arguments:

- `given` and `made` hold the inputs and outputs of all slots, one port after another;
- `starts` has the byte at which each port begins in those;
- `state` and `scratch` have a row for each slot, and all slots read the same `weights`;
- `turn` is the launch's own.

`given` begins with the numbers of the active slots, and only those get blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from hopline.backends.gpu.arithmetic import C_TYPES
from hopline.backends.gpu.nest import Code, nest_text, sum_text
from hopline.codegen.expressions import Read, RingCursor
from hopline.codegen.launches import Kernel, Launches
from hopline.codegen.loops import LoopNest, Repeat, Schedule, Statement, nests_in
from hopline.codegen.memory import Layout
from hopline.program.program import COUNTER

_PARAMETERS = (
    "GLOBAL const u8* given, GLOBAL u8* made, GLOBAL const i64* starts, GLOBAL u8* state, "
    "GLOBAL u8* scratch, GLOBAL const u8* weights, int turn"
)


def kernel_name(index: int) -> str:
    return f"launch{index}"


def module_text(
    schedule: Schedule, layout: Layout, launches: Launches, inputs: int, threads: int
) -> str:
    """The first `inputs` of the ports are inputs, and a block has so many `threads`.

    No name from the model is in the text, so none can be taken for code.
    """
    writer = _ModuleWriter(schedule, layout, launches, inputs, threads)
    kernels = [
        f"KERNEL({threads}) {kernel_name(index)}({_PARAMETERS}) {writer.kernel_body(kernel)}"
        for index, kernel in enumerate(launches.kernels)
    ]
    functions = [f"FUNCTION void {name}{text}" for text, name in writer.names.items()]
    return "\n\n".join([*functions, *kernels]) + "\n"


class _ModuleWriter:
    """Writes the kernels' bodies, and gathers the functions that they call."""

    def __init__(
        self, schedule: Schedule, layout: Layout, launches: Launches, inputs: int, threads: int
    ) -> None:
        self.names: dict[str, str] = {}
        """By each function's text, so that equal loop nests share their code."""
        self._schedule, self._layout, self._launches = schedule, layout, launches
        self._inputs, self._block_threads = inputs, threads

    def kernel_body(self, kernel: Kernel) -> str:
        self._code = code = Code()
        self._threads, layout = kernel.blocks * self._block_threads, self._layout
        accesses = [read for nest in nests_in(kernel.body) for read in nest.accesses]
        if shared := {read.buffer for read in accesses} & self._launches.shared:
            end = max(layout.addresses[buffer] + buffer.nbytes for buffer in shared)
            code.add(f"IN_SHARED_MEMORY i64 words[{math.ceil(end / 8)}];")
            code.add("SHARED u8* const on_chip = (SHARED u8*)words;")
        code.add("const i64 slot = ((GLOBAL const i64*)given)[SLOT_BLOCK];")
        block = f"GRID_BLOCK * {self._block_threads} + " if kernel.blocks > 1 else ""
        code.add(f"const int thread = {block}THREAD;")
        code.add(f"state += slot * {layout.state_bytes};")
        code.add(f"scratch += slot * {layout.scratch_bytes};")
        if any(isinstance(cursor, RingCursor) for read in accesses for cursor in read.cursors):
            counter = self._schedule.state[COUNTER].read
            code.add(f"const u64 hops = *({self._pointer(counter, 'GLOBAL const i64*')});")
        inside = 1
        for repeat in kernel.repeats:
            code.add(f"const int turn{repeat.number} = turn / {inside} % {repeat.count};")
            inside *= repeat.count
        self._run(kernel.body)
        return code.as_body()

    def _run(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if not isinstance(statement, Repeat):
                self._call(statement)
            elif statement.count == 1:
                self._code.add(f"const int turn{statement.number} = 0;")
                self._run(statement.body)
            else:
                with self._code.loop(f"turn{statement.number}", statement.count, 1):
                    self._run(statement.body)

    def _call(self, nest: LoopNest) -> None:
        if nest in self._launches.behind_barrier:
            self._code.add("BARRIER;")
        accesses = nest.accesses
        types = [self._pointer_type(read, is_written=read is nest.into) for read in accesses]
        name = self.names.setdefault(
            nest_text(nest, types, self._threads), f"nest{len(self.names)}"
        )
        self._code.add(f"{name}(thread, {', '.join(map(self._pointer, accesses, types))});")

    def _pointer_type(self, read: Read, is_written: bool) -> str:
        space = "SHARED" if read.buffer in self._launches.shared else "GLOBAL"
        return f"{space} {'' if is_written else 'const '}{C_TYPES[read.dtype.name]}*"

    def _pointer(self, read: Read, pointer_type: str) -> str:
        buffer = read.buffer
        if buffer.area == "port":
            index = self._schedule.ports.index(buffer)
            side = "given" if index < self._inputs else "made"
            start = f"{side} + starts[{index}] + slot * {buffer.nbytes}"
        else:
            area = "on_chip" if buffer in self._launches.shared else buffer.area
            start = f"{area} + {self._layout.addresses[buffer]}"
        moves = [
            (f"(int)(hops * {x.advance} % {x.capacity})", x.stride)
            if isinstance(x, RingCursor)
            else (f"turn{x.repeat}", x.stride)
            for x in read.cursors
        ]
        moved = f" + {sum_text(moves, read.offset)}" if moves or read.offset else ""
        return f"({pointer_type})({start}){moved}"
