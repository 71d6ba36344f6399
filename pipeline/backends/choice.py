"""Picks the backend for a Program, says why, and starts it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from hopline import gpu
from hopline.backends import gpu_trial
from hopline.backends.executor import Executor
from hopline.errors import HoplineError, HoplineWarning, suggest
from hopline.extras import require_extra
from hopline.program.program import Program
from hopline.program.streaming import StreamingProgram

BACKENDS = ("auto", "native", "onnx", "onnx-cuda", "torch", "cuda")
HALF_PRECISIONS = ("fp16", "bf16")
LOW_PRECISIONS = (*HALF_PRECISIONS, "int8")
_OPTIONS = (*LOW_PRECISIONS, "compile")
_OPTIONS_OF = {
    "native": ("fp16", "int8"),
    "torch": (*HALF_PRECISIONS, "compile"),
    "cuda": (*HALF_PRECISIONS, "compile"),
}


@dataclass(frozen=True)
class Choice:
    """A backend's name with its options, and the reason for it that `hopline plan` shows."""

    name: str
    why: str
    is_fallback: bool = False
    may_take_cpu: bool = False
    """Whether this is a GPU that `auto` picked, so that the CPU will do if it fails."""


def parse(backend: str) -> tuple[str, list[str]]:
    """`cuda+fp16+compile` is a backend with two options."""
    name, *options = backend.lower().split("+")
    if name not in BACKENDS:
        raise HoplineError(f"there is no backend '{name}'.\n{suggest(name, BACKENDS)}")
    for option in options:
        if option not in _OPTIONS:
            raise HoplineError(f"a backend has no option '{option}'.\n{suggest(option, _OPTIONS)}")
    precisions = {option for option in options if option in LOW_PRECISIONS}
    if len(precisions) > 1 or any(option not in _OPTIONS_OF.get(name, ()) for option in options):
        raise HoplineError(
            f"there is no backend '{backend}'.\n"
            "Give cuda or torch, with +fp16 or +bf16, and +compile; or native, with +fp16 or +int8."
        )
    return name, options


def precision_of(backend: str) -> str:
    """One of `LOW_PRECISIONS`, or fp32."""
    return next((option for option in parse(backend)[1] if option in LOW_PRECISIONS), "fp32")


def require_usable(backend: str) -> None:
    name = parse(backend)[0]
    if name.endswith("cuda") and (reason := gpu.why_unusable()):
        raise HoplineError(f"the {name} backend cannot run: {reason}.\nUse the auto backend.")


def warn_of_unused_threads(backend: str, threads: int | None) -> None:
    if threads and threads > 1 and parse(backend)[0] in ("torch", "onnx"):
        message = f"the {backend} backend runs on one thread. Only native takes {threads}"
        warnings.warn(message, HoplineWarning, stacklevel=3)


def choose(backend: str, streaming: StreamingProgram, slots: int = 1) -> Choice:
    require_usable(backend)
    program = streaming.program
    if program.torch_only and parse(backend)[0] != "torch":
        return Choice("torch", f"only torch has {', '.join(program.torch_only)}", is_fallback=True)
    if backend.lower() != "auto":
        return Choice(backend.lower(), "asked for")
    verdict = gpu_trial.verdict(streaming, slots, start)
    if verdict.takes_gpu:
        return Choice("cuda", verdict.why, may_take_cpu=True)
    return Choice("native", verdict.why)


def start_chosen(
    chosen: Choice,
    program: Program,
    slots: int = 1,
    verify: Callable[[str, Executor], object] = lambda backend, executor: None,
) -> tuple[Choice, Executor]:
    """The backend that really runs, and its executor. `verify` raises if that gives a wrong output.

    A card that passed its trial may be full by now, or wrong at another hop.
    """
    try:
        executor = start(chosen.name, program, slots)
        verify(chosen.name, executor)
        return chosen, executor
    except HoplineError as error:
        if not chosen.may_take_cpu:
            raise
        why = gpu.first_line(error)
    warnings.warn(f"{why}, so this runs on the CPU", HoplineWarning, stacklevel=2)
    return start_chosen(Choice("native", why), program, slots, verify)


def start(backend: str, program: Program, slots: int = 1) -> Executor:
    name, options = parse(backend)
    if name == "native":
        from hopline.backends.cpu.executor import CpuExecutor

        return CpuExecutor(program, slots, precision=precision_of(backend))
    if name == "onnx":
        from hopline.backends.onnx_backend import OnnxExecutor

        require_extra("onnx", "the onnx backend", "onnxruntime")
        return OnnxExecutor(program, slots)
    if name == "torch":
        from hopline.backends.static_executor import Device, TorchExecutor

        return TorchExecutor(program, slots, Device(), options)
    require_usable(backend)
    try:
        return _start_on_gpu(name, program, slots, options)
    except HoplineError:
        raise
    except Exception as error:  # such as too little memory; torch's errors share no base
        raise HoplineError(
            f"the {name} backend failed to start: {gpu.first_line(error)}.\n"
            "Run `hopline doctor`, or use the native backend."
        ) from error


def _start_on_gpu(name: str, program: Program, slots: int, options: list[str]) -> Executor:
    from hopline.backends.cuda_device import CudaDevice
    from hopline.backends.static_executor import TorchExecutor

    device = CudaDevice()
    if name == "cuda":
        return TorchExecutor(program, slots, device, options)
    from hopline.backends.onnx_static import OnnxStaticExecutor

    return OnnxStaticExecutor(program, slots, device, device.streams["compute"].cuda_stream)
