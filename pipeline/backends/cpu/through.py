"""One call that screens a chunk, steps each of its hops, and screens the result.

Between live chunks the caches go cold, and each NumPy call then costs as much as a small step.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.backends.cpu.executor import CpuExecutor
from hopline.backends.cpu.machine import MachineCode, object_code
from hopline.program.value import FLOAT, Array

REFUSED = -1
_LANES = 8
_FIELDS = ("step", "table", "active", "input", "output", "given", "made")
_COUNTS = ("inputs", "outputs", "hop", "count")


def _when(f: Function, condition: Register, body: Callable[[], object]) -> None:
    then, after = f.name()[1:], f.name()[1:]
    f.lines.append(f"br {condition}, label %{then}, label %{after}")
    f.start_block(then)
    body()
    f.lines.append(f"br label %{after}")
    f.start_block(after)


def _copy_function(declared: set[str]) -> str:
    """Sets `%flag` if any value is NaN or over `%limit`."""
    f, count, limit = Function(declared), Register("%count", "i64"), Register("%limit", "float")
    vectors = f.binary("udiv", count, _LANES)
    parts = [
        (_LANES, vectors, 0),
        (1, f.binary("urem", count, _LANES), f.binary("mul", vectors, _LANES)),
    ]

    def copy(lanes: int, turns: Register, start: Register | int) -> None:
        to, source = (f.advance(Register(name, "ptr"), start, 4) for name in ("%to", "%from"))
        limits = f.assemble([limit] * lanes)

        def turn(index: Register | int, bad: list[Register]) -> list[Register]:
            x = f.load(f.advance(source, index, 4 * lanes), FLOAT, lanes)
            f.store(f.advance(to, index, 4 * lanes), x)
            return [f.binary("or", bad[0], f.binary("fcmp ugt", f.intrinsic("fabs", x), limits))]

        (bad,) = f.loop(turns, turn, [literal(0, "i1", lanes)])
        mask = f.emit(f"bitcast {bad} to i{lanes}", f"i{lanes}")
        _when(f, f.binary("icmp ne", mask, 0), lambda: f.lines.append("store i32 1, ptr %flag"))

    for part in parts:
        _when(f, f.binary("icmp ne", part[1], 0), functools.partial(copy, *part))  # type: ignore[arg-type]
    head = "define internal void @copy(ptr %to, ptr %from, i64 %count, float %limit, ptr %flag) {"
    return "\n".join([head, *f.lines, "ret void", "}"])


def _through_function(declared: set[str], loudest: float) -> str:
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
        def leave() -> None:
            f.store(at["active"], literal(0, "i8"))
            f.lines.append(f"ret {status}")
            f.start_block(f.name()[1:])

        _when(f, f.binary("icmp ne", f.emit(f"load i32, {flag}", "i32"), 0), leave)

    def one_hop(index: Register | int, _: list[Register]) -> None:
        start = f.binary("mul", hop, index)
        left = f.binary("sub", count, start)
        size = f.select(f.binary("icmp ult", left, hop), left, hop)

        def rows(port: str, chunk: str, row: Register | int) -> tuple[Register, Register]:
            place = f.binary("add", f.binary("mul", count, row), start)
            return f.advance(at[port], f.binary("mul", hop, row), 4), f.advance(at[chunk], place, 4)

        f.loop(at["inputs"], lambda row, _: copy(*rows("input", "given", row), size, loudest))
        f.lines.append(f"call void {at['step'].text}({at['table']})")
        largest = float(np.finfo(FLOAT).max)
        f.loop(
            at["outputs"], lambda row, _: copy(*rows("output", "made", row)[::-1], size, largest)
        )
        return_if_flagged(f.binary("add", start, size))

    copy(at["given"], at["given"], f.binary("mul", at["inputs"], count), loudest)
    return_if_flagged(literal(REFUSED, "i64"))
    f.store(at["active"], literal(1, "i8"))
    f.loop(f.binary("udiv", f.binary("add", f.binary("sub", count, 1), hop), hop), one_hop)
    f.store(at["active"], literal(0, "i8"))
    return "\n".join(["define i64 @step(ptr %job) nounwind {", *f.lines, "ret i64 0", "}"])


@functools.cache
def machine_code(loudest: float) -> MachineCode:
    declared: set[str] = set()
    functions = _copy_function(declared), _through_function(declared, loudest)
    return MachineCode(object_code("\n".join([*sorted(declared), *functions])))


class Through:
    """For slot 0 of a step from (channels, hop) to the same. Fill `given`, `run`, read `made`.

    `run` returns 0; or REFUSED, having done nothing; or the steps made, if the last hop of them is
    not all finite.
    """

    def __init__(self, code: MachineCode, executor: CpuExecutor, count: int) -> None:
        ports = executor.inputs["input0"][0], executor.outputs[0][0]
        self.given, self.made = (np.zeros((len(port), count), FLOAT) for port in ports)
        arrays: list[Array] = [executor.active, *ports, self.given, self.made]
        sizes = (*map(len, ports), ports[0].shape[1], count)
        self._job = np.array([*executor.entry, *(x.ctypes.data for x in arrays), *sizes], np.uint64)
        self._executor = executor  # whose memory the job points to
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code.address)
        self.run = functools.partial(function, ctypes.c_void_p(self._job.ctypes.data))
