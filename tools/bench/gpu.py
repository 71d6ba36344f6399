"""A GPU: its agreement with the CPU, Stream.FM's full backbone, and many streams at once."""

from __future__ import annotations

import dataclasses
import multiprocessing
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hopline
from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.backends.static_executor import TorchExecutor, Work
from hopline.models import storage
from hopline.models.flow.tasks import config_for
from hopline.program.streaming import StreamingProgram
from hopline.tools.bench import Rows, pool
from hopline.tools.bench.timing import race, stepping

_RATE, _CALLS = 16000, 5
_COMPILE_SECONDS = 150
_EAGER = "eager torch with caches"


def _agreement(backend: str) -> dict[str, Any]:
    noise = 0.1 * np.random.default_rng(0).standard_normal(2 * _RATE, np.float32)
    with warnings.catch_warnings(action="ignore"):  # that half precision differs
        cpu, ours = (
            hopline.load("denoise").process(noise, _RATE, backend=b) for b in ("native", backend)
        )
    return {"case": f"denoise: {backend}", "error": f"{abs(ours - cpu).max() / abs(cpu).max():.1e}"}


def _backbone(weights: Path) -> StreamingProgram:
    graph = hopline.load("denoise", model=str(weights), solver="euler", steps=_CALLS)
    plan = graph.plan_at(_RATE, 1, "torch")
    return plan.regions[0].lowered(plan.hop)


def _eager(streaming: StreamingProgram, backend: str) -> Executor:
    """The same operations over the same caches, launched one by one."""
    if backend != "cuda":
        return choice.start(backend, streaming.program)
    from hopline.backends.cuda_device import CudaDevice

    class Uncaptured(CudaDevice):
        def capture(self, work: Work) -> Work:
            self.wait_for_all()
            return work

    return TorchExecutor(streaming.program, 1, Uncaptured())


def _backbone_rows(weights: Path, backends: list[str], hops: int) -> Rows:
    streaming = _backbone(weights)
    eager = stepping(streaming, _eager(streaming, backends[0].partition("+")[0]))
    contenders = {_EAGER: eager} | {backend: stepping(streaming, backend) for backend in backends}
    noise = 0.1 * np.random.default_rng(0).standard_normal((hops, 1, streaming.hop), np.float32)
    heard = {name: np.stack([step(x).copy() for x in noise]) for name, step in contenders.items()}
    times = race(contenders, noise, 5)
    return [
        {
            "case": f"backbone, {_CALLS} calls: {name}",
            "error": f"{abs(heard[name] - heard[_EAGER]).max() / abs(heard[_EAGER]).max():.1e}",
            "p50 ms": float(np.median(each) / 1000),
            "p99 ms": float(np.percentile(each, 99) / 1000),
            "× eager": float(np.median(times[_EAGER]) / np.median(each)),
        }
        for name, each in times.items()
    ]


def _compiled_rows(weights: Path, backend: str, hops: int) -> Rows:
    """In a process of its own, which is given up if compiling takes too long."""
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        try:
            return worker.apply_async(_backbone_rows, (weights, [backend], hops)).get(
                _COMPILE_SECONDS
            )[1:]
        except multiprocessing.TimeoutError:
            return [{"case": f"backbone: {backend} was not ready in {_COMPILE_SECONDS} s"}]


def run(
    backend: str = "cuda",
    channels: int = 128,
    streams: tuple[int, ...] = (500, 2000, 3000),
    hops: int = 60,
    compiles: bool = True,
) -> Rows:
    """The arguments are for trying the suite itself, small, without a GPU."""
    choice.require_usable(backend)
    halves = [f"{backend}+fp16", f"{backend}+bf16"]
    rows: Rows = [{"case": torch.cuda.get_device_name()}] if backend == "cuda" else []
    rows += [_agreement(name) for name in (backend, *halves)]
    for count in streams:
        figures = pool.paced_batches(count, backend, 5 * hops)
        rows.append({"case": f"{figures.pop('streams')} denoise streams"} | figures)
    torch.manual_seed(0)
    config = dataclasses.replace(
        config_for("denoise-16k"), steps=1, flow_backbone="unet", flow_channels=channels
    )
    with tempfile.TemporaryDirectory() as folder:
        (weights := Path(folder) / "backbone.safetensors").write_bytes(
            storage.serialise(storage.flow_model(config))
        )
        rows += _backbone_rows(weights, [backend, *halves], hops)
        return rows + (_compiled_rows(weights, f"{backend}+fp16+compile", hops) if compiles else [])
