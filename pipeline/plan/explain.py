"""What each region of a plan is compiled to, as `hopline plan --explain` prints it."""

from __future__ import annotations

from hopline.backends import choice
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.machine import host_target
from hopline.codegen.memory import lay_out
from hopline.codegen.printer import schedule_text
from hopline.codegen.target import Target
from hopline.plan.plan import Plan
from hopline.program.program import Program
from hopline.program.streaming import StreamingProgram, input_name, output_name


def regions_text(plan: Plan, target: Target | None = None) -> str:
    """At the live hop. The loop nests are for this CPU, unless another target is given."""
    sections = []
    for number, region in enumerate(plan.regions, 1):
        streaming, backend = region.lowered(plan.hop), plan.backend_of(region).name
        names = ", ".join(bound.name for bound in region.nodes)
        sections.append(f"Region #{number}: {names}\n{_signals(streaming)}")
        sections.append(_program(streaming.program))
        if choice.parse(backend)[0] == "native":
            precision = choice.precision_of(backend)
            sections.append(_loop_nests(streaming.program, target or host_target(), precision))
        else:
            sections.append(f"The {backend} backend runs this Program without loop nests.")
    return "\n\n".join(sections) or "This graph has no region, so no Program is compiled for it."


def _signals(streaming: StreamingProgram) -> str:
    lines = [
        f"{input_name(index)}: {port.steps} steps a hop"
        for index, port in enumerate(streaming.inputs)
    ]
    lines += [
        f"{output_name(index)}: {port.steps} steps a hop, delay {port.delay}, length {port.length}"
        for index, port in enumerate(streaming.outputs)
    ]
    return "\n".join(lines)


def _program(program: Program) -> str:
    state, work = sum(program.state_bytes.values()), program.multiply_adds
    return f"Program: {state:,} bytes of state, {work:,} multiply-adds a hop\n{program}"


def _loop_nests(program: Program, target: Target, precision: str) -> str:
    schedule = cpu_schedule(program, target, precision)
    layout = lay_out(schedule)
    return (
        f"Loop nests for {target.registers} registers of {target.lanes} lanes: "
        f"{layout.weights.size:,} bytes of weights, {layout.state_bytes:,} of state, "
        f"{layout.scratch_bytes:,} of scratch\n{schedule_text(schedule)}"
    )
