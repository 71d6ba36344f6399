"""Converts between a slot's state as generated code keeps it, and as every backend exchanges it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hopline.codegen.loops import Schedule, StateLayout
from hopline.codegen.memory import Layout
from hopline.program.program import COUNTER, Program
from hopline.program.value import Array, Shape


@dataclass(frozen=True)
class PackedState:
    """Where each piece lies in the bytes of one slot, which the methods take as `memory`."""

    pieces: dict[str, StateLayout]
    addresses: dict[str, int]
    shapes: dict[str, Shape]  # as the Program has them

    @classmethod
    def of(cls, program: Program, schedule: Schedule, layout: Layout) -> PackedState:
        addresses = {name: layout.addresses[x.read.buffer] for name, x in schedule.state.items()}
        return cls(schedule.state, addresses, {name: x[0] for name, x in program.state.items()})

    def _view(self, memory: Array, name: str) -> Array:
        """The whole buffer of a piece of state. That of a history holds more than its steps."""
        piece = self.pieces[name]
        buffer = piece.read.buffer
        strides = [stride * buffer.dtype.itemsize for stride in piece.read.strides]
        return np.ndarray(piece.shape, buffer.dtype, memory, self.addresses[name], strides)

    def _steps_of(self, name: str, counter: int) -> Array:
        """Where along its axis a history keeps each of its steps, oldest first."""
        piece = self.pieces[name]
        assert piece.axis is not None
        steps = np.arange(-self.shapes[name][piece.axis], 0)
        if piece.ring:
            steps += piece.ring.position(counter)
            if piece.is_cache:
                steps %= piece.ring.capacity
        return piece.newest + steps

    def _repeats(self, name: str) -> dict[int, int]:
        """By axis, how often the Program repeats what a history keeps once, such as a head."""
        piece = self.pieces[name]
        sizes = enumerate(zip(self.shapes[name], piece.shape, strict=True))
        return {a: full // kept for a, (full, kept) in sizes if a != piece.axis and full > kept}

    def read(self, memory: Array) -> dict[str, Array]:
        state = {}
        for name, piece in self.pieces.items():
            view = self._view(memory, name)
            if piece.axis is None:
                state[name] = view.copy()
            else:
                hops = int(self._view(memory, COUNTER))
                state[name] = view.take(self._steps_of(name, hops), piece.axis)
                for axis, count in self._repeats(name).items():
                    state[name] = state[name].repeat(count, axis)
        return state

    def write(self, memory: Array, state: Mapping[str, Array]) -> None:
        for name, piece in self.pieces.items():
            view = self._view(memory, name)
            if piece.axis is None:
                view[...] = state[name]
                continue
            steps, view = self._steps_of(name, int(state[COUNTER])), view.swapaxes(0, piece.axis)
            repeats = self._repeats(name)
            once = tuple(slice(None, None, repeats.get(axis)) for axis in range(view.ndim))
            view[steps] = state[name][once].swapaxes(0, piece.axis)
            if piece.ring and not piece.is_cache:
                mirrored = (steps + piece.ring.capacity) % (2 * piece.ring.capacity)
                view[mirrored] = view[steps]
