"""Steps that wait their turn. Time is the last axis, here and in the rest of the runtime."""

from __future__ import annotations

import numpy as np

from hopline.program.value import Array, DType, Shape


def _memory(frame: Shape, steps: int, dtype: DType) -> Array:
    """Pictures lie one after another, so that each is one run of bytes."""
    if len(frame) < 3:
        return np.empty((*frame, steps), dtype)
    return np.moveaxis(np.empty((steps, *frame), dtype), 0, -1)


class StepQueue:
    """A first-in, first-out queue of steps.

    It grows to the largest backlog that it has seen, and then allocates no more.
    """

    def __init__(self, frame: Shape, dtype: DType) -> None:
        self._steps = np.zeros((*frame, 0), dtype)
        self._start = 0
        self.size = 0
        """The same as `len`, for the fast path, where a call costs too much."""

    def __len__(self) -> int:
        return self.size

    def _room(self, count: int) -> Array:
        """Lengthen the queue, and return the new steps for the caller to fill."""
        size = self.size + count
        if self._start + size > self._steps.shape[-1]:
            waiting = self.peek()
            if 2 * size > self._steps.shape[-1]:
                self._steps = _memory(waiting.shape[:-1], 2 * size, waiting.dtype)
            self._steps[..., : self.size] = waiting
            self._start = 0
        room = self._steps[..., self._start + self.size : self._start + size]
        self.size = size
        return room

    def put(self, steps: Array) -> None:
        self._room(steps.shape[-1])[...] = steps

    def put_zeros(self, count: int) -> None:
        self._room(count)[...] = 0

    def replace(self, steps: Array) -> None:
        """Hold these steps and no others."""
        self.take()
        self.put(steps)

    def peek(self, count: int | None = None) -> Array:
        """Up to `count` steps, or all, as a view that holds until the next `put`."""
        count = self.size if count is None else min(count, self.size)
        return self._steps[..., self._start : self._start + count]

    def take(self, count: int | None = None) -> Array:
        steps = self.peek(count)
        self.size -= steps.shape[-1]
        self._start = self._start + steps.shape[-1] if self.size else 0
        return steps
