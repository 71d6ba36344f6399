"""What a runner knows about one stream, apart from the state that the executor keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hopline.backends.executor import Executor
from hopline.program.length import UNKNOWN_END
from hopline.program.streaming import Port, StreamingProgram
from hopline.program.value import Shape
from hopline.runtime.crossfade import Crossfade
from hopline.runtime.queue import StepQueue
from hopline.runtime.queue_bank import QueueBank
from hopline.runtime.ramp import Ramp


def frame_of(port: Port) -> Shape:
    """The shape of one step."""
    return tuple(size for axis, size in enumerate(port.shape) if axis != port.axis)


def _queue(port: Port) -> StepQueue:
    return StepQueue(frame_of(port), port.dtype)


def warm_up(streaming: StreamingProgram) -> int:
    """The units, in whole hops, after which the delay of every output has passed."""
    hops = (math.ceil(port.delay / port.steps) for port in streaming.outputs)
    return max(0, *hops) * streaming.hop


class SlotState:
    """One stream's queues and position. Put steps into `inputs`, and take them from `outputs`.

    Positions count units, as `StreamingProgram` does.
    """

    def __init__(
        self,
        streaming: StreamingProgram,
        slot: int,
        seed: int,
        ramps: dict[str, Ramp],
        banks: Sequence[QueueBank] = (),
    ) -> None:
        """`banks` has one for each input, if the queues are to lie beside other slots'."""
        self.slot, self.seed, self.ramps = slot, seed, ramps
        self.inputs = [bank.open(slot) for bank in banks] or [*map(_queue, streaming.inputs)]
        self.outputs = [_queue(port) for port in streaming.outputs]
        self.done = -streaming.preroll * streaming.hop
        """How far it has been stepped. The hops that run before the signal count as negative."""
        self.end: int | None = None
        """The signal's length, once that is known."""
        self.origin = 0
        """Where the model last started. It restarts if its state becomes non-finite."""
        self.crossfade: Crossfade | None = None
        """While it changes from one form of its Program to another."""
        self.bad_values = 0

    def write_to(self, executor: Executor) -> None:
        """Give the executor the inputs that stay the same from hop to hop."""
        end = UNKNOWN_END if self.end is None else max(self.end - self.origin, 0)
        executor.inputs["seed"][self.slot] = self.seed
        executor.inputs["end"][self.slot] = end
        for ramp in self.ramps.values():
            ramp.forget_buffer()
