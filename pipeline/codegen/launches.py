"""Cuts a GPU's schedule into launches, and decides on its shared memory and its barriers.

Small nests that follow one another are one launch, with a block of threads for each slot. So a
small model is a single launch. A large nest is a launch of its own, with many blocks a slot.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hopline.codegen.expressions import Buffer
from hopline.codegen.gpu_passes import GpuTarget, work_items
from hopline.codegen.loops import LoopNest, Repeat, Schedule, Statement, nests_in
from hopline.codegen.memory import Layout
from hopline.program.program import COUNTER

_MOST_BLOCKS = 65535  # along the second axis of a CUDA grid


@dataclass(frozen=True, eq=False)
class Kernel:
    """The statements of one launch."""

    body: tuple[Statement, ...]
    blocks: int  # for each slot
    repeats: tuple[Repeat, ...]
    """Those around it, outermost first. It is launched once for each of their turns."""


class Launch(NamedTuple):
    """One start of a kernel, which is named by its place in `Launches.kernels`."""

    kernel: int
    blocks: int
    turn: int
    """The turns of the kernel's repeats, as digits of one number. The outermost is the lowest."""


@dataclass(frozen=True)
class Launches:
    """All the launches of one hop, with their shared memory and their barriers."""

    kernels: list[Kernel]
    in_order: list[Launch]
    shared: frozenset[Buffer]
    """The scratch that lies in a block's shared memory, at its address in the layout."""
    behind_barrier: frozenset[LoopNest]
    """The nests that start only when all threads of the block have finished the earlier ones."""


def plan_launches(schedule: Schedule, layout: Layout, target: GpuTarget) -> Launches:
    kernels: list[Kernel] = []
    in_order = _cut(schedule.body, (), target, kernels)
    shared = _shared_buffers(kernels, layout, target)
    counter = [schedule.state[COUNTER].read.buffer] if COUNTER in schedule.state else []
    behind_barrier: set[LoopNest] = set()
    for kernel in kernels:
        # Every thread reads the hop counter as it starts.
        _Hazards(layout, shared, behind_barrier, read=set(counter), written=set()).walk(kernel.body)
    return Launches(kernels, in_order, shared, frozenset(behind_barrier))


def _cut(
    statements: Iterable[Statement],
    repeats: tuple[Repeat, ...],
    target: GpuTarget,
    kernels: list[Kernel],
) -> list[Launch]:
    """Adds to `kernels`, and returns the launches of one turn of `repeats`."""
    launches = []

    def add(body: Sequence[Statement], blocks: int) -> None:
        launches.append(Launch(len(kernels), blocks, 0))
        kernels.append(Kernel(tuple(body), blocks, repeats))

    def needs_grid(statement: Statement) -> bool:
        return any(map(target.needs_grid, nests_in([statement])))

    for are_large, run in itertools.groupby(statements, needs_grid):
        if not are_large:
            add(list(run), 1)
            continue
        for statement in run:
            if isinstance(statement, LoopNest):
                blocks = -(-work_items(statement) // target.block_threads)
                add([statement], min(blocks, _MOST_BLOCKS))
                continue
            inside = _cut(statement.body, (*repeats, statement), target, kernels)
            launches += [
                launch._replace(turn=launch.turn * statement.count + turn)
                for turn in range(statement.count)
                for launch in inside
            ]
    return launches


def _shared_buffers(kernels: list[Kernel], layout: Layout, target: GpuTarget) -> frozenset[Buffer]:
    """Shared memory ends with its block, so it serves only what a single launch uses."""

    def scratch(kernel: Kernel) -> set[Buffer]:
        used = (read.buffer for nest in nests_in(kernel.body) for read in nest.accesses)
        return {buffer for buffer in used if buffer.area == "scratch"}

    users = Counter(buffer for kernel in kernels for buffer in scratch(kernel))
    return frozenset(
        buffer
        for kernel in kernels
        if kernel.blocks == 1
        for buffer in scratch(kernel)
        if users[buffer] == 1 and layout.addresses[buffer] + buffer.nbytes <= target.shared_bytes
    )


@dataclass
class _Hazards:
    """Follows what a block has read and written since its last barrier."""

    layout: Layout
    shared: frozenset[Buffer]
    behind_barrier: set[LoopNest]
    read: set[Buffer]
    written: set[Buffer]

    def walk(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, LoopNest):
                self._visit(statement)
                continue
            if statement.count > 1:  # a turn must wait for the one before it
                self.behind_barrier.update(itertools.islice(nests_in(statement.body), 1))
            self.walk(statement.body)

    def _visit(self, nest: LoopNest) -> None:
        into, *sources = (access.buffer for access in nest.accesses)
        # Two nests write one scratch buffer only to join their results, which do not overlap.
        others = self.written - {into} if into.area == "scratch" else self.written
        if self._overlap([into], self.read | others) or self._overlap(sources, self.written):
            self.behind_barrier.add(nest)
        if nest in self.behind_barrier:
            self.read, self.written = set(), set()
        self.read.update(buffer for buffer in sources if buffer.area != "weights")
        self.written.add(into)

    def _overlap(self, these: Iterable[Buffer], those: Iterable[Buffer]) -> bool:
        return any(a is b or self._share_scratch(a, b) for a, b in itertools.product(these, those))

    def _share_scratch(self, a: Buffer, b: Buffer) -> bool:
        """The layout gives a finished buffer's memory to a later one."""
        if not a.area == b.area == "scratch" or (a in self.shared) != (b in self.shared):
            return False
        start, other = self.layout.addresses[a], self.layout.addresses[b]
        return start < other + b.nbytes and other < start + a.nbytes
