"""The least that a hop could take here: reading its weights, or doing its arithmetic at peak."""

from __future__ import annotations

import functools
from collections.abc import Callable

from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.backends.cpu.compiled import aligned
from hopline.backends.cpu.machine import MachineCode, host_target, object_code
from hopline.program.value import FLOAT
from hopline.tools.bench.timing import median_seconds

_SUMS = 12  # independent ones, which is enough to keep every unit busy
_STREAMS = 4  # through memory at once: one alone does not fill the bus


def _loop(turns: int, reads: bool) -> MachineCode:
    """If it `reads`, it only adds up memory. Otherwise it only multiplies and adds registers."""
    lanes, f = host_target().lanes, Function(set())
    memory, count = Register("%memory", "ptr"), 8 if reads else _SUMS
    factor = f.load(memory, FLOAT, lanes)

    def turn(index: Register | int, sums: list[Register]) -> list[Register]:
        if not reads:
            return [
                f.binary("fadd contract", f.binary("fmul contract", x, factor), factor)
                for x in sums
            ]
        each = count // _STREAMS
        at = f.advance(memory, index, each * lanes * 4)
        places = (
            f.advance(at, n // each * turns * each + n % each, lanes * 4) for n in range(count)
        )
        return [
            f.binary("fadd", x, f.load(place, FLOAT, lanes))
            for x, place in zip(sums, places, strict=True)
        ]

    sums = f.loop(turns, turn, [literal(n, "float", lanes) for n in range(count)])
    total = functools.reduce(lambda a, b: f.binary("fadd", a, b), sums)
    f.store(memory, f.binary("fmul", total, 0))
    text = "\n".join(["define void @step(ptr %memory) nounwind {", *f.lines, "ret void", "}"])
    return MachineCode(object_code(text))


def _caller(code: MachineCode, size: int) -> Callable[[], None]:
    memory = aligned(size)
    memory[:] = 0  # so that each page is real
    address = memory.ctypes.data
    # The default argument keeps the memory alive for as long as its address is used.
    return lambda keep=memory: code.step(address)  # type: ignore[misc]


@functools.cache
def peak_multiply_adds_a_second() -> float:
    turns = 200_000
    seconds = median_seconds(_caller(_loop(turns, reads=False), 64), 50)
    return turns * _SUMS * host_target().lanes / seconds


def reading(size: int) -> Callable[[], None]:
    """Reads this many bytes, and does next to nothing with them."""
    turn = 8 * host_target().lanes * 4
    return _caller(_loop(max(size // turn, 1), reads=True), size + turn)
