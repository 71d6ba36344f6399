"""The loop over a chunk's hops, as one call into machine code."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.backends.cpu.machine import MachineCode, object_code
from hopline.backends.executor import Executor
from hopline.backends.hop_loop import REFUSED, HopLoop
from hopline.program.value import FLOAT
from hopline.threads import this_thread

_LANES = 8
# The loop's one argument points to a job: these addresses, and then these counts.
_FIELDS = ("step", "table", "active", "input", "output", "given", "made")
_COUNTS = ("inputs", "outputs", "hop", "count")


def _copy_function(declared: set[str]) -> str:
    """Copies `%count` floats, and sets `%flag` if any is NaN or has a magnitude over `%limit`."""
    f, count, limit = Function(declared), Register("%count", "i64"), Register("%limit", "float")
    vectors = f.binary("udiv", count, _LANES)
    left_over, in_vectors = f.binary("urem", count, _LANES), f.binary("mul", vectors, _LANES)

    def copy(lanes: int, turns: Register, start: Register | int) -> None:
        to, source = (f.advance(Register(name, "ptr"), start, 4) for name in ("%to", "%from"))
        limits = f.assemble([limit] * lanes)

        def turn(index: Register | int, bad: list[Register]) -> list[Register]:
            x = f.load(f.advance(source, index, 4 * lanes), FLOAT, lanes)
            f.store(f.advance(to, index, 4 * lanes), x)
            return [f.binary("or", bad[0], f.binary("fcmp ugt", f.intrinsic("fabs", x), limits))]

        (bad,) = f.loop(turns, turn, [literal(0, "i1", lanes)])
        mask = f.emit(f"bitcast {bad} to i{lanes}", f"i{lanes}")
        with f.when(f.binary("icmp ne", mask, 0)):
            f.lines.append("store i32 1, ptr %flag")

    with f.when(f.binary("icmp ne", vectors, 0)):
        copy(_LANES, vectors, 0)
    with f.when(f.binary("icmp ne", left_over, 0)):
        copy(1, left_over, in_vectors)
    head = "define internal void @copy(ptr %to, ptr %from, i64 %count, float %limit, ptr %flag) {"
    return "\n".join([head, *f.lines, "ret void", "}"])


def _loop_function(declared: set[str], loudest: float) -> str:
    """What `HopLoop._run` does, with the same results."""
    f, kinds = Function(declared), dict.fromkeys(_FIELDS, "ptr") | dict.fromkeys(_COUNTS, "i64")
    flag = f.emit("alloca i32", "ptr")
    f.store(flag, literal(0, "i32"))
    at = {
        name: f.emit(f"load {kind}, {f.advance(Register('%job', 'ptr'), index, 8)}", kind)
        for index, (name, kind) in enumerate(kinds.items())
    }
    hop, count = at["hop"], at["count"]

    def copy(to: Register, source: Register, size: Register, limit: float) -> None:
        f.lines.append(
            f"call void @copy({to}, {source}, {size}, {literal(limit, 'float')}, {flag})"
        )

    def return_if_flagged(status: Register) -> None:
        with f.when(f.binary("icmp ne", f.emit(f"load i32, {flag}", "i32"), 0)):
            f.store(at["active"], literal(0, "i8"))
            f.lines.append(f"ret {status}")
            f.start_block(f.name()[1:])  # nothing may follow a `ret` in its block

    def one_hop(index: Register | int, _: list[Register]) -> None:
        start = f.binary("mul", hop, index)
        left = f.binary("sub", count, start)
        size = f.select(f.binary("icmp ult", left, hop), left, hop)

        def places(port: str, chunk: str, channel: Register | int) -> tuple[Register, Register]:
            """Where a channel of this hop lies in the executor's array, and in the chunk."""
            place = f.binary("add", f.binary("mul", count, channel), start)
            in_port = f.advance(at[port], f.binary("mul", hop, channel), 4)
            return in_port, f.advance(at[chunk], place, 4)

        def copy_in(channel: Register | int, _: list[Register]) -> None:
            in_port, in_chunk = places("input", "given", channel)
            copy(in_port, in_chunk, size, loudest)

        def copy_out(channel: Register | int, _: list[Register]) -> None:
            in_port, in_chunk = places("output", "made", channel)
            copy(in_chunk, in_port, size, float(np.finfo(FLOAT).max))

        f.loop(at["inputs"], copy_in)
        f.lines.append(f"call void {at['step'].text}({at['table']})")
        f.loop(at["outputs"], copy_out)
        return_if_flagged(f.binary("add", start, size))

    # Copying the chunk onto itself screens all of it before any state changes.
    copy(at["given"], at["given"], f.binary("mul", at["inputs"], count), loudest)
    return_if_flagged(literal(REFUSED, "i64"))
    f.store(at["active"], literal(1, "i8"))
    hops_rounded_up = f.binary("udiv", f.binary("add", f.binary("sub", count, 1), hop), hop)
    f.loop(hops_rounded_up, one_hop)
    f.store(at["active"], literal(0, "i8"))
    return "\n".join(["define i64 @step(ptr %job) nounwind {", *f.lines, "ret i64 0", "}"])


@functools.cache
def _machine_code(loudest: float) -> MachineCode:
    declared: set[str] = set()
    functions = _copy_function(declared), _loop_function(declared, loudest)
    return MachineCode(object_code("\n".join([*sorted(declared), *functions])))


class CpuHopLoop(HopLoop):
    """A `HopLoop` that stays in machine code from a chunk's first hop to its last.

    `step` and `table` are the addresses of the executor's step and of its argument.
    `call_team`, if there is one, is called before each chunk, on the thread that steps it.
    On a real-time thread, chunks of up to `brief_hops` keep the GIL, as brief steps do.
    """

    def __init__(
        self,
        executor: Executor,
        loudest: float,
        step: int,
        table: int,
        brief_hops: int,
        call_team: Callable[[], None] | None,
    ) -> None:
        super().__init__(executor, loudest)
        self._call_team = call_team
        self._hop = self._inputs.shape[-1]
        self._step, self._table, self._brief_steps = step, table, brief_hops * self._hop
        per_slot = (executor.active, self._inputs, self._outputs)
        self._first_slot = [(array.ctypes.data, array.strides[0]) for array in per_slot]
        self._job = (ctypes.c_uint64 * (len(_FIELDS) + len(_COUNTS)))()
        address = _machine_code(loudest).address
        job = ctypes.byref(self._job)
        self._call, self._call_holding_gil = (
            functools.partial(kind(ctypes.c_int64)(address), job)
            for kind in (ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE)
        )

    def prepare(self, slot: int, steps: int) -> Callable[[], int]:
        super().prepare(slot, steps)
        active, hop_in, hop_out = [start + slot * stride for start, stride in self._first_slot]
        given = self._memory.ctypes.data
        made = given + self.given.nbytes
        addresses = (self._step, self._table, active, hop_in, hop_out, given, made)
        self._job[:] = [*addresses, self._channels_in, self._channels_out, self._hop, steps]
        is_urgent = this_thread.is_real_time and steps <= self._brief_steps
        run = self._call_holding_gil if is_urgent else self._call
        if not (call_team := self._call_team):
            return run

        def run_with_team() -> int:
            call_team()
            return int(run())

        return run_with_team
