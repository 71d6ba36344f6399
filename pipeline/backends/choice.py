"""Picks the backend for a Program, says why, and starts it.

Each backend is imported only when it is used, so that no start waits for the others.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hopline import gpu
from hopline.backends.executor import Executor
from hopline.backends.gpu import cuda_ways, trial
from hopline.errors import HoplineError, HoplineWarning, RunError, suggest
from hopline.extras import require_extra
from hopline.program.program import Program
from hopline.program.streaming import StreamingProgram

if TYPE_CHECKING:
    import pyopencl

BACKENDS = ("auto", "native", "onnx", "onnx-cuda", "torch", "cuda", "opencl")
GPU_BACKENDS = ("cuda", "onnx-cuda", "opencl")
HALF_PRECISIONS = ("fp16", "bf16")
LOW_PRECISIONS = (*HALF_PRECISIONS, "int8")
_OPTIONS = (*LOW_PRECISIONS, "compile", *cuda_ways.WAYS)
_OPTIONS_OF = {
    "native": ("fp16", "int8"),
    "torch": (*HALF_PRECISIONS, "compile"),
    "cuda": (*HALF_PRECISIONS, "compile", *cuda_ways.WAYS),
}


@dataclass(frozen=True)
class Choice:
    """A backend's name with its options, and the reason for it that `hopline plan` shows."""

    name: str
    why: str
    is_fallback: bool = False
    may_take_cpu: bool = False
    """Whether this is a GPU that `auto` picked, so that the CPU will do if it fails."""

    @property
    def fallback_note(self) -> str:
        return f"it runs on {self.name}: {self.why}"


def parse(backend: str) -> tuple[str, list[str]]:
    """`cuda:1+fp16+compile` is the backend `cuda`, on device 1, with two options."""
    first, *options = backend.lower().split("+")
    name, colon, device = first.partition(":")
    if name not in BACKENDS:
        raise HoplineError(f"there is no backend '{name}'.\n{suggest(name, BACKENDS)}")
    if colon and not (name in GPU_BACKENDS and device.isdecimal() and len(device) < 5):
        raise HoplineError(
            f"there is no backend '{first}'.\n"
            "Only a GPU's backend takes a device, by its number in `hopline doctor`: cuda:1."
        )
    for option in options:
        if option not in _OPTIONS:
            raise HoplineError(f"a backend has no option '{option}'.\n{suggest(option, _OPTIONS)}")
    precisions = {option for option in options if option in LOW_PRECISIONS}
    clash = len(precisions) > 1 or ("kernels" in options and len(options) > 1)
    if clash or any(option not in _OPTIONS_OF.get(name, ()) for option in options):
        raise HoplineError(
            f"there is no backend '{backend}'.\n"
            "Give cuda or torch, with +fp16 or +bf16, and +compile; cuda+kernels or cuda+graph; "
            "or native, with +fp16 or +int8."
        )
    return name, options


def device_of(backend: str) -> int:
    """The number of the device in a name such as `cuda:1`. Without one it is 0."""
    return int(backend.partition("+")[0].partition(":")[2] or 0)


def precision_of(backend: str) -> str:
    """One of `LOW_PRECISIONS`, or fp32."""
    return next((option for option in parse(backend)[1] if option in LOW_PRECISIONS), "fp32")


def require_usable(backend: str) -> None:
    name, options = parse(backend)
    if name == "opencl":
        _opencl_device(backend)
    elif name in GPU_BACKENDS:
        ways = cuda_ways.asked_for(options) if name == "cuda" else ["graph"]
        if reason := cuda_ways.why_unusable(ways, device_of(backend)):
            raise HoplineError(f"the {name} backend cannot run: {reason}.\nUse the auto backend.")


def _opencl_device(backend: str) -> pyopencl.Device:
    require_extra("opencl", "the opencl backend", "pyopencl")
    from hopline.backends.gpu import opencl

    return opencl.device_numbered(device_of(backend))


