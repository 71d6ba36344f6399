"""The step on torch. It is the same code on the CPU, and on a GPU under a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hopline.backends.static_executor import Device, Packing, StaticExecutor, Work
from hopline.backends.torch_state import torch_dtype
from hopline.backends.torch_step import TorchStep
from hopline.program.program import Program
from hopline.program.value import Array
from hopline.threads import one_thread

_MOST_SIZES = 4


class TorchDevice(Device[Tensor]):
    """A device whose memory is tensors. This one is the CPU, where work is done as it is queued."""

    label, depth = "torch", 1
    torch_device = torch.device("cpu")

    @contextmanager
    def building(self) -> Iterator[None]:
        """`capture` and `wait_for_all` are called only here too.

        The caller's modes must not reach it: buffers made in inference mode cannot be written
        outside it, and autocast would lower the precision.
        """
        exactly = torch.autocast(self.torch_device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), exactly:
            yield

    def memory(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.torch_device)

    def host_memory(self, size: int) -> Array:
        return np.zeros(size, np.uint8)

    def enqueue(
        self, queue: str, work: Work, after: Hashable = None, event: Hashable = None
    ) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), one_thread():
            work()

    def wait(self, event: Hashable) -> None:
        pass

    def upload(self, memory: Tensor, host: Array, start: int = 0) -> None:
        memory[start : start + host.size].copy_(torch.from_numpy(host), non_blocking=True)

    def download(self, host: Array, memory: Tensor, start: int = 0) -> None:
        torch.from_numpy(host).copy_(memory[start : start + host.size], non_blocking=True)

    def wait_for_all(self) -> None:
        """Also for work outside the queues, such as filling new buffers."""

    def capture(self, work: Work) -> Work:
        """It may run `work` a few times first."""
        return work


def tensors_in(packing: Packing, block: Tensor) -> list[Tensor]:
    return [
        block[span].view(torch_dtype(dtype)).view(shape) for span, dtype, shape in packing.arrays
    ]


class TorchExecutor(StaticExecutor[Tensor]):
    """The `torch` backend, and `cuda+graph`. They differ only in their device.

    A captured step has a fixed number of slots. A pool fills its lowest slots first, so there are
    also steps over only the first few.
    """

    def __init__(
        self, program: Program, slots: int, device: TorchDevice, options: Sequence[str] = ()
    ) -> None:
        """`options` may hold fp16 or bf16, and compile."""
        with device.building():
            super().__init__(program, slots, device)
            self._step = step = TorchStep(program, slots, device.torch_device, options)
            self._state = step.state.zeros(slots)
            # On a GPU, or once torch has compiled it, Python does not see the parts of a step.
            if device.torch_device.type == "cpu" and "compile" not in options:
                self.stopwatch = step.stopwatch
            # Compiling takes long, so it is done for one size alone.
            powers = range(1 if "compile" in options else _MOST_SIZES)
            sizes = sorted({max(slots // 4**power, 1) for power in powers}, reverse=True)
            self._steps = {
                size: self._captured(device, size, "compile" in options) for size in sizes
            }

    def _captured(self, device: TorchDevice, size: int, fuses: bool) -> list[Work]:
        """The step over the first `size` slots, captured for each of the two sets of buffers."""
        sets = []
        for given, made in self._staged:
            ports = [*tensors_in(self._given, given)[1:], *tensors_in(self._made, made)]
            sets.append([x[:size] for x in (*ports, *self._state)])
        compute = self._step.fused(sets[0]) if fuses else self._step
        # No slot is active in the staged buffers yet, so warming up leaves the state as it is.
        return [device.capture(functools.partial(compute, *tensors)) for tensors in sets]

    def _step_for(self, turn: int, active_slots: Array) -> Work:
        used = active_slots[-1] + 1 if len(active_slots) else 0
        return self._steps[min(size for size in self._steps if size >= used)][turn]

    def read_state(self, slot: int) -> dict[str, Array]:
        rows: list[Array] = []
        self._between_steps(
            lambda: rows.extend(np.array(x[slot].cpu().numpy()) for x in self._state)
        )
        return self._step.state.unpacked(rows)

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        pairs = list(zip(self._state, self._step.state.packed(state), strict=True))
        self._between_steps(lambda: [kept[slot].copy_(torch.tensor(row)) for kept, row in pairs])

    def reset(self, slot: int) -> None:
        self._between_steps(lambda: [kept[slot].zero_() for kept in self._state])
