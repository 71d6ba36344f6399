"""Measures what a hop costs on this machine, by running the graph on noise."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.program.value import Array

_WARM_UP = 4
_LONGEST_PAUSE = 0.02  # seconds: the caches are cold by then


@dataclass(frozen=True)
class Cost:
    """Seconds for one hop."""

    median: float
    high: float  # nine hops in ten take less
    heaviest: str  # the node that takes most of it
    stages: Mapping[str, float] = field(default_factory=dict)  # means, by each one's heaviest node


def noise(engine: Engine) -> dict[str, Array]:
    """A hop for each input."""
    rng, hops = np.random.default_rng(0), {}
    for name, spec in engine.plan.inputs.items():
        steps = rng.standard_normal((*spec.shape, math.ceil(engine.hop * spec.rate)), np.float32)
        if spec.kind == "video":
            steps = 128 + 20 * steps
        else:
            steps *= 0 if spec.kind == "events" else 0.05
        hops[name] = steps.astype(spec.dtype)
    return hops


def _wait_out_hop(engine: Engine, busy_seconds: float) -> None:
    """Sleep until the next hop would come, so that the caches go as cold as they will live."""
    time.sleep(max(min(float(engine.hop), _LONGEST_PAUSE) - busy_seconds, 0))


def batch_seconds(engine: Engine, count: int, trials: int, as_pool: bool) -> list[float]:
    """The time that a hop of `count` signals takes in each trial.

    `as_pool` measures as `Pool.push` runs live: paced, and past the queues where that is possible.
    """
    chunks, times = noise(engine), []
    hops = np.stack([next(iter(chunks.values()))] * count) if as_pool else None
    with ExitStack() as closing:
        feeds = [closing.enter_context(Feed(engine)) for _ in range(count)]
        for _ in range(trials):
            began = time.perf_counter()
            bypassed = Feed.bypass_together(engine, feeds, hops)
            if rest := [feed for row, feed in enumerate(feeds) if row not in bypassed]:
                for feed in rest:
                    feed.put(chunks)
                engine.run()
                for feed in rest:
                    feed.take()
            times.append(time.perf_counter() - began)
            if as_pool:
                _wait_out_hop(engine, times[-1])
    return times


def measure(engine: Engine, hops: int = 24) -> Cost:
    """What a hop of one signal costs, when hops come in real time."""
    chunks, times = noise(engine), []
    with Feed(engine) as feed:
        for _ in range(_WARM_UP):
            feed.push(chunks)
        before = list(engine.seconds)
        for _ in range(hops):
            began = time.perf_counter()
            feed.push(chunks)
            times.append(time.perf_counter() - began)
            _wait_out_hop(engine, times[-1])
    spent = np.subtract(engine.seconds, before)
    heaviest = (
        engine.stages[spent.argmax()].name if engine.stages else next(iter(engine.output_specs))
    )
    median, high = np.percentile(times, [50, 90])
    stages = {stage.name: x / hops for stage, x in zip(engine.stages, spent, strict=True)}
    return Cost(float(median), float(high), heaviest, stages)
