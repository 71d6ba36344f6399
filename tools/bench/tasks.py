"""What each shipped audio graph costs, live."""

from __future__ import annotations

import numpy as np

import hopline
from hopline.models.flow.tasks import TASKS, config_for
from hopline.tools.bench import Rows
from hopline.tools.bench.timing import timed
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

_SECONDS = 3


def paced(name: str) -> dict[str, object]:
    """A hop at a time through `push`, waiting out each, so that caches go cold."""
    graph, config = hopline.load(name), config_for(name if name in TASKS else "denoise-16k")
    speech, period = (
        read_mono(CLIP, config.rate)[: _SECONDS * config.rate],
        config.hop / config.rate,
    )
    hops = np.split(speech, range(config.hop, len(speech), config.hop))
    with graph.open(config.rate, backend="native") as stream:
        times = timed(stream.push, hops, period) / 1e6
    plan = graph.plan(config.rate, backend="native")
    return {
        "graph": name,
        "million multiply-adds a hop": sum(node["multiply_adds"] for node in plan["nodes"]) / 1e6,
        "algorithmic ms": plan["latency_ms"]["algorithmic"],
        "p50 ms": float(np.median(times) * 1000),
        "p99 ms": float(np.percentile(times, 99) * 1000),
        "% of real time": float(100 * np.mean(times) / period),
    }


def run() -> Rows:
    return [paced(name) for name in (*TASKS, "codec", "podcast", "vad", "keywords")]
