"""Takes a Program through the passes and the emitter, and loads the result. Both are cached."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass

import numpy as np

from hopline import cache, mapping, progress
from hopline.backends.cpu import machine
from hopline.backends.cpu.module import module_text
from hopline.backends.cpu.workload import Workload
from hopline.backends.packed_state import PackedState
from hopline.codegen.batching import common_scratch, with_operands_in_scratch
from hopline.codegen.caches import with_caches
from hopline.codegen.loops import Schedule
from hopline.codegen.memory import ALIGNMENT, lay_out
from hopline.codegen.passes import tiled_schedule
from hopline.codegen.pieces import pieces_of
from hopline.codegen.sections import sections_of
from hopline.codegen.target import Target
from hopline.program import store
from hopline.program.half_weights import with_half_weights
from hopline.program.program import Program
from hopline.program.quantisation import quantised
from hopline.program.value import Array


def aligned(size: int) -> Array:
    """So many zero bytes, from an address that is a multiple of `ALIGNMENT`."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def cpu_schedule(program: Program, target: Target, precision: str = "fp32") -> Schedule:
    """The loop nests that the CPU runs. `precision` is that of large weights."""
    program = with_caches(program)
    if precision == "fp32":
        program = with_half_weights(program, target.has_float16)
    else:
        program = quantised(program, precision)
    return tiled_schedule(program, target)


@dataclass(frozen=True)
class _Built:
    """What is cached of a compiled Program."""

    object_code: bytes
    weights: Array  # packed
    slot_bytes: int  # of scratch
    common_bytes: int
    state_bytes: int  # of one slot
    state: PackedState
    sections: list[dict[str, float]]  # as a `Stopwatch` takes them
    workload: Workload


def _build(program: Program, target: Target, precision: str, is_pool: bool) -> _Built:
    progress.report("generating machine code")
    schedule = cpu_schedule(program, target, precision)
    if is_pool:
        schedule = with_operands_in_scratch(schedule, target)
    layout = lay_out(schedule, common_scratch(schedule, target) if is_pool else frozenset())
    pieces = pieces_of(schedule, target, layout.slot_bytes if is_pool else None)
    return _Built(
        machine.object_code(module_text(schedule, layout, target, pieces), target),
        layout.weights,
        layout.slot_bytes,
        layout.common_bytes,
        layout.state_bytes,
        PackedState.of(program, schedule, layout),
        [section.shares for section in sections_of(schedule)],
        Workload.of(schedule, layout, target, pieces),
    )


class Compiled:
    """A Program's machine code and packed weights, which all of its executors share.

    A pool has code of its own, which takes its slots in batches. It has the same weights.
    """

    def __init__(self, program: Program, target: Target, precision: str, is_pool: bool) -> None:
        if target.triple != machine.host_target().triple:
            raise ValueError(f"code for {target.triple} cannot run on this machine")
        build = functools.partial(_build, program, target, precision, is_pool)
        if program.key:  # then a warm start does not even write the assembly
            key = f"{program.key} {cache.code_digest()} {machine.target_key(target)} {precision}"
            built, _ = store.cached(f"{key} {is_pool}", build)
            self.weights = built.weights
        else:
            built = build()
            self.weights = store.shared(built.weights)
        if self.weights.ctypes.data % ALIGNMENT:  # only if they are not mapped from the store
            unaligned, self.weights = self.weights, aligned(self.weights.size)
            self.weights[:] = unaligned
        mapping.load_pages(self.weights)
        self.code = machine.MachineCode(built.object_code)
        self.slot_bytes, self.state_bytes = built.slot_bytes, built.state_bytes
        self.state = built.state
        self.common_bytes = built.common_bytes
        self.sections, self.workload = built.sections, built.workload


_known: weakref.WeakKeyDictionary[Program, dict[tuple[Target, str, bool], Compiled]]
_known = weakref.WeakKeyDictionary()


def compile_program(program: Program, target: Target, precision: str, is_pool: bool) -> Compiled:
    """The result is kept for as long as the Program lives."""
    forms, form = _known.setdefault(program, {}), (target, precision, is_pool)
    if form not in forms:
        forms[form] = Compiled(program, *form)
    return forms[form]
