"""Compiles Programs into one object file, each as a function of one block of memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hopline.backends.cpu import machine
from hopline.backends.cpu.addresses import MEMBER_BYTES, WORD_BYTES, WORDS
from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.backends.cpu.calls import write_job
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.module import module_text
from hopline.codegen.loops import StateLayout
from hopline.codegen.memory import ALIGNMENT, lay_out
from hopline.codegen.target import Target
from hopline.errors import HoplineError
from hopline.program.program import Program
from hopline.program.value import Array

_MOST_WEIGHT_BYTES = 2**29  # they pass through LLVM as text


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Piece(NamedTuple):
    """Floats of state, as the driver's `struct piece` has them. `at` counts from the block."""

    at: int
    is_double: bool
    values: int
    stride: int = 1
    extent: int = 1
    kept: int = 1
    first: int = 0
    advance: int = 0
    period: int = 1


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Program's code and weights. Its block of memory holds state, scratch and then the ports."""

    assembly: str
    weights: Array
    state_bytes: int
    places: dict[str, int]
    """Where each input and output lies in the block, by name."""
    size: int
    pieces: list[Piece]

    @classmethod
    def of(cls, program: Program, target: Target) -> Kernel:
        schedule = cpu_schedule(program, target)
        layout = lay_out(schedule)
        sizes = [padded(port.nbytes) for port in schedule.ports]
        *starts, size = itertools.accumulate(sizes, initial=layout.state_bytes + layout.slot_bytes)
        places = dict(zip((port.name for port in schedule.ports), starts, strict=True))
        pieces = [
            _piece(piece, layout.addresses[piece.read.buffer], program.state[name][0])
            for name, piece in schedule.state.items()
            if piece.read.buffer.dtype.kind == "f" and piece.read.buffer.size
        ]
        assembly = module_text(schedule, layout, target)
        return cls(assembly, layout.weights, layout.state_bytes, places, size, pieces)

    def module(self, symbol: str) -> str:
        """With a function `symbol`, which makes the table for one slot on one thread, and steps."""
        f, memory = Function(set()), Register("%memory", "ptr")
        table = f.emit(f"alloca i64, i32 {len(WORDS) + len(self.places)}", "ptr")
        members = f.emit(f"alloca i64, i32 {MEMBER_BYTES // WORD_BYTES}", "ptr")
        active, stopwatch = f.emit("alloca i8", "ptr"), f.emit("alloca i64", "ptr")
        f.store(active, literal(1, "i8"))
        f.store(stopwatch, literal(0, "i64"))
        words: dict[str, Register | int] = {
            "slots": 1,
            "batch": 1,
            "threads": 1,
            "fewest_to_split": 2,
            "active": active,
            "weights": Register("@weights", "ptr"),
            "scratch": f.advance(memory, self.state_bytes),
            "state": memory,
            "stopwatch": stopwatch,
            "members": members,
            "team": 0,
        }
        ports = [f.advance(memory, place) for place in self.places.values()]
        write_job(f, table, [*(words[name] for name in WORDS), *ports])
        head = f"define hidden void @{symbol}({memory}) nounwind {{"
        entry = [head, *f.lines, f"call void @step({table})", "ret void", "}"]
        return "\n".join([self.assembly, _data("weights", "internal", self.weights), *entry])


def _piece(piece: StateLayout, at: int, shape: tuple[int, ...]) -> Piece:
    buffer = piece.read.buffer
    whole = Piece(at, buffer.dtype.itemsize == 8, buffer.size)
    if piece.axis is None:
        return whole
    stride, kept = piece.read.strides[piece.axis], shape[piece.axis]
    extent = min((x for x in piece.read.strides if x > stride), default=buffer.size) // stride
    advance, period = (piece.ring.advance, piece.ring.capacity) if piece.ring else (0, extent)
    first = (piece.newest - kept) % period
    return Piece(*whole[:3], stride, extent, kept, first, advance, period)


def _data(symbol: str, linkage: str, content: Array) -> str:
    escapes = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")
    text = escapes[content].tobytes().decode()
    return f'@{symbol} = {linkage} constant [{content.size} x i8] c"{text}", align {ALIGNMENT}'


def object_file(kernels: Mapping[str, Kernel], texts: Mapping[str, str], target: Target) -> bytes:
    """Both are by symbol. A text becomes a C string, which may be longer than C itself allows."""
    if sum(kernel.weights.size for kernel in kernels.values()) > _MOST_WEIGHT_BYTES:
        raise HoplineError(
            f"its weights take over {_MOST_WEIGHT_BYTES >> 20} MiB, which an export cannot hold.\n"
            "Export its regions with --format onnx."
        )
    strings = (
        _data(symbol, "hidden", np.frombuffer(text.encode(errors="replace") + b"\0", np.uint8))
        for symbol, text in texts.items()
    )
    modules = [kernel.module(symbol) for symbol, kernel in kernels.items()]
    return machine.linkable_object(["\n".join(strings), *modules], target)
