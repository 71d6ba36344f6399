"""OpenCL devices, through pyopencl: AMD's, Intel's and NVIDIA's GPUs, and CPUs with a driver."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from hopline import progress
from hopline.backends.gpu import dialects
from hopline.backends.gpu.kernel_executor import KernelDevice, Launcher
from hopline.backends.static_executor import QUEUES, Work
from hopline.codegen.gpu_passes import GpuTarget
from hopline.errors import HoplineError
from hopline.program.value import BYTE, Array

_DRIVERS_SHARED_BYTES = 1024  # of a block's shared memory, which some drivers keep for themselves


@functools.cache
def _drivers_process() -> int:
    return os.getpid()


def _require_drivers_process() -> None:
    """A forked process has none of the driver's threads, and would wait for them for ever."""
    if os.getpid() != _drivers_process():
        raise HoplineError(
            "OpenCL does not work in a process that was forked after its first use.\n"
            "Start processes with multiprocessing's spawn method."
        )


@functools.cache
def devices() -> list[cl.Device]:
    """In the order of their numbers: cards, then integrated GPUs, then all others."""
    found: list[cl.Device] = []
    try:
        for platform in cl.get_platforms():
            found += platform.get_devices()
    except cl.LogicError as error:
        if error.code != cl.status_code.PLATFORM_NOT_FOUND_KHR:
            raise
    return sorted(found, key=lambda x: (not x.type & cl.device_type.GPU, x.host_unified_memory))


def device_numbered(number: int) -> cl.Device:
    _require_drivers_process()
    if not (found := devices()):
        raise HoplineError(
            "the opencl backend cannot run: no OpenCL driver reports a device.\n"
            "Install your GPU's OpenCL driver, or use the auto backend."
        )
    if number >= len(found):
        listed = "; ".join(f"opencl:{index} is {x.name.strip()}" for index, x in enumerate(found))
        raise HoplineError(f"there is no OpenCL device {number}.\nChoose from these: {listed}.")
    return found[number]


def description(device: cl.Device) -> str:
    return f"{device.name.strip()}, {device.global_mem_size / 2**30:.0f} GiB"


def has_float64(device: cl.Device) -> bool:
    return "cl_khr_fp64" in device.extensions.split()


def target_of(device: cl.Device) -> GpuTarget:
    threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    shared_bytes = device.local_mem_size - _DRIVERS_SHARED_BYTES
    return GpuTarget.within(threads, shared_bytes, device.max_compute_units)


@functools.cache
def _context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


class OpenClDevice(KernelDevice[cl.Buffer]):
    """Each queue is a command queue."""

    def __init__(self, device: cl.Device) -> None:
        self.target, self._device, self._context = target_of(device), device, _context(device)
        # Two threads that start together may each make a context, and those share no memory.
        self.identity, self.label = self._context, f"the OpenCL device {device.name.strip()}"
        self._queues = {name: cl.CommandQueue(self._context) for name in QUEUES}
        self._queue = self._queues["compute"]  # that of the work which is being queued
        # pyopencl waits for a copy when its event is dropped, so all of a work's events are kept.
        self._events: dict[Hashable, list[cl.Event]] = {}
        self._queued: list[cl.Event] = []

    @contextmanager
    def building(self) -> Iterator[None]:
        yield
        self._queues["compute"].finish()

    def compile(self, text: str) -> cl.Program:
        """The driver caches what it has compiled, and pyopencl does so for those that do not."""
        progress.report("compiling OpenCL kernels")
        # A CPU's driver turns a whole kernel into one function, which takes minutes if it is long.
        is_cpu = not self._device.type & cl.device_type.GPU
        inlining = "__attribute__((noinline))" if is_cpu else ""
        options = ["-cl-std=CL1.2", "-cl-denorms-are-zero", "-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        source = f"#define INLINING {inlining}\n{dialects.OPENCL}\n{text}"
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program: cl.Program = cl.Program(self._context, source).build(options)
        return program

    def memory(self, size: int) -> cl.Buffer:
        """Filling it also makes the driver find the memory now, and not in the first hop."""
        memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1))
        self.enqueue("compute", lambda: self.clear(memory, 0, memory.size))
        return memory

    def host_memory(self, size: int) -> Array:
        pinned = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, size)
        both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(self._queue, pinned, both_ways, 0, (size,), BYTE)
        return np.asarray(mapped)

    def enqueue(
        self, queue: str, work: Work, after: Hashable = None, event: Hashable = None
    ) -> None:
        _require_drivers_process()
        self._queue, self._queued = self._queues[queue], []
        if after is not None:
            cl.enqueue_barrier(self._queue, self._events[after][-1:])
        work()
        self._events[event] = [*self._queued, cl.enqueue_marker(self._queue)]
        self._queue.flush()  # another queue may wait only for what has been sent to the device

    def wait(self, event: Hashable) -> None:
        self._events[event][-1].wait()

    def upload(self, memory: cl.Buffer, host: Array, start: int = 0) -> None:
        self._queued.append(
            cl.enqueue_copy(self._queue, memory, host, dst_offset=start, is_blocking=False)
        )

    def download(self, host: Array, memory: cl.Buffer, start: int = 0) -> None:
        self._queued.append(
            cl.enqueue_copy(self._queue, host, memory, src_offset=start, is_blocking=False)
        )

    def clear(self, memory: cl.Buffer, start: int, size: int) -> None:
        cl.enqueue_fill_buffer(self._queue, memory, np.zeros(1, BYTE), start, size)

    def launcher(
        self, module: Any, kernel: str, threads: int, memories: Sequence[cl.Buffer], turn: int
    ) -> Launcher:
        bound = cl.Kernel(module, kernel)
        for index, memory in enumerate(memories):
            bound.set_arg(index, memory)
        bound.set_arg(len(memories), np.int32(turn))

        def launch(slots: int, blocks: int, _kept_alive: object = memories) -> None:
            cl.enqueue_nd_range_kernel(self._queue, bound, (slots * threads, blocks), (threads, 1))

        return launch
