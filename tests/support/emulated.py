"""Runs a Program's AArch64 machine code under QEMU, linked into a program that needs no library."""

import subprocess

import numpy as np

from hopline.backends.cpu import machine
from hopline.backends.cpu.addresses import AREAS, COUNTS, MEMBER_BYTES
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.module import module_text
from hopline.codegen.batching import with_operands_in_scratch
from hopline.codegen.memory import lay_out
from hopline.codegen.pieces import pieces_of
from hopline.codegen.target import Target

from support.programs import require

NEON = Target.for_cpu("aarch64-unknown-linux-gnu", "+neon")
TOOLS = ("aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64")
READ, WRITE, EXIT = 63, 64, 93  # Linux's system calls


def _system_call(number, *arguments):
    loads = [f"ldr x{index}, ={argument}" for index, argument in enumerate(arguments)]
    return [*loads, f"mov x8, #{number}", "svc #0"]


def _driver(layout, port_bytes, inputs, slots, hops):
    """For each hop it reads the inputs from standard input, steps, and writes the outputs."""
    ports = {f"port{index}": size for index, size in enumerate(port_bytes)}
    lines = [".global _start", "_start:", f"mov x19, #{hops}", "hop:"]
    for name in list(ports)[:inputs]:
        lines += _system_call(READ, 0, name, ports[name])
    lines += ["ldr x0, =table", "bl step"]
    for name in list(ports)[inputs:]:
        lines += _system_call(WRITE, 1, name, ports[name])
    lines += ["subs x19, x19, #1", "b.ne hop", *_system_call(EXIT, 0), ".data"]
    counts = {"slots": slots, "batch": slots, "threads": 1, "fewest_to_split": slots + 1}
    words = [*(counts[name] for name in COUNTS), *AREAS, *ports]
    areas = {"active": f".fill {slots}, 1, 1", "weights": '.incbin "weights"'}
    areas["table"] = f".quad {', '.join(map(str, words))}"
    sizes = {"scratch": layout.slot_bytes, "state": layout.state_bytes, "members": MEMBER_BYTES}
    areas |= {name: f".skip {slots * size + 1}" for name, size in sizes.items()}
    areas |= {name: f".skip {size}" for name, size in (ports | {"stopwatch": 64}).items()}
    lines += [f".balign 64\n{name}: {content}" for name, content in areas.items()]
    return "\n".join([*lines, ".set team, 0", ""])


def run_on_arm(program, hops, folder, precision="fp32"):
    """Each hop has every input, with slots first. Gives each output, as (hops, slots, ...)."""
    require(*TOOLS)
    slots = len(next(iter(hops[0].values())))
    schedule = cpu_schedule(program, NEON, precision)
    if slots > 1:
        schedule = with_operands_in_scratch(schedule, NEON)
    layout = lay_out(schedule)
    pieces = pieces_of(schedule, NEON, layout.slot_bytes if slots > 1 else None)
    code = machine.object_code(module_text(schedule, layout, NEON, pieces), NEON)
    port_bytes = [slots * port.nbytes for port in schedule.ports]
    driver = _driver(layout, port_bytes, len(program.inputs), slots, len(hops))
    (folder / "step.o").write_bytes(code)
    (folder / "weights").write_bytes(layout.weights.tobytes())
    (folder / "driver.s").write_text(driver)
    (folder / "inputs").write_bytes(b"".join(x[n].tobytes() for x in hops for n in program.inputs))
    assemble, link, emulate = TOOLS
    subprocess.run([assemble, "driver.s", "-o", "driver.o"], cwd=folder, check=True)
    subprocess.run([link, "driver.o", "step.o", "-o", "run"], cwd=folder, check=True)
    with (folder / "inputs").open("rb") as given:
        written = subprocess.check_output([emulate, "./run"], cwd=folder, stdin=given)
    record = [(str(i), y.dtype, (slots, *y.shape)) for i, y in enumerate(program.outputs)]
    results = np.frombuffer(written, record)
    return [results[name] for name, _, _ in record]
