"""Compiles generated C for an NVIDIA card. NVRTC needs neither nvcc nor a card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from hopline import cache, progress
from hopline.backends.gpu import dialects

# Denormal numbers count as zero, as they do on the CPU.
_OPTIONS = ("--fmad=false", "--ftz=true", "--disable-warnings", "--ptxas-options=--verbose")


class Compiled(NamedTuple):
    """A cubin or PTX for the driver to load, and what NVRTC said about it."""

    image: bytes
    log: str  # with each kernel's registers, spills and shared memory


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else results


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def architecture_for(capability: int) -> str | None:
    """`capability` is 90 for 9.0. None if the card is too old for this NVRTC.

    A card that is newer than NVRTC gets the newest PTX, which its driver then translates.
    """
    known = _call(nvrtc.nvrtcGetSupportedArchs)
    if capability in known:
        return f"sm_{capability}"
    older = [each for each in known if each < capability]
    return f"compute_{max(older)}" if older else None


def compiled(text: str, architecture: str) -> Compiled:
    progress.report("compiling CUDA kernels")
    source = f"{dialects.CUDA}\n{text}".encode()
    program = _call(nvrtc.nvrtcCreateProgram, source, b"hopline.cu", 0, [], [])

    def read(size_of: Callable[..., Any], fill: Callable[..., Any]) -> bytes:
        content = bytearray(_call(size_of, program))
        _call(fill, program, content)
        return bytes(content)

    try:
        options = [each.encode() for each in (f"--gpu-architecture={architecture}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC gave {status.name}: {log}")
        if architecture.startswith("sm_"):
            return Compiled(read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
        return Compiled(read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def image(text: str, architecture: str) -> bytes:
    """What the driver loads. It is cached by the text, so other weights need no compiling."""
    key = f"nvrtc {version()} {architecture} {_OPTIONS} {dialects.CUDA} {text}"
    return cache.cached(key, lambda: compiled(text, architecture).image)
