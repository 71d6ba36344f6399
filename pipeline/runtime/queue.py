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
    """It grows to the largest backlog that it has seen, and then allocates no more."""

    def __init__(self, frame: Shape, dtype: DType) -> None:
        self._steps = np.zeros((*frame, 0), dtype)
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def _room(self, count: int) -> Array:
        if self._end + count > self._steps.shape[-1]:
            waiting = self.peek(len(self))
            if 2 * (len(self) + count) > self._steps.shape[-1]:
                self._steps = _memory(waiting.shape[:-1], 2 * (len(self) + count), waiting.dtype)
            self._start, self._end = 0, len(self)
            self._steps[..., : self._end] = waiting
        self._end += count
        return self._steps[..., self._end - count : self._end]

    def put(self, steps: Array) -> None:
        self._room(steps.shape[-1])[...] = steps

    def put_zeros(self, count: int) -> None:
        self._room(count)[...] = 0

    def peek(self, count: int) -> Array:
        """Up to `count` steps, as a view that holds until the next `put`."""
        return self._steps[..., self._start : min(self._start + count, self._end)]

    def take(self, count: int | None = None) -> Array:
        steps = self.peek(len(self) if count is None else count)
        self._start += steps.shape[-1]
        if self._start == self._end:
            self._start = self._end = 0
        return steps
