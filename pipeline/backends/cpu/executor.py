"""Runs a Program as one call into machine code."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hopline.backends.cpu.compiled import aligned, compile_program
from hopline.backends.cpu.hop_loop import CpuHopLoop
from hopline.backends.cpu.machine import host_target
from hopline.backends.cpu.module import AREAS
from hopline.backends.executor import Executor
from hopline.backends.stopwatch import Stopwatch
from hopline.codegen.target import Target
from hopline.program.program import Program
from hopline.program.value import Array
from hopline.threads import this_thread

# Getting the GIL back from a busy thread can take longer than a step of this size.
_BRIEF_MULTIPLY_ADDS = 30_000_000


class CpuExecutor(Executor):
    """The `native` backend. It owns the slots' memory, and shares the code and the weights."""

    def __init__(
        self, program: Program, slots: int, target: Target | None = None, precision: str = "fp32"
    ) -> None:
        """`precision` is how large weights are stored: fp32, fp16 or int8."""
        super().__init__(program, slots)
        self._compiled = compiled = compile_program(program, target or host_target(), precision)
        self._state = aligned(slots * compiled.state_bytes).reshape(slots, compiled.state_bytes)
        self.stopwatch = Stopwatch(compiled.sections)
        self._areas = {
            "active": self.active,
            "weights": compiled.weights,
            "scratch": aligned(compiled.scratch_bytes),
            "state": self._state,
            "stopwatch": self.stopwatch.memory,
        }
        arrays = [*(self._areas[name] for name in AREAS), *self.inputs.values(), *self.outputs]
        self._table = np.array([slots, *(array.ctypes.data for array in arrays)], np.uint64)
        self._address, self._step = self._table.ctypes.data, compiled.code.step
        is_brief = slots * program.multiply_adds < _BRIEF_MULTIPLY_ADDS
        self._urgent_step = compiled.code.step_holding_gil if is_brief else self._step

    def step(self) -> None:
        step = self._urgent_step if this_thread.is_real_time else self._step
        step(self._address)

    def hop_loop(self, loudest: float) -> CpuHopLoop:
        brief_hops = _BRIEF_MULTIPLY_ADDS // max(self.program.multiply_adds, 1)
        return CpuHopLoop(self, loudest, self._compiled.code.address, self._address, brief_hops)

    def reset(self, slot: int) -> None:
        self._state[slot] = 0

    def read_state(self, slot: int) -> dict[str, Array]:
        return self._compiled.state.read(self._state[slot])

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        self._compiled.state.write(self._state[slot], state)
