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
        end = piece.newest + (piece.ring.position(counter) if piece.ring else 0)
        return np.arange(end - self.shapes[name][piece.axis], end)

    def read(self, memory: Array) -> dict[str, Array]:
        state = {}
        for name, piece in self.pieces.items():
            view = self._view(memory, name)
            if piece.axis is None:
                state[name] = view.copy()
            else:
                hops = int(self._view(memory, COUNTER))
                state[name] = view.take(self._steps_of(name, hops), piece.axis)
        return state

    def write(self, memory: Array, state: Mapping[str, Array]) -> None:
        for name, piece in self.pieces.items():
            view = self._view(memory, name)
            if piece.axis is None:
                view[...] = state[name]
                continue
            steps, view = self._steps_of(name, int(state[COUNTER])), view.swapaxes(0, piece.axis)
            view[steps] = state[name].swapaxes(0, piece.axis)
            if piece.ring:
                mirrored = (steps + piece.ring.capacity) % (2 * piece.ring.capacity)
                view[mirrored] = view[steps]
