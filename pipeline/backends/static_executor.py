"""The executor that all GPU backends share: fixed buffers, their transfers, and failures."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

import numpy as np

from hopline import gpu
from hopline.backends.executor import Executor
from hopline.errors import HoplineError, RunError
from hopline.program.program import Program
from hopline.program.value import BOOL, INT, Array, DType, Shape

Memory = TypeVar("Memory")
Work = Callable[[], object]
QUEUES = ("upload", "compute", "download")
_ALIGNMENT = 256


class Device(ABC, Generic[Memory]):
    """Where one executor keeps its memory and runs its work, through three `QUEUES`."""

    label: str
    """What a message calls it."""
    depth = 2
    """How many steps may be under way at once."""

    @abstractmethod
    def building(self) -> AbstractContextManager[None]:
        """An executor is made inside this, and memory is allocated only here."""

    @abstractmethod
    def memory(self, size: int) -> Memory:
        """So many bytes on the device. They are zero by the time that `building` ends."""

    @abstractmethod
    def host_memory(self, size: int) -> Array:
        """So many pinned bytes, which the device can copy while the CPU goes on."""

    @abstractmethod
    def enqueue(
        self, queue: str, work: Work, after: Hashable = None, event: Hashable = None
    ) -> None:
        """What `work` asks of the device waits for the event `after`, and for all that is before
        it in its queue.
        """

    @abstractmethod
    def wait(self, event: Hashable) -> None:
        """Returns once the work that was last queued with `event` is done."""

    @abstractmethod
    def upload(self, memory: Memory, host: Array, start: int = 0) -> None:
        """For queued work: copies all of `host` to the memory, from the byte `start` on."""

    @abstractmethod
    def download(self, host: Array, memory: Memory, start: int = 0) -> None:
        """For queued work: fills all of `host`."""


class Packing:
    """Arrays with a row for each slot, side by side, so that one transfer moves them all."""

    def __init__(self, slots: int, kinds: Sequence[tuple[Shape, DType]]) -> None:
        self.arrays: list[tuple[slice, DType, Shape]] = []
        self.size = 0
        for shape, dtype in kinds:
            count = slots * math.prod(shape) * dtype.itemsize
            self.arrays.append((slice(self.size, self.size + count), dtype, (slots, *shape)))
            self.size += -(-max(count, 1) // _ALIGNMENT) * _ALIGNMENT

    def views(self, block: Array) -> list[Array]:
        return [block[span].view(dtype).reshape(shape) for span, dtype, shape in self.arrays]


class StaticExecutor(Executor, Generic[Memory]):
    """An executor whose buffers never move, so that a GPU can replay a captured step.

    There are two sets of buffers, which take turns, so one hop's transfers can overlap another's
    compute. What goes up is the numbers of the active slots, the `active` mask and the inputs.
    A subclass has the state and the step, and is made inside `device.building()`.
    """

    def __init__(self, program: Program, slots: int, device: Device[Memory]) -> None:
        self.program, self.slots, self.depth, self._device = program, slots, device.depth, device
        inputs = [(x.shape, x.dtype) for x in program.inputs.values()]
        self._given = Packing(slots, [((), INT), ((), BOOL), *inputs])
        self._made = Packing(slots, [(y.shape, y.dtype) for y in program.outputs])
        sizes = self._given.size, self._made.size
        self._host = [np.zeros(size, np.uint8) for size in sizes]
        self._active_slots, self.active, *arrays = self._given.views(self._host[0])
        self.inputs = dict(zip(program.inputs, arrays, strict=True))
        self.outputs = self._made.views(self._host[1])
        self.active[:] = True
        # Below, [turn] picks one of the two sets, and then [0] its inputs or [1] its outputs.
        self._pinned = [[device.host_memory(size) for size in sizes] for _ in range(2)]
        self._staged = [[device.memory(size) for size in sizes] for _ in range(2)]
        self._turn, self._in_flight = 0, deque[int]()
        self._failure: RunError | None = None
        self._has_lost_a_step = False

    @abstractmethod
    def _step_for(self, turn: int, active_slots: Array) -> Work:
        """Called when the turn's upload is queued, and its step is not yet."""

    def submit(self) -> None:
        turn, device, active = self._turn, self._device, np.flatnonzero(self.active)
        (pinned_in, pinned_out), (staged_in, staged_out) = self._pinned[turn], self._staged[turn]
        self._active_slots[: len(active)] = active
        pinned_in[:] = self._host[0]
        with self._on_device():
            device.enqueue(
                "upload", lambda: device.upload(staged_in, pinned_in), None, ("in", turn)
            )
            device.enqueue("compute", self._step_for(turn, active), ("in", turn), ("made", turn))
            device.enqueue(
                "download",
                lambda: device.download(pinned_out, staged_out),
                ("made", turn),
                ("out", turn),
            )
        self._in_flight.append(turn)
        self._turn ^= 1

    def collect(self) -> None:
        """A step that finished before a failure is still handed over, but none after a lost one."""
        turn = self._in_flight.popleft()
        with self._on_device(despite_failure=not self._has_lost_a_step):
            self._has_lost_a_step = True
            self._device.wait(("out", turn))
            self._has_lost_a_step = False
        self._host[1][:] = self._pinned[turn][1]

    def step(self) -> None:
        self.submit()
        self.collect()

    def _between_steps(self, work: Work) -> None:
        """For work on the state. It is done when this returns."""
        with self._on_device():
            self._device.enqueue("compute", work, None, "state")
            self._device.wait("state")

    @contextmanager
    def _on_device(self, despite_failure: bool = False) -> Iterator[None]:
        """After a failure, nobody knows how far the state has moved. So every later call fails."""
        if self._failure and not despite_failure:
            raise self._failure
        try:
            yield
        except HoplineError:  # a device's own refusal, which has the fix
            raise
        except Exception as error:  # the drivers' and torch's errors share no base
            self._failure = self._failure or RunError(
                f"{self._device.label} failed while running: {gpu.first_line(error)}.\n"
                "Run `hopline doctor`, and start again: with fewer streams if its memory was "
                "full, or on the native backend."
            )
            raise self._failure from error
