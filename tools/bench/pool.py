"""What a stream costs in a pool, and how many live streams the cores carry."""

from __future__ import annotations

import functools
import time

import numpy as np

import hopline
from hopline.backends import choice
from hopline.errors import RunError
from hopline.threads import allowed_cores
from hopline.tools.bench import Rows
from hopline.tools.bench.timing import timed

_RATE, _HOP, _WARM_UP = 16000, 256, 3
_LARGE_WIDTH, _LARGE_ROUNDS = 1024, 8


def paced_batches(
    streams: int, backend: str, hops: int = 600, threads: int = 1, model: str = "denoise"
) -> dict[str, object]:
    """Each turn pushes a hop to every stream, and gets every output."""
    noise = 0.1 * np.random.default_rng(0).standard_normal((streams, 1, _HOP), np.float32)
    period, graph = _HOP / _RATE, hopline.load("denoise", model=model)
    with graph.open_pool(streams, _RATE, backend=backend, realtime=False, threads=threads) as pool:
        push = functools.partial(pool.push, [pool.open() for _ in range(streams)])
        seconds = timed(push, [noise] * (_WARM_UP + hops), period)[_WARM_UP:] / 1e6
    row = _row(f"{model}, paced", streams, threads, seconds.tolist())
    return row | {"late": f"{(seconds > period).sum()} of {hops}"}


def _row(model: str, streams: int, threads: int, seconds: list[float]) -> dict[str, object]:
    p50, p99 = map(float, np.percentile(seconds, [50, 99]) * 1000)
    about: dict[str, object] = {"model": model, "streams": streams, "threads": threads}
    return about | {"p50 ms": p50, "p99 ms": p99, "µs a stream": 1000 * p50 / streams}


def large_model(cores: int) -> Rows:
    """The bare step of a model that no cache holds, interleaved, with outputs checked equal."""
    import torch

    from hopline.tools.bench.race import models

    torch.manual_seed(0)
    model = models.codec_decoder(width=_LARGE_WIDTH).eval()
    streaming = hopline.streamify(model, torch.randn(1, 128, 16), backend="native").runner.streaming
    cases = dict.fromkeys([(1, 1), (2, 1), (8, 1), (32, 1), (1, cores), (32, cores)])
    executors = {case: choice.start("native", streaming.program, case[0]) for case in cases}
    for (_, threads), executor in executors.items():
        executor.threads = threads
        for name, value in streaming.steady_inputs.items():
            executor.inputs[name][:] = value
    times: dict[tuple[int, int], list[float]] = {case: [] for case in cases}
    for frames in np.random.default_rng(0).standard_normal((_LARGE_ROUNDS, 32, 1, 128, 1)):
        for case, executor in executors.items():
            executor.inputs["input0"][:] = frames[: executor.slots]
            for _ in range(3):
                began = time.perf_counter()
                executor.step()
                times[case].append(time.perf_counter() - began)
            if not np.array_equal(executor.outputs[0][0], executors[1, 1].outputs[0][0]):
                raise RunError(f"a stream among {executor.slots} differs from one alone.")
    name = f"codec decoder of {streaming.program.weight_bytes / 1e6:.0f} MB"
    return [_row(name, *case, seconds) for case, seconds in times.items()]


def run() -> Rows:
    cores = allowed_cores()
    rows = [paced_batches(streams, "native") for streams in (1, 50, 100)]
    rows += [paced_batches(150, "native", 3000, cores, x) for x in ("denoise-16k", "denoise")]
    return rows + large_model(cores)
