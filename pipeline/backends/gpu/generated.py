"""Takes a Program through the GPU's passes and the emitter. The result is cached."""

from __future__ import annotations

from dataclasses import dataclass

from hopline import cache, progress
from hopline.backends.gpu.module import module_text
from hopline.backends.packed_state import PackedState
from hopline.codegen.gpu_passes import GpuTarget, gpu_schedule
from hopline.codegen.launches import Launch, plan_launches
from hopline.codegen.memory import lay_out
from hopline.program import store
from hopline.program.operations import History
from hopline.program.program import Program
from hopline.program.value import Array

_MOST_ELEMENTS = 2**31 - 2**25  # kernels index in 32 bits, and count up to one grid past the end


@dataclass(frozen=True)
class Generated:
    """A Program's kernels as text without a prelude, and the memory that they expect."""

    text: str
    launches: list[Launch]
    block_threads: int
    weights: Array  # packed
    scratch_bytes: int  # of one slot
    state_bytes: int
    state: PackedState


def generate(program: Program, target: GpuTarget) -> Generated:
    if not program.key:
        return _generate(program, target)
    key = f"{program.key} {cache.code_digest()} {target}"
    return store.cached(key, lambda: _generate(program, target))[0]


def _generate(program: Program, target: GpuTarget) -> Generated:
    progress.report("generating GPU code")
    schedule = gpu_schedule(program, target)
    layout = lay_out(schedule)
    launches = plan_launches(schedule, layout, target)
    return Generated(
        module_text(schedule, layout, launches, len(program.inputs), target.block_threads),
        launches.in_order,
        target.block_threads,
        layout.weights,
        layout.scratch_bytes,
        layout.state_bytes,
        PackedState.of(program, schedule, layout),
    )


def obstacle(program: Program, has_float64: bool) -> str | None:
    """The operation that a device's kernels cannot run, and why, if there is one."""
    # What computes comes first, since it tells the user more than a view or an input does.
    for value in sorted(program.walk(), key=lambda value: not value.op.computes):
        where = f"{value.op.opcode} at {value.source}" if value.source else value.op.opcode
        # A ring is rounded up to whole hops, and stored twice in a row.
        is_ring = isinstance(value.op, History)
        size = 2 * (value.size + value.args[0].size) if is_ring else value.size
        if size > _MOST_ELEMENTS:
            return f"{where} has {size:,} elements, which is too many for a kernel"
        if not has_float64 and value.dtype == "float64":
            return f"{where} needs float64, which this device lacks"
    return None
