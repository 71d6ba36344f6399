"""This CPU as a target, object code from LLVM, and loading that code to run it."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from hopline import cache
from hopline.codegen.target import Target

_llvm_lock = threading.Lock()


@functools.cache
def host_target() -> Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = llvm.get_host_cpu_features().flatten()
    return Target.for_cpu(llvm.get_process_triple(), features, llvm.get_host_cpu_name())


def target_key(target: Target) -> str:
    """All that machine code depends on, besides its assembly."""
    return f"{target} {llvmlite.__version__}"


def target_machine(target: Target) -> Any:
    host_target()  # which initialises LLVM
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def object_code(assembly: str, target: Target | None = None) -> bytes:
    """For this CPU, unless another target is given."""
    target = target or host_target()

    def build() -> bytes:
        module = llvm.parse_assembly(assembly)
        module.verify()
        return bytes(target_machine(target).emit_object(module))

    with _llvm_lock:
        return cache.cached(f"{target_key(target)}\n{assembly}", build)


def linkable_object(modules: Sequence[str], target: Target) -> bytes:
    """One object file for a linker, which may put it into a program or a shared library.

    Each module may have a `step` of its own, since those stay inside the file.
    """

    def build() -> bytes:
        host_target()  # which initialises LLVM
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
        )
        whole = llvm.parse_assembly("")
        for assembly in modules:
            module = llvm.parse_assembly(assembly)
            for function in module.functions:
                if function.name == "step":
                    function.linkage = "internal"
            whole.link_in(module)
        whole.triple, whole.data_layout = target.triple, str(machine.target_data)
        whole.verify()
        return bytes(machine.emit_object(whole))

    with _llvm_lock:
        return cache.cached("\n".join([f"linkable {target_key(target)}", *modules]), build)


class MachineCode:
    """Object code that is loaded into this process. Its function `step` takes one address.

    `step` releases the GIL while it runs, and `step_holding_gil` does not.
    """

    def __init__(self, code: bytes) -> None:
        with _llvm_lock:
            self._code = code
            machine = target_machine(host_target())
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
            self._engine.finalize_object()
        self.address = address = self.address_of("step")
        self.step = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self.step_holding_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)

    def address_of(self, function: str) -> int:
        with _llvm_lock:
            return int(self._engine.get_function_address(function))
