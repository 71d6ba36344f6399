"""Takes denormal numbers as zero, in one thread and for one call.

State that decays in silence reaches such numbers, and an x86 CPU is many times slower on them.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from hopline.backends.cpu.machine import MachineCode, host_target, object_code
from hopline.backends.cpu.module import FLUSH_DENORMALS

# MXCSR is x86's register of floating-point modes. This one is its default, with both denormal bits.
_FLUSHING_MXCSR = 0x1F80 | FLUSH_DENORMALS
_SWAP_MXCSR = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define void @step(ptr %value) nounwind {
  %place = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %before = load i32, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %value)
  store i32 %before, ptr %value
  ret void
}
"""


@functools.cache
def _swap() -> MachineCode:
    return MachineCode(object_code(_SWAP_MXCSR))


@contextmanager
def flushed() -> Iterator[None]:
    if not host_target().is_x86:
        yield
        return
    modes, swap = ctypes.byref(ctypes.c_uint32(_FLUSHING_MXCSR)), _swap().step_holding_gil
    swap(modes)
    try:
        yield
    finally:
        swap(modes)
