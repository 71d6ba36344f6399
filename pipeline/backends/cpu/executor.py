"""Runs a Program as one call into machine code."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hopline.backends.cpu import team
from hopline.backends.cpu.addresses import MEMBER_BYTES, WORDS
from hopline.backends.cpu.compiled import aligned, compile_program
from hopline.backends.cpu.hop_loop import CpuHopLoop
from hopline.backends.cpu.machine import host_target
from hopline.backends.executor import Executor
from hopline.backends.stopwatch import Stopwatch
from hopline.codegen.target import Target
from hopline.program.program import Program
from hopline.program.value import Array
from hopline.threads import MOST_THREADS, this_thread

# Getting the GIL back from a busy thread can take longer than a step of this size.
_BRIEF_MULTIPLY_ADDS = 30_000_000
_TEAM = WORDS.index("team")


class CpuExecutor(Executor):
    """The `native` backend. It owns the slots' memory, and shares the code and the weights."""

    def __init__(
        self, program: Program, slots: int, target: Target | None = None, precision: str = "fp32"
    ) -> None:
        """`precision` is how large weights are stored: fp32, fp16 or int8."""
        super().__init__(program, slots)
        compiled = compile_program(program, target or host_target(), precision, is_pool=slots > 1)
        self._compiled, self._workload = compiled, compiled.workload
        self._state = aligned(slots * compiled.state_bytes).reshape(slots, compiled.state_bytes)
        self._members = aligned(slots * MEMBER_BYTES)
        self.stopwatch = Stopwatch(compiled.sections)
        self.useful_threads = min(self._workload.useful_threads(slots), MOST_THREADS)
        largest = min(self._workload.batch, slots)
        self.batch_sizes = tuple(x for x in {2, *self._workload.stack_rows} if x <= largest)
        ports = [array.ctypes.data for array in (*self.inputs.values(), *self.outputs)]
        self._table = np.array([0] * len(WORDS) + ports, np.uint64)
        self._set(slots=slots, active=self.active, weights=compiled.weights, state=self._state)
        self._set(stopwatch=self.stopwatch.memory, members=self._members)
        self._use_threads(1)
        self._address, self._step = self._table.ctypes.data, compiled.code.step
        is_brief = slots * program.multiply_adds < _BRIEF_MULTIPLY_ADDS
        self._urgent_step = compiled.code.step_holding_gil if is_brief else self._step

    def _set(self, **words: int | Array) -> None:
        for name, word in words.items():
            self._table[WORDS.index(name)] = word if isinstance(word, int) else word.ctypes.data

    def _use_threads(self, count: int) -> None:
        batch, fewest_to_split = min(self._workload.batch, self.slots), self.slots + 1
        if count > 1:
            team.load_code()
            fewest_to_split = self._workload.fewest_to_split(count)
        batches_at_once = min(count, self.slots) if fewest_to_split <= self.slots else 1
        batch_bytes = self._compiled.common_bytes + batch * self._compiled.slot_bytes
        self._scratch = aligned(batches_at_once * batch_bytes)
        self._set(scratch=self._scratch, batch=batch, fewest_to_split=fewest_to_split)
        self._set(threads=count, team=0)
        self._team_size = count

    def _call_team(self) -> None:
        """Any thread may be the next to step, and each has a team of its own."""
        if self._team_size > 1:
            self._table[_TEAM] = team.team_address(self._team_size)

    def step(self) -> None:
        if self._team_size > 1:
            self._call_team()
        step = self._urgent_step if this_thread.is_real_time else self._step
        step(self._address)

    def hop_loop(self, loudest: float) -> CpuHopLoop:
        brief_hops = _BRIEF_MULTIPLY_ADDS // max(self.program.multiply_adds, 1)
        step = self._compiled.code.address
        call_team = self._call_team if self.useful_threads > 1 else None
        return CpuHopLoop(self, loudest, step, self._address, brief_hops, call_team)

    def reset(self, slot: int) -> None:
        self._state[slot] = 0

    def read_state(self, slot: int) -> dict[str, Array]:
        return self._compiled.state.read(self._state[slot])

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        self._compiled.state.write(self._state[slot], state)
