"""The backends against their peers, one hop at a time."""

from __future__ import annotations

import numpy as np
import torch

import hopline
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.threads import one_thread
from hopline.tools.bench import Rows, tcn
from hopline.tools.bench.timing import Contender, race, require_agreement, stepping

_PACE_SECONDS = 0.01


def _peak_multiply_adds_per_microsecond() -> float:
    square = torch.randn(768, 768)
    times = race({"": lambda _: (square @ square).numpy()}, np.zeros(20), 1)[""]
    return float(len(square) ** 3 / times.min())


def _rows(
    model: str, streaming: StreamingProgram, peers: dict[str, Contender], hops: Array
) -> Rows:
    program = streaming.program
    ours = {f"{name} backend": stepping(streaming, name) for name in ("native", "onnx", "torch")}
    contenders = ours | peers
    require_agreement(contenders, hops)
    straight, paced = race(contenders, hops, 10), race(contenders, hops[:25], 8, _PACE_SECONDS)
    rows = [
        {
            "way": f"{model}: {name}",
            "p50 µs": float(np.median(times)),
            "p99 µs": float(np.percentile(times, 99)),
            "× native": float(np.median(times) / np.median(straight["native backend"])),
            "paced p50 µs": float(np.median(paced[name])),
            "paced p99 µs": float(np.percentile(paced[name], 99)),
        }
        for name, times in straight.items()
    ]
    floor = program.multiply_adds / _peak_multiply_adds_per_microsecond()
    return [
        *rows,
        {"way": f"{model}: {program.multiply_adds:,} multiply-adds at peak", "p50 µs": floor},
    ]


def run() -> Rows:
    torch.manual_seed(0)
    model, noise = tcn.Tcn().eval(), np.random.default_rng(0).standard_normal
    frames = noise((150, 1, tcn.BINS, 1), np.float32)
    streaming = hopline.streamify(model, torch.zeros(1, tcn.BINS, 64))._runner.streaming
    plan = hopline.load("denoise")._plan(16000, 1, "native")
    with one_thread():
        peers = {
            "ONNX Runtime by hand, bound state": tcn.onnx_with_bound_state(model),
            "eager torch with caches": tcn.eager_with_caches(model),
        }
        denoiser = plan.regions[0].lowered(plan.hop)
        samples = 0.1 * noise((150, 1, denoiser.hop), np.float32)
        return _rows("TCN", streaming, peers, frames) + _rows("denoise", denoiser, {}, samples)
