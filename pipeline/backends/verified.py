"""Remembers which backends have given a Program's offline output on this machine."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from collections.abc import Callable

from hopline import cache, gpu
from hopline.program.program import Program

_RUNTIMES = ("llvmlite", "onnxruntime", "onnxruntime-gpu")  # a new one may compute differently


def once(program: Program, backend: str, slots: int, verify: Callable[[], object]) -> None:
    """Calls `verify`, unless it has passed here before. A Program without a key is always checked.

    `backend` may name several, for a check that covers them together.
    """

    def passed() -> bytes:
        verify()
        return b""

    if program.key:
        where = (backend, slots, platform.node(), _hardware(backend), _runtime_versions())
        cache.cached(f"verified {program.key} {cache.code_digest()} {where}", passed)
    else:
        verify()


def _hardware(backend: str) -> list[object]:
    """A machine keeps its name when it gets another processor, card or driver."""
    found: list[object] = []
    if "native" in backend:
        from hopline.backends.cpu.machine import host_target

        found.append(host_target())
    if "cuda" in backend:
        found.append(gpu.identity())
    if "opencl" in backend:
        from hopline.backends.gpu import opencl

        found += [(device.name, device.driver_version) for device in opencl.devices()]
    return found


@functools.cache
def _runtime_versions() -> list[str]:
    found = (importlib.metadata.distributions(name=name) for name in _RUNTIMES)
    return [distribution.version for each in found for distribution in each]
