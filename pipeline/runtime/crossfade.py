"""Fades a stream's sound from one form of its Program to another, so that a switch cannot click."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from hopline.backends.executor import Executor
from hopline.program.value import Array


class Crossfade:
    """Keeps stepping the executor that a slot has left, on the same inputs, until `end`.

    Up to `start` only that one is heard. Both are positions, in units.
    """

    def __init__(
        self, executor: Executor, outputs: Sequence[Array], slot: int, start: int, end: int
    ) -> None:
        """`outputs` are views of the executor's, with time last."""
        self.executor, self.start, self.end = executor, start, end
        self._outputs, self._slot = outputs, slot
        self._waiting = deque[list[Array]]()  # a backend may have several hops in flight

    def step(self, new: Executor) -> None:
        """Call it when a hop's inputs have been written to the new executor."""
        old, slot = self.executor, self._slot
        for name, buffer in old.inputs.items():
            buffer[slot] = new.inputs[name][slot]
        old.active[slot] = True
        try:
            old.step()
        finally:
            old.active[slot] = False
        self._waiting.append([output[slot].copy() for output in self._outputs])

    def mixed(self, made: Sequence[Array], position: int, hop: int) -> list[Array]:
        """The outputs of the hop at `position`, given what the new executor made of it."""
        results = []
        for old, new in zip(self._waiting.popleft(), made, strict=True):
            if new.dtype.kind == "f":
                positions = position + hop * np.arange(1, new.shape[-1] + 1) / new.shape[-1]
                progress = ((positions - self.start) / (self.end - self.start)).clip(0, 1)
                share = np.sin(np.pi / 2 * progress).astype(new.dtype) ** 2
                new = old + (new - old) * share
            results.append(new)
        return results
