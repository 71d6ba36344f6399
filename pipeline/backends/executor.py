"""What every backend offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from hopline.backends.hop_loop import HopLoop
from hopline.backends.stopwatch import Stopwatch
from hopline.program.program import Program
from hopline.program.value import Array


class Executor(ABC):
    """A Program that is ready to run on one backend, with buffers and state for some slots.

    For each hop, write `inputs` and `active` in place, call `step`, and read `outputs`.
    Each array has a leading slot axis and a fixed address. A slot that is not active keeps its
    state, and its outputs mean nothing.
    """

    depth = 1
    """How many steps may be submitted before the first is collected."""
    stopwatch: Stopwatch | None = None
    """None if the backend cannot tell which part of a step takes the time."""
    useful_threads = 1
    """How many threads its steps could keep busy."""
    batch_sizes: tuple[int, ...] = ()
    """The numbers of active slots for which it runs other code than for one."""
    _threads = 1

    def __init__(self, program: Program, slots: int) -> None:
        self.program, self.slots = program, slots
        self.active = np.ones(slots, bool)
        self.inputs = {
            name: np.zeros((slots, *value.shape), value.dtype)
            for name, value in program.inputs.items()
        }
        self.outputs = [np.zeros((slots, *y.shape), y.dtype) for y in program.outputs]

    @property
    def threads(self) -> int:
        """The most that may work on a step, with the calling one. Set it between steps.

        It never changes a result.
        """
        return self._threads

    @threads.setter
    def threads(self, count: int) -> None:
        self._threads = count
        self._use_threads(min(count, self.useful_threads))

    def _use_threads(self, count: int) -> None:  # noqa: B027
        """For a backend that has `useful_threads`."""

    @abstractmethod
    def step(self) -> None: ...

    def submit(self) -> None:
        """Start a step. The inputs are free to be written again."""
        self.step()

    def collect(self) -> None:  # noqa: B027
        """Wait for the oldest step that was submitted, whose results are then in `outputs`."""

    def hop_loop(self, loudest: float) -> HopLoop:
        """A way to step many hops of one slot in one call."""
        return HopLoop(self, loudest)

    @abstractmethod
    def read_state(self, slot: int) -> dict[str, Array]:
        """A copy of the slot's state, in the same form on every backend."""

    @abstractmethod
    def write_state(self, slot: int, state: Mapping[str, Array]) -> None: ...

    def reset(self, slot: int) -> None:
        self.write_state(slot, {name: np.zeros(*kind) for name, kind in self.program.state.items()})
