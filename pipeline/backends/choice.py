"""Picks the backend for a Program, says why, and starts it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hopline.backends.executor import Executor
from hopline.errors import HoplineError, suggest
from hopline.program.program import Program

BACKENDS = ("auto", "native", "onnx", "onnx-cuda", "torch", "cuda")
HALF_PRECISIONS = ("fp16", "bf16")
LOW_PRECISIONS = (*HALF_PRECISIONS, "int8")
_OPTIONS = (*LOW_PRECISIONS, "compile")
_TAKEN = {"native": ("fp16", "int8")} | dict.fromkeys(
    ("cuda", "torch"), (*HALF_PRECISIONS, "compile")
)
# About 2 ms of one core. Under it, a launch and two transfers would eat most of a GPU's gain.
_GPU_WORTH_MULTIPLY_ADDS = 50_000_000


@dataclass(frozen=True)
class Choice:
    name: str
    why: str
    is_fallback: bool = False


def parse(backend: str) -> tuple[str, list[str]]:
    """`cuda+fp16+compile` is a backend with two options."""
    name, *options = backend.lower().split("+")
    if name not in BACKENDS:
        raise HoplineError(f"there is no backend '{name}'.\n{suggest(name, BACKENDS)}")
    for option in (option for option in options if option not in _OPTIONS):
        raise HoplineError(f"a backend has no option '{option}'.\n{suggest(option, _OPTIONS)}")
    if not set(options) <= set(_TAKEN.get(name, ())) or len({*options} & {*LOW_PRECISIONS}) > 1:
        raise HoplineError(
            f"there is no backend '{backend}'.\n"
            "Give cuda or torch, with +fp16 or +bf16, and +compile; or native, with +fp16 or +int8."
        )
    return name, options


def _why_no_gpu() -> str | None:
    from hopline.backends.cuda_device import why_unusable

    return why_unusable()


def require_usable(backend: str) -> None:
    name = parse(backend)[0]
    if name.endswith("cuda") and (reason := _why_no_gpu()):
        raise HoplineError(f"the {name} backend cannot run: {reason}.\nUse the auto backend.")


def choose(backend: str, program: Program, slots: int = 1) -> Choice:
    require_usable(backend)
    if program.torch_only and parse(backend)[0] != "torch":
        return Choice("torch", f"only torch has {', '.join(program.torch_only)}", is_fallback=True)
    if backend.lower() != "auto":
        return Choice(backend.lower(), "asked for")
    work = program.multiply_adds * slots
    size = f"{work:,} multiply-adds a hop"
    if work < _GPU_WORTH_MULTIPLY_ADDS:
        return Choice("native", f"{size} are too few for a GPU")
    reason = _why_no_gpu()
    return Choice("native", f"{size}, but {reason}") if reason else Choice("cuda", size)


def start(backend: str, program: Program, slots: int = 1) -> Executor:
    name, options = parse(backend)
    if name == "native":
        from hopline.backends.native.executor import NativeExecutor
        from hopline.backends.native.machine import host_target

        return NativeExecutor(program, slots, replace(host_target(), weights=[*options, "fp32"][0]))
    if name == "onnx":
        from hopline.backends.onnx_backend import OnnxExecutor

        return OnnxExecutor(program, slots)
    from hopline.backends.cuda_device import CudaDevice
    from hopline.backends.static_executor import Device, TorchExecutor

    if name == "onnx-cuda":
        from hopline.backends.onnx_static import OnnxStaticExecutor

        gpu = CudaDevice()
        return OnnxStaticExecutor(program, slots, gpu, gpu.streams["compute"].cuda_stream)
    return TorchExecutor(program, slots, CudaDevice() if name == "cuda" else Device(), options)
