"""Runs a Program as generated kernels, on a CUDA or an OpenCL device."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from hopline.backends.gpu.generated import Generated, generate
from hopline.backends.gpu.module import kernel_name
from hopline.backends.static_executor import Device, Memory, StaticExecutor, Work
from hopline.codegen.gpu_passes import GpuTarget
from hopline.program.program import Program
from hopline.program.value import INT, Array

Launcher: TypeAlias = Callable[[int, int], None]
"""For queued work: launches its kernel for so many slots, with so many blocks for each."""


class KernelDevice(Device[Memory]):
    """A device that also compiles and launches generated kernels."""

    identity: Hashable
    """Equal for two that can use each other's memory and modules."""
    target: GpuTarget

    @abstractmethod
    def compile(self, text: str) -> Any:
        """A module with the kernels of this text. It is called outside `building`."""

    @abstractmethod
    def launcher(
        self, module: Any, kernel: str, threads: int, memories: Sequence[Memory], turn: int
    ) -> Launcher: ...

    @abstractmethod
    def clear(self, memory: Memory, start: int, size: int) -> None:
        """For queued work: zeroes so many bytes."""

    def holding(self, content: Array) -> Memory:
        """New memory, with these bytes."""
        memory = self.memory(content.size)
        if content.size:
            self.enqueue("compute", lambda: self.upload(memory, content), None, "filled")
            self.wait("filled")
        return memory


@dataclass(frozen=True)
class _Loaded:
    """What all the executors of one Program on one device share."""

    generated: Generated
    module: Any
    weights: Any


_loaded: weakref.WeakKeyDictionary[Program, weakref.WeakValueDictionary[Hashable, _Loaded]]
_loaded = weakref.WeakKeyDictionary()


def _load(program: Program, device: KernelDevice[Any]) -> _Loaded:
    """The device's memory is free again when the last of those executors ends."""
    on_devices = _loaded.setdefault(program, weakref.WeakValueDictionary())
    if (loaded := on_devices.get((device.identity, device.target))) is None:
        generated = generate(program, device.target)
        module = device.compile(generated.text)
        with device.building():
            loaded = _Loaded(generated, module, device.holding(generated.weights))
        on_devices[device.identity, device.target] = loaded
    return loaded


class KernelExecutor(StaticExecutor[Memory]):
    """The `opencl` backend, and `cuda+kernels`. State stays on the device, and changes in place."""

    def __init__(self, program: Program, slots: int, device: KernelDevice[Memory]) -> None:
        self._loaded = loaded = _load(program, device)
        self._kernel_device, generated = device, loaded.generated
        with device.building():
            super().__init__(program, slots, device)
            ports = [*self._given.arrays[2:], *self._made.arrays]
            starts = np.array([span.start for span, _, _ in ports], INT).view(np.uint8)
            self._state = device.memory(slots * generated.state_bytes)
            scratch = device.memory(slots * generated.scratch_bytes)
            common = [device.holding(starts), self._state, scratch, loaded.weights]
            self._launchers = [self._launchers_over([*staged, *common]) for staged in self._staged]
        # A driver may leave part of its compiling for the first launch, which must not be live.
        self.active[1:] = False
        self.step()
        self.reset(0)
        self.active[:] = True

    def _launchers_over(self, memories: list[Memory]) -> list[tuple[Launcher, int]]:
        module, generated = self._loaded.module, self._loaded.generated
        launcher, threads = self._kernel_device.launcher, generated.block_threads
        return [
            (launcher(module, kernel_name(kernel), threads, memories, turn), blocks)
            for kernel, blocks, turn in generated.launches
        ]

    def _step_for(self, turn: int, active_slots: Array) -> Work:
        def launch_all() -> None:
            if len(active_slots):
                for launch, blocks in self._launchers[turn]:
                    launch(len(active_slots), blocks)

        return launch_all

    def read_state(self, slot: int) -> dict[str, Array]:
        row = np.zeros(self._loaded.generated.state_bytes, np.uint8)
        if row.size:
            self._between_steps(lambda: self._device.download(row, self._state, slot * row.size))
        return self._loaded.generated.state.read(row)

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        row = np.zeros(self._loaded.generated.state_bytes, np.uint8)
        self._loaded.generated.state.write(row, state)
        if row.size:
            self._between_steps(lambda: self._device.upload(self._state, row, slot * row.size))

    def reset(self, slot: int) -> None:
        if size := self._loaded.generated.state_bytes:
            self._between_steps(lambda: self._kernel_device.clear(self._state, slot * size, size))
