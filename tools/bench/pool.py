"""How many live streams one core carries."""

from __future__ import annotations

import time

import numpy as np

import hopline
from hopline.tools.bench import Rows

_RATE, _HOP, _HOPS = 16000, 256, 600


def paced_batches(streams: int, backend: str) -> dict[str, object]:
    """Each turn queues a hop to every stream, steps them, and takes every output."""
    noise = 0.1 * np.random.default_rng(0).standard_normal((streams, 1, _HOP), np.float32)
    times, period = [], _HOP / _RATE
    with hopline.load("denoise").open_pool(streams, _RATE, backend=backend, realtime=False) as pool:
        callers = [pool.open() for _ in range(streams)]
        for _ in range(_HOPS + 2):
            began = time.perf_counter()
            for caller, samples in zip(callers, noise, strict=True):
                caller.queue(samples)
            pool.step()
            for caller in callers:
                caller.take()
            times.append(time.perf_counter() - began)
            time.sleep(max(period - times[-1], 0))
    p50, p99 = np.percentile(times[2:], [50, 99]) * 1000
    late = int(np.sum(np.array(times[2:]) > period))
    return {
        "streams": streams,
        "p50 ms": float(p50),
        "p99 ms": float(p99),
        f"of {_HOPS} over 16 ms": late,
    }


def run() -> Rows:
    return [paced_batches(streams, "native") for streams in (1, 50, 64, 80)]
