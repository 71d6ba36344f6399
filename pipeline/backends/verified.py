"""Remembers which backends have given a Program's offline output on this machine."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from collections.abc import Callable

from hopline import cache
from hopline.program.program import Program

_RUNTIMES = ("llvmlite", "onnxruntime", "onnxruntime-gpu")  # a new one may run a step otherwise


def once(program: Program, backend: str, slots: int, verify: Callable[[], object]) -> None:
    """Calls `verify`, unless that has passed before. It does so each time for an uncached one."""

    def passed() -> bytes:
        verify()
        return b""

    if program.key:
        where = (backend, slots, platform.node(), _runtime_versions())
        cache.cached(f"verified {program.key} {cache.code_digest()} {where}", passed)
    else:
        verify()


@functools.cache
def _runtime_versions() -> list[str]:
    found = (importlib.metadata.distributions(name=name) for name in _RUNTIMES)
    return [distribution.version for each in found for distribution in each]
