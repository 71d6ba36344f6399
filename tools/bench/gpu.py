"""A GPU: each backend's agreement with the CPU, many streams, a large model, and large pictures."""

from __future__ import annotations

import dataclasses
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hopline
from hopline import gpu
from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.backends.static_executor import Work
from hopline.backends.torch_executor import TorchExecutor
from hopline.errors import HoplineError
from hopline.models import storage
from hopline.models.flow.tasks import config_for
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.tools.bench import Rows, pool
from hopline.tools.bench.timing import heaviest_step, race, stepping

_RATE, _CALLS = 16000, 5
_COMPILE_SECONDS = 150
_EAGER = "eager torch with caches"
_BACKENDS = ("cuda+kernels", "cuda+graph", "cuda+fp16", "cuda+bf16", "opencl", "onnx-cuda")


def _tried(case: str, measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """A backend that is missing or fails gets a row that says so, and the others still run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that half precision differs
            return {"case": case} | measure(*arguments)
    except HoplineError as error:
        return {"case": case, "error": gpu.first_line(error)}


def _error(found: Array, wanted: Array) -> str:
    return f"{abs(found * 1.0 - wanted).max() / abs(wanted).max():.1e}"


def _agreement(backend: str) -> dict[str, Any]:
    noise = 0.1 * np.random.default_rng(0).standard_normal(2 * _RATE, np.float32)
    graph = hopline.load("denoise")
    return {"error": _error(*(graph.process(noise, _RATE, backend=b) for b in (backend, "native")))}


def _step_of(
    name: str, rate: int, size: tuple[int, int] | None = None, **settings: Any
) -> StreamingProgram:
    return heaviest_step(hopline.load(name, **settings).plan_at(rate, 1, "torch", size))


def _eager(streaming: StreamingProgram) -> Executor:
    """The same operations over the same caches, launched one by one."""
    if not gpu.cards():
        return choice.start("torch", streaming.program)
    from hopline.backends.gpu.cuda_graph import CudaGraphDevice

    class Uncaptured(CudaGraphDevice):
        def capture(self, work: Work) -> Work:
            # Without a capture, torch chooses its kernels at each step, and cuDNN would take TF32.
            return gpu.true_float32()(work)

    return TorchExecutor(streaming.program, 1, Uncaptured(0))


def _beside_eager(
    case: str, streaming: StreamingProgram, backends: Sequence[str], hops: int
) -> Rows:
    """One hop of one stream, with its transfers. The error is against eager torch."""
    port, rng = streaming.inputs[0], np.random.default_rng(0)
    shape = (hops, *port.shape)
    noise = (
        rng.integers(256, size=shape, dtype=np.uint8)
        if port.dtype == np.uint8
        else rng.normal(0, 0.1, shape)
    )
    eager = stepping(streaming, _eager(streaming))
    wanted = np.stack([eager(x).copy() for x in noise])

    def raced(backend: str) -> dict[str, Any]:
        step = stepping(streaming, backend)
        error = _error(np.stack([step(x).copy() for x in noise]), wanted)
        times = race({_EAGER: eager, backend: step}, noise, 5)
        p50, p99 = np.percentile(times[backend], [50, 99]) / 1000
        gain = np.median(times[_EAGER]) / np.median(times[backend])
        return {"error": error, "p50 ms": float(p50), "p99 ms": float(p99), "× eager": float(gain)}

    return [_tried(f"{case}: {backend}", raced, backend) for backend in backends]


def _backbone_rows(weights: Path, backends: Sequence[str], hops: int) -> Rows:
    streaming = _step_of("denoise", _RATE, model=str(weights), solver="euler", steps=_CALLS)
    return _beside_eager(f"backbone, {_CALLS} calls", streaming, backends, hops)


def _compiled_rows(weights: Path, backend: str, hops: int) -> Rows:
    """In a process of its own, which is given up if compiling takes too long."""
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        try:
            return worker.apply_async(_backbone_rows, (weights, [backend], hops)).get(
                _COMPILE_SECONDS
            )
        except multiprocessing.TimeoutError:
            return [{"case": f"backbone: {backend} was not ready in {_COMPILE_SECONDS} s"}]


def run(
    backends: Sequence[str] = _BACKENDS,
    channels: int = 128,
    streams: tuple[int, ...] = (500, 2000, 5000),
    size: tuple[int, int] = (1920, 1080),
    hops: int = 60,
    compiles: bool = True,
) -> Rows:
    """The arguments are for trying the suite itself, small, without a GPU."""
    choice.require_usable(backends[1])
    rows: Rows = [{"case": card} for card in gpu.cards()]
    rows += [_tried(f"denoise: {backend}", _agreement, backend) for backend in backends]
    rows += _beside_eager("denoise, one hop", _step_of("denoise", _RATE), backends, hops)
    rows += [
        _tried(f"{count} denoise streams: {backend}", pool.paced_batches, count, backend, 5 * hops)
        for backend in backends[:2]
        for count in streams
    ]
    frames = _step_of("video-denoise", 30, size)
    rows += _beside_eager("video-denoise, {}×{}".format(*size), frames, backends, min(hops, 20))
    torch.manual_seed(0)
    config = dataclasses.replace(
        config_for("denoise-16k"), steps=1, flow_backbone="unet", flow_channels=channels
    )
    with tempfile.TemporaryDirectory() as folder:
        (weights := Path(folder) / "backbone.safetensors").write_bytes(
            storage.serialise(storage.flow_model(config))
        )
        rows += _backbone_rows(weights, backends, hops)
        return rows + (_compiled_rows(weights, "cuda+fp16+compile", hops) if compiles else [])
