"""An NVIDIA card that runs generated kernels, through CUDA's driver API. It needs no torch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver

from hopline.backends.gpu import captures, nvrtc
from hopline.backends.gpu.kernel_executor import KernelDevice, Launcher
from hopline.backends.static_executor import QUEUES, Work
from hopline.codegen.gpu_passes import GpuTarget
from hopline.program.value import Array

T = TypeVar("T")


class DriverError(Exception):
    """A call to the driver has failed."""


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function.__name__} gave {status.name}")
    return results[0] if results else None


@dataclass(frozen=True)
class _Card:
    """What all the `CudaDevice`s on one card share."""

    device: Any
    capability: int
    target: GpuTarget

    @functools.cached_property
    def context(self) -> Any:
        """The primary one, which torch uses too. It is kept until the process ends."""
        return _call(driver.cuDevicePrimaryCtxRetain, self.device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Any thread may step a stream, and it keeps the card that it had chosen for itself."""
        _call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def freeing(self, owner: T, free: Callable[..., Any], handle: object) -> T:
        """Calls `free(handle)` once `owner` is gone, and nothing that is queued can use it."""

        def release() -> None:
            with suppress(DriverError), self.current():  # a lost card has nothing left to free
                _call(driver.cuCtxSynchronize)
                _call(free, handle)

        captures.release_after(owner, release)
        return owner


@functools.cache
def _card(index: int) -> _Card:
    _call(driver.cuInit, 0)
    device = _call(driver.cuDeviceGet, index)

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, which, device))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    limits = ("MAX_THREADS_PER_BLOCK", "MAX_SHARED_MEMORY_PER_BLOCK", "MULTIPROCESSOR_COUNT")
    return _Card(device, capability, GpuTarget.within(*map(attribute, limits)))


def why_unusable(index: int) -> str | None:
    """For a card that the driver reports. Raises if NVRTC's library is missing."""
    capability, (major, _) = _card(index).capability, nvrtc.version()
    if (newest := _call(driver.cuDriverGetVersion) // 1000) < major:
        return f"NVRTC {major} needs a newer driver than this one, which is for CUDA {newest}"
    if not nvrtc.architecture_for(capability):
        return f"NVRTC {major} has no code for a card of compute capability {capability / 10}"
    return None


@dataclass(eq=False)
class _Owned:
    """What the driver has made. It is freed with this object."""

    handle: Any


class CudaDevice(KernelDevice[_Owned]):
    """Each queue is a stream."""

    def __init__(self, index: int) -> None:
        self._card = _card(index)
        self.identity, self.label, self.target = index, f"CUDA device {index}", self._card.target
        # The default stream, which the user's own work may keep busy, must not hold these up.
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        with self._card.current():
            self._streams = {
                name: self._made(driver.cuStreamCreate, driver.cuStreamDestroy, flags)
                for name in QUEUES
            }
        self._stream = self._streams["compute"].handle  # that of the work which is being queued
        self._events: dict[Hashable, _Owned] = {}

    def _made(
        self, make: Callable[..., Any], free: Callable[..., Any], *arguments: object
    ) -> _Owned:
        handle = _call(make, *arguments)
        return self._card.freeing(_Owned(handle), free, handle)

    @contextmanager
    def building(self) -> Iterator[None]:
        with captures.exclusive(), self._card.current():
            yield
            _call(driver.cuStreamSynchronize, self._streams["compute"].handle)

    def compile(self, text: str) -> _Owned:
        architecture = nvrtc.architecture_for(self._card.capability)
        assert architecture
        image = nvrtc.image(text, architecture)
        with self.building():
            return self._made(driver.cuModuleLoadData, driver.cuModuleUnload, image)

    def memory(self, size: int) -> _Owned:
        size = max(size, 1)  # the driver refuses 0
        memory = self._made(driver.cuMemAlloc, driver.cuMemFree, size)
        self.enqueue("compute", lambda: self.clear(memory, 0, size))
        return memory

    def host_memory(self, size: int) -> Array:
        address = _call(driver.cuMemHostAlloc, size, 0)
        pinned = (ctypes.c_uint8 * size).from_address(address)
        return np.ctypeslib.as_array(self._card.freeing(pinned, driver.cuMemFreeHost, address))

    def enqueue(
        self, queue: str, work: Work, after: Hashable = None, event: Hashable = None
    ) -> None:
        self._stream = self._streams[queue].handle
        with self._card.current():
            if event not in self._events:
                flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
                self._events[event] = self._made(driver.cuEventCreate, driver.cuEventDestroy, flags)
            if after is not None:
                _call(driver.cuStreamWaitEvent, self._stream, self._events[after].handle, 0)
            work()
            _call(driver.cuEventRecord, self._events[event].handle, self._stream)

    def wait(self, event: Hashable) -> None:
        with self._card.current():
            _call(driver.cuEventSynchronize, self._events[event].handle)

    def upload(self, memory: _Owned, host: Array, start: int = 0) -> None:
        place = int(memory.handle) + start
        _call(driver.cuMemcpyHtoDAsync, place, host.ctypes.data, host.size, self._stream)

    def download(self, host: Array, memory: _Owned, start: int = 0) -> None:
        place = int(memory.handle) + start
        _call(driver.cuMemcpyDtoHAsync, host.ctypes.data, place, host.size, self._stream)

    def clear(self, memory: _Owned, start: int, size: int) -> None:
        _call(driver.cuMemsetD8Async, int(memory.handle) + start, 0, size, self._stream)

    def launcher(
        self, module: _Owned, kernel: str, threads: int, memories: Sequence[_Owned], turn: int
    ) -> Launcher:
        function = _call(driver.cuModuleGetFunction, module.handle, kernel.encode())
        # The driver takes the address of a list of the arguments' addresses.
        values = [*(ctypes.c_uint64(int(x.handle)) for x in memories), ctypes.c_int(turn)]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

        def launch(slots: int, blocks: int, _kept_alive: object = (values, memories)) -> None:
            shape = (slots, blocks, 1, threads, 1, 1)
            _call(
                driver.cuLaunchKernel,
                function,
                *shape,
                0,
                self._stream,
                ctypes.addressof(addresses),
                0,
            )

        return launch
