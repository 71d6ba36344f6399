"""A transformer's hop time and memory, over a long stream."""

from __future__ import annotations

import itertools

import numpy as np
import torch

import hopline
from hopline.models.transformer import CausalTransformer
from hopline.tools.bench import Rows
from hopline.tools.bench.material import resident_mebibytes
from hopline.tools.bench.timing import timed

_FRAMES, _PARTS = 1_000_000, 10


def run() -> Rows:
    stream = hopline.streamify(CausalTransformer(), torch.zeros(1, 64, 64), time_axis=1)
    frames, rows = np.random.default_rng(0).standard_normal((1000, 1, 1, 64), np.float32), []
    for part in range(1, _PARTS + 1):
        times = timed(stream, itertools.islice(itertools.cycle(frames), _FRAMES // _PARTS))
        p50, p99 = map(float, np.percentile(times, [50, 99]))
        rows.append(
            {
                "frames": part * _FRAMES // _PARTS,
                "p50 µs": p50,
                "p99 µs": p99,
                "MiB": resident_mebibytes(),
            }
        )
    return rows
