"""This CPU, and the object code that LLVM makes for it."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from hopline import cache
from hopline.backends.cpu.tiling import Target

_llvm_lock = threading.Lock()


@functools.cache
def _host() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )


def is_x86() -> bool:
    return _host()[0].startswith("x86_64")


def host_target() -> Target:
    features = _host()[2].split(",")
    if "+avx512f" in features:
        return Target(lanes=16, registers=32)
    if "+avx" in features:
        return Target(lanes=8, registers=16)
    return Target(lanes=4, registers=16 if is_x86() else 32)


def _target_machine() -> Any:
    triple, cpu, features = _host()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def host_key() -> str:
    return f"{_host()} {llvmlite.__version__}"


def object_code(assembly: str) -> bytes:
    def build() -> bytes:
        module = llvm.parse_assembly(assembly)
        module.verify()
        return bytes(_target_machine().emit_object(module))

    with _llvm_lock:
        return cache.cached(f"{host_key()}\n{assembly}", build)


class MachineCode:
    """`step` takes the address of its table, and runs without the GIL."""

    def __init__(self, code: bytes) -> None:
        with _llvm_lock:
            self._code = code
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
            self._engine.finalize_object()
            self.address = address = self._engine.get_function_address("step")
        self.step = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self.step_holding_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)