def warn_of_unused_threads(backend: str, threads: int | None) -> None:
    if threads and threads > 1 and parse(backend)[0] in ("torch", "onnx"):
        message = f"the {backend} backend runs on one thread. Only native takes {threads}"
        warnings.warn(message, HoplineWarning, stacklevel=3)


def choose(
    backend: str, streaming: StreamingProgram, slots: int = 1, beside: Sequence[Program] = ()
) -> Choice:
    """`beside` has any other Programs that are to run on the same backend."""
    require_usable(backend)
    name, programs = parse(backend)[0], [streaming.program, *beside]
    torch_only = sorted({operator for each in programs for operator in each.torch_only})
    if torch_only and name != "torch":
        return Choice("torch", f"only torch has {', '.join(torch_only)}", is_fallback=True)
    if name == "auto":
        return _choose_by_trial(streaming, slots)
    if name == "opencl":
        return _choose_opencl(backend, programs)
    if name == "cuda":
        return _choose_cuda(backend, programs, slots)
    return Choice(backend.lower(), "asked for")


def _choose_by_trial(streaming: StreamingProgram, slots: int) -> Choice:
    verdict = trial.verdict(streaming, slots, start)
    if not verdict.takes_gpu:
        return Choice("native", verdict.why)
    way = cuda_ways.pick(streaming.program, slots, card=0, options=())
    return Choice("cuda", f"{verdict.why}; {way.why}", may_take_cpu=True)


def _choose_opencl(backend: str, programs: Sequence[Program]) -> Choice:
    from hopline.backends.gpu import opencl

    device = _opencl_device(backend)
    asked_for = Choice(backend.lower(), f"asked for; {opencl.description(device)}")
    return _fallback_from_kernels(programs, opencl.has_float64(device)) or asked_for


def _choose_cuda(backend: str, programs: Sequence[Program], slots: int) -> Choice:
    way = cuda_ways.pick(programs[0], slots, device_of(backend), parse(backend)[1])
    asked_for = Choice(backend.lower(), f"asked for; {way.why}")
    if way.name != "kernels":
        return asked_for
    return _fallback_from_kernels(programs, has_float64=True) or asked_for


def _fallback_from_kernels(programs: Sequence[Program], has_float64: bool) -> Choice | None:
    """The CPU, if a Program has an operation that generated kernels cannot run on the device."""
    from hopline.backends.gpu.generated import obstacle

    for program in programs:
        if reason := obstacle(program, has_float64):
            return Choice("native", reason, is_fallback=True)
    return None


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
        from hopline.backends.torch_executor import TorchDevice, TorchExecutor

        return TorchExecutor(program, slots, TorchDevice(), options)
    require_usable(backend)
    try:
        return _start_on_gpu(backend, program, slots)
    except Exception as error:  # such as too little memory; the drivers' errors share no base
        if isinstance(error, HoplineError) and not isinstance(error, RunError):
            raise
        cause = error.__cause__ if isinstance(error, RunError) else None  # in the first step
        raise HoplineError(
            f"the {name} backend failed to start: {gpu.first_line(cause or error)}.\n"
            "If the device's memory is full, open fewer streams. Or run `hopline doctor`, or use "
            "the native backend."
        ) from error


def _start_on_gpu(backend: str, program: Program, slots: int) -> Executor:
    (name, options), card = parse(backend), device_of(backend)
    if name == "opencl":
        from hopline.backends.gpu.kernel_executor import KernelExecutor
        from hopline.backends.gpu.opencl import OpenClDevice

        return KernelExecutor(program, slots, OpenClDevice(_opencl_device(backend)))
    if name == "cuda":
        way = cuda_ways.pick(program, slots, card, options).name
        return cuda_ways.start(way, program, slots, card, options)
    from hopline.backends.gpu.cuda_graph import CudaGraphDevice
    from hopline.backends.onnx_static import OnnxStaticExecutor

    device = CudaGraphDevice(card)
    return OnnxStaticExecutor(program, slots, device, device.streams["compute"].cuda_stream)
