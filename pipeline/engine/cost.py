"""Measures what a hop costs on this machine, by running the graph on noise."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hopline.engine.engine import Engine
from hopline.engine.stream import Stream
from hopline.program.value import Array

_WARM_UP = 4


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
        made = {"video": 128 + 20 * steps, "events": 0 * steps}.get(spec.kind, 0.05 * steps)
        hops[name] = made.astype(spec.dtype)
    return hops


def step_together(engine: Engine, streams: Sequence[Stream], hop: Mapping[str, Array]) -> None:
    """The same hop for each stream, through the queues, as one batch."""
    for stream in streams:
        stream._queue(hop, refuse_loud=False)
    engine.run()
    for stream in streams:
        stream._take()


def measure(engine: Engine, hops: int = 24) -> Cost:
    """Uses slot 0, and leaves it free. It waits out each hop, so caches go cold as they will."""
    given, times = noise(engine), []
    engine.start(0)
    try:
        for turn in range(_WARM_UP + hops):
            if turn == _WARM_UP:
                before = list(engine.seconds)
            began = time.perf_counter()
            for name, steps in given.items():
                engine.put(0, name, steps)
            engine.run()
            for name in engine.output_specs:
                engine.take(0, name)
            times.append(time.perf_counter() - began)
            if turn >= _WARM_UP:
                time.sleep(max(min(float(engine.hop), 0.02) - times[-1], 0))
    finally:
        engine.stop(0)
    spent = np.subtract(engine.seconds, before)
    heaviest = (
        engine.stages[spent.argmax()].name if engine.stages else next(iter(engine.output_specs))
    )
    median, high = np.percentile(times[_WARM_UP:], [50, 90])
    stages = {stage.name: x / hops for stage, x in zip(engine.stages, spent, strict=True)}
    return Cost(float(median), float(high), heaviest, stages)
