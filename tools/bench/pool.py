"""How many live streams one core carries."""

from __future__ import annotations

import time

import numpy as np

import hopline
from hopline.tools.bench import Rows

_RATE, _HOP, _WARM_UP = 16000, 256, 3


def paced_batches(streams: int, backend: str, hops: int = 600) -> dict[str, object]:
    """Each turn pushes a hop to every stream, and gets every output."""
    noise = 0.1 * np.random.default_rng(0).standard_normal((streams, 1, _HOP), np.float32)
    times, period = [], _HOP / _RATE
    with hopline.load("denoise").open_pool(streams, _RATE, backend=backend, realtime=False) as pool:
        callers = [pool.open() for _ in range(streams)]
        for _ in range(hops + _WARM_UP):
            began = time.perf_counter()
            pool.push(callers, noise)
            times.append(time.perf_counter() - began)
            time.sleep(max(period - times[-1], 0))
    p50, p99 = np.percentile(times[_WARM_UP:], [50, 99]) * 1000
    late = int(np.sum(np.array(times[_WARM_UP:]) > period))
    return {
        "streams": streams,
        "p50 ms": float(p50),
        "p99 ms": float(p99),
        f"of {hops} over 16 ms": late,
    }


def run() -> Rows:
    return [paced_batches(streams, "native") for streams in (1, 50, 80, 100)]
