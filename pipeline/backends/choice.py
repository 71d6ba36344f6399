"""Picks the backend for a Program, says why, and starts it."""

from __future__ import annotations

from dataclasses import dataclass

from hopline.backends.executor import Executor
from hopline.errors import HoplineError, suggest
from hopline.program.program import Program

BACKENDS = ("auto", "native", "onnx", "onnx-cuda", "torch", "cuda")
# About 2 ms of one core. Under it, a launch and two transfers would eat most of a GPU's gain.
_GPU_WORTH_MULTIPLY_ADDS = 50_000_000


@dataclass(frozen=True)
class Choice:
    name: str
    why: str
    is_fallback: bool = False


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise HoplineError(f"there is no backend '{backend}'.\n{suggest(backend, BACKENDS)}")


def _why_no_gpu() -> str | None:
    from hopline.backends.cuda_backend import why_unusable

    return why_unusable()


def require_gpu() -> None:
    if reason := _why_no_gpu():
        raise HoplineError(f"the cuda backend cannot run: {reason}.\nUse the auto backend.")


def choose(backend: str, program: Program, slots: int = 1) -> Choice:
    check_name(backend)
    if backend == "cuda":
        require_gpu()
    if program.torch_only and backend != "torch":
        return Choice("torch", f"only torch has {', '.join(program.torch_only)}", is_fallback=True)
    if backend != "auto":
        return Choice(backend, "asked for")
    work = program.multiply_adds * slots
    size = f"{work:,} multiply-adds a hop"
    if work < _GPU_WORTH_MULTIPLY_ADDS:
        return Choice("native", f"{size} are too few for a GPU")
    reason = _why_no_gpu()
    return Choice("native", f"{size}, but {reason}") if reason else Choice("cuda", size)


def start(backend: str, program: Program, slots: int = 1) -> Executor:
    if backend == "native":
        from hopline.backends.native.executor import NativeExecutor

        return NativeExecutor(program, slots)
    if backend in ("onnx", "onnx-cuda"):
        from hopline.backends.onnx_backend import OnnxExecutor

        return OnnxExecutor(program, slots, "cpu" if backend == "onnx" else "cuda")
    if backend == "cuda":
        from hopline.backends.cuda_backend import CudaExecutor

        return CudaExecutor(program, slots)
    from hopline.backends.torch_backend import TorchExecutor

    return TorchExecutor(program, slots)
