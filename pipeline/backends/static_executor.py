"""A step over buffers at fixed addresses. It is the same code on a CPU and on a GPU."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hopline.backends.executor import Executor
from hopline.backends.torch_step import TorchStep, torch_dtype
from hopline.program.program import Program
from hopline.program.value import BOOL, Array, DType, Shape
from hopline.threads import one_thread

Work = Callable[[], object]
_ALIGNMENT = 256
_MOST_SIZES = 4


class Device:
    """Where a `StaticExecutor` runs its work, through three queues: upload, compute and download.

    This one is the CPU, where work is done as it is queued.
    """

    name, depth = "cpu", 1

    @contextmanager
    def building(self) -> Iterator[None]:
        """An executor is made inside this, and `capture` and `wait_for_all` are called only here.

        The caller's modes must not reach it: buffers made in inference mode cannot be written
        outside it, and autocast would lower the precision.
        """
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.name, enabled=False):
            yield

    def host_memory(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def enqueue(
        self, queue: str, work: Work, after: Hashable = None, event: Hashable = None
    ) -> None:
        """`work` waits for the event `after`, and for all that is before it in its queue."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False), one_thread():
            work()

    def wait(self, event: Hashable) -> None:
        """Returns once the work that was last queued with `event` is done."""

    def wait_for_all(self) -> None:
        """Also for work outside the queues, such as filling new buffers."""

    def capture(self, work: Work) -> Work:
        """It may run `work` a few times first."""
        return work


class _Packing:
    """Arrays side by side in one block of bytes, so that one transfer moves them all."""

    def __init__(self, kinds: Sequence[tuple[Shape, DType]]) -> None:
        self._places, self.size = [], 0
        for shape, dtype in kinds:
            count = math.prod(shape) * dtype.itemsize
            self._places.append((slice(self.size, self.size + count), torch_dtype(dtype), shape))
            self.size += -(-count // _ALIGNMENT) * _ALIGNMENT

    def views(self, block: Tensor) -> list[Tensor]:
        return [block[span].view(dtype).view(shape) for span, dtype, shape in self._places]


class StaticExecutor(Executor):
    """An executor whose buffers never move, so that a GPU can replay a captured step.

    There are two sets of buffers, so one hop's transfers can overlap another's compute.
    A pool fills its lowest slots first, so there are also steps over only the first few.
    """

    def __init__(self, program: Program, slots: int, device: Device) -> None:
        self.program, self.slots, self.depth, self._device = program, slots, device.depth, device
        given = [((), BOOL), *((x.shape, x.dtype) for x in program.inputs.values())]
        made = [(y.shape, y.dtype) for y in program.outputs]
        packings = [_Packing([((slots, *s), dtype) for s, dtype in side]) for side in (given, made)]
        blocks = [torch.zeros(packing.size, dtype=torch.uint8) for packing in packings]
        self.active, *inputs = (x.numpy() for x in packings[0].views(blocks[0]))
        self.inputs = dict(zip(program.inputs, inputs, strict=True))
        self.outputs = [y.numpy() for y in packings[1].views(blocks[1])]
        self.active[:] = True
        # Below, [turn] picks one of the two sets, and then [0] its inputs or [1] its outputs.
        self._host = [block.numpy() for block in blocks]
        self._pinned = [[device.host_memory(p.size) for p in packings] for _ in range(2)]
        self._staged = [[self._zeros((p.size,), torch.uint8) for p in packings] for _ in range(2)]
        self._buffers = [
            [packing.views(block) for packing, block in zip(packings, staged, strict=True)]
            for staged in self._staged
        ]
        self._states = [self._new_state()] * 2  # what each turn reads
        self._turn, self._in_flight = 0, deque[int]()
        self._steps: dict[int, list[Work]] = {}

    def _zeros(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device.name)

    def _new_state(self) -> dict[str, Tensor]:
        return {
            name: self._zeros((self.slots, *shape), torch_dtype(dtype))
            for name, (shape, dtype) in self.program.state.items()
        }

    def submit(self) -> None:
        turn, device = self._turn, self._device
        (pinned_in, pinned_out), (staged_in, staged_out) = self._pinned[turn], self._staged[turn]
        used = self.slots - int(self.active[::-1].argmax())  # up to the last active slot
        step = self._steps[min(size for size in self._steps if size >= used)][turn]
        pinned_in.numpy()[:] = self._host[0]
        device.enqueue("upload", lambda: staged_in.copy_(pinned_in, True), None, ("in", turn))
        self._before_step(turn)
        device.enqueue("compute", step, ("in", turn), ("made", turn))
        device.enqueue(
            "download", lambda: pinned_out.copy_(staged_out, True), ("made", turn), ("out", turn)
        )
        self._in_flight.append(turn)
        self._turn ^= 1

    def _before_step(self, turn: int) -> None:
        """Called when the turn's upload is queued, and its step is not yet."""

    def collect(self) -> None:
        turn = self._in_flight.popleft()
        self._device.wait(("out", turn))
        self._host[1][:] = self._pinned[turn][1].numpy()

    def step(self) -> None:
        self.submit()
        self.collect()

    def _between_steps(self, work: Callable[[dict[str, Tensor]], None]) -> None:
        self._device.enqueue("compute", lambda: work(self._states[self._turn]), None, "state")
        self._device.wait("state")

    def read_state(self, slot: int) -> dict[str, Array]:
        found: dict[str, Array] = {}

        def read(state: dict[str, Tensor]) -> None:
            for name, piece in state.items():
                found[name] = np.array(piece[slot].cpu().numpy())

        self._between_steps(read)
        return found

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        def write(kept: dict[str, Tensor]) -> None:
            for name, piece in kept.items():
                piece[slot].copy_(torch.tensor(state[name]))

        self._between_steps(write)

    def reset(self, slot: int) -> None:
        def clear(state: dict[str, Tensor]) -> None:
            for piece in state.values():
                piece[slot].zero_()

        self._between_steps(clear)


class TorchExecutor(StaticExecutor):
    """The `torch` and `cuda` backends. They differ only in their `Device`."""

    def __init__(
        self, program: Program, slots: int, device: Device, options: Sequence[str] = ()
    ) -> None:
        """`options` may hold fp16 or bf16, and compile."""
        with device.building():
            super().__init__(program, slots, device)
            step = TorchStep(program, slots, device.name, options)
            # On a GPU, or once torch has compiled it, Python does not see the parts of a step.
            if device.name == "cpu" and "compile" not in options:
                self.stopwatch = step.stopwatch
            self._capture_steps(step, "compile" in options)

    def _capture_steps(self, step: TorchStep, fuses: bool) -> None:
        # Compiling takes long, so it is done for one size alone.
        sizes = {max(self.slots // 4**power, 1) for power in range(1 if fuses else _MOST_SIZES)}
        for size in sorted(sizes, reverse=True):
            state = [piece[:size] for piece in self._states[0].values()]
            sets = [[[x[:size] for x in side] for side in both] for both in self._buffers]
            compute = step.fused(sets[0][0] + state) if fuses else step
            # No slot is active in the staged buffers yet, so warming up leaves the state as it is.
            self._steps[size] = [
                self._device.capture(functools.partial(_advance, compute, inputs, outputs, state))
                for inputs, outputs in sets
            ]


def _advance(
    compute: Callable[..., list[Tensor]],
    inputs: list[Tensor],
    outputs: list[Tensor],
    state: list[Tensor],
) -> None:
    for buffer, result in zip(outputs + state, compute(*inputs, *state), strict=True):
        buffer.copy_(result)
