"""Runs a Program as one call into machine code."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Mapping

import numpy as np

from hopline import cache
from hopline.backends.cpu.hop_loop import CpuHopLoop
from hopline.backends.cpu.machine import MachineCode, host_key, host_target, is_x86, object_code
from hopline.backends.cpu.module import ALIGNMENT, AREAS, Layout, write_module
from hopline.backends.cpu.schedule import StateLayout
from hopline.backends.cpu.tiling import Target
from hopline.backends.executor import Executor
from hopline.program.program import COUNTER, Program
from hopline.program.value import Array
from hopline.threads import this_thread

# Getting the GIL back from a busy thread can take longer than a step of this size.
_BRIEF_MULTIPLY_ADDS = 30_000_000


def aligned(size: int) -> Array:
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


class Compiled:
    """The code and weights of a Program, which all its executors share."""

    def __init__(self, program: Program, target: Target) -> None:
        def build() -> tuple[bytes, Layout]:
            assembly, layout = write_module(program, target, is_x86())
            return object_code(assembly), layout

        if program.key:  # then a warm start does not even write the assembly
            key = f"{program.key} {cache.code_digest()} {host_key()} {target}"
            code, layout = pickle.loads(cache.cached(key, lambda: pickle.dumps(build())))
        else:
            code, layout = build()
        self.code = MachineCode(code)
        self.weights = aligned(layout.weights.size)
        self.weights[:] = layout.weights
        self.scratch_bytes, self.state_bytes = layout.scratch_bytes, layout.state_bytes
        self.state = layout.state


_compiled: weakref.WeakKeyDictionary[Program, dict[Target, Compiled]] = weakref.WeakKeyDictionary()


class CpuExecutor(Executor):
    def __init__(self, program: Program, slots: int, target: Target | None = None) -> None:
        super().__init__(program, slots)
        target, forms = target or host_target(), _compiled.setdefault(program, {})
        if target not in forms:
            forms[target] = Compiled(program, target)
        self._compiled = compiled = forms[target]
        self._state = aligned(slots * compiled.state_bytes).reshape(slots, compiled.state_bytes)
        self._areas = {
            "active": self.active,
            "weights": compiled.weights,
            "scratch": aligned(compiled.scratch_bytes),
            "state": self._state,
        }
        arrays = [*(self._areas[name] for name in AREAS), *self.inputs.values(), *self.outputs]
        self._table = np.array([slots, *(array.ctypes.data for array in arrays)], np.uint64)
        self._address, self._step = self._table.ctypes.data, compiled.code.step
        is_brief = slots * program.multiply_adds < _BRIEF_MULTIPLY_ADDS
        self._urgent_step = compiled.code.step_holding_gil if is_brief else self._step

    def step(self) -> None:
        (self._urgent_step if this_thread.is_real_time else self._step)(self._address)

    def hop_loop(self, loudest: float) -> CpuHopLoop:
        brief_hops = _BRIEF_MULTIPLY_ADDS // max(self.program.multiply_adds, 1)
        return CpuHopLoop(self, loudest, self._compiled.code.address, self._address, brief_hops)

    def reset(self, slot: int) -> None:
        self._state[slot] = 0

    def _view(self, slot: int, piece: StateLayout) -> Array:
        buffer = piece.read.buffer
        strides = [stride * buffer.dtype.itemsize for stride in piece.read.strides]
        return np.ndarray(piece.shape, buffer.dtype, self._state[slot], buffer.address, strides)

    def _steps_of(self, name: str, counter: int) -> Array:
        """Where along its axis a history keeps each of its steps, oldest first."""
        piece = self._compiled.state[name]
        assert piece.axis is not None
        end = piece.newest + (
            counter * piece.ring.advance % piece.ring.capacity if piece.ring else 0
        )
        return np.arange(end - self.program.state[name][0][piece.axis], end)

    def read_state(self, slot: int) -> dict[str, Array]:
        state = {name: self._view(slot, piece) for name, piece in self._compiled.state.items()}
        return {
            name: state[name].copy()
            if piece.axis is None
            else state[name].take(self._steps_of(name, int(state[COUNTER])), piece.axis)
            for name, piece in self._compiled.state.items()
        }

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        for name, piece in self._compiled.state.items():
            view = self._view(slot, piece)
            if piece.axis is None:
                view[...] = state[name]
                continue
            steps, view = self._steps_of(name, int(state[COUNTER])), view.swapaxes(0, piece.axis)
            view[steps] = state[name].swapaxes(0, piece.axis)
            if piece.ring:
                mirrored = (steps + piece.ring.capacity) % (2 * piece.ring.capacity)
                view[mirrored] = view[steps]
