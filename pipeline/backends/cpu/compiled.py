"""Takes a Program through the passes and the emitter, and loads the result. Both are cached."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np

from hopline import cache, mapping, progress
from hopline.backends.cpu import machine
from hopline.backends.cpu.module import module_text
from hopline.backends.packed_state import PackedState
from hopline.codegen.loops import Schedule
from hopline.codegen.memory import ALIGNMENT, lay_out
from hopline.codegen.passes import tiled_schedule
from hopline.codegen.sections import sections_of
from hopline.codegen.target import Target
from hopline.program import store
from hopline.program.passes import quantised
from hopline.program.program import Program
from hopline.program.value import Array


def aligned(size: int) -> Array:
    """So many zero bytes, from an address that is a multiple of `ALIGNMENT`."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def cpu_schedule(program: Program, target: Target, precision: str = "fp32") -> Schedule:
    """The loop nests that the CPU runs. `precision` is that of large weights."""
    if precision != "fp32":
        program = quantised(program, precision)
    return tiled_schedule(program, target)


@dataclass(frozen=True)
class _Built:
    object_code: bytes
    weights: Array  # packed
    scratch_bytes: int
    state_bytes: int  # of one slot
    state: PackedState
    sections: list[dict[str, float]]  # as a `Stopwatch` takes them


def _build(program: Program, target: Target, precision: str) -> _Built:
    progress.report("generating machine code")
    schedule = cpu_schedule(program, target, precision)
    layout = lay_out(schedule)
    return _Built(
        machine.object_code(module_text(schedule, layout, target), target),
        layout.weights,
        layout.scratch_bytes,
        layout.state_bytes,
        PackedState.of(program, schedule, layout),
        [section.shares for section in sections_of(schedule)],
    )


class Compiled:
    """A Program's machine code and packed weights, which all of its executors share."""

    def __init__(self, program: Program, target: Target, precision: str) -> None:
        if target.triple != machine.host_target().triple:
            raise ValueError(f"code for {target.triple} cannot run on this machine")
        if program.key:  # then a warm start does not even write the assembly
            key = f"{program.key} {cache.code_digest()} {machine.target_key(target)} {precision}"
            built, _ = store.cached(key, lambda: _build(program, target, precision))
            self.weights = built.weights
        else:
            built = _build(program, target, precision)
            self.weights = store.shared(built.weights)
        if self.weights.ctypes.data % ALIGNMENT:  # only if they are not mapped from the store
            unaligned, self.weights = self.weights, aligned(self.weights.size)
            self.weights[:] = unaligned
        mapping.load_pages(self.weights)
        self.code = machine.MachineCode(built.object_code)
        self.scratch_bytes, self.state_bytes = built.scratch_bytes, built.state_bytes
        self.state = built.state
        self.sections = built.sections


_known: weakref.WeakKeyDictionary[Program, dict[tuple[Target, str], Compiled]]
_known = weakref.WeakKeyDictionary()


def compile_program(program: Program, target: Target, precision: str) -> Compiled:
    """The result is kept for as long as the Program lives."""
    forms = _known.setdefault(program, {})
    if (target, precision) not in forms:
        forms[target, precision] = Compiled(program, target, precision)
    return forms[target, precision]
