"""Measures what a hop costs on this machine, by running the graph on noise."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import numpy as np

from hopline.runtime.engine import Engine

_WARM_UP = 4


@dataclass(frozen=True)
class Cost:
    """Seconds for one hop."""

    median: float
    high: float  # nine hops in ten take less
    heaviest: str  # the node that takes most of it


def measure(engine: Engine, streams: int = 1, hops: int = 24, paced: bool = False) -> Cost:
    """Uses free slots, and leaves them free. `paced` waits out each hop, so caches go cold."""
    hop, rng = engine.hop, np.random.default_rng(0)
    noise = {
        name: 0.05 * rng.standard_normal((spec.channels, math.ceil(hop * spec.rate)), np.float32)
        for name, spec in engine.plan.inputs.items()
    }
    slots = [slot for slot in range(engine.capacity) if slot not in engine.slots][:streams]
    times = []
    try:
        for slot in slots:
            engine.start(slot)
        for turn in range(_WARM_UP + hops):
            if turn == _WARM_UP:
                before = list(engine.seconds)
            began = time.perf_counter()
            for slot in slots:
                for name, samples in noise.items():
                    engine.put(slot, name, samples)
            engine.run()
            for slot in slots:
                for name in engine.output_specs:
                    engine.take(slot, name)
            times.append(time.perf_counter() - began)
            if paced and turn >= _WARM_UP:
                time.sleep(max(min(float(hop), 0.02) - times[-1], 0))
    finally:
        for slot in slots:
            engine.stop(slot)
    spent = np.subtract(engine.seconds, before)
    heaviest = (
        engine.stages[spent.argmax()].name if engine.stages else next(iter(engine.output_specs))
    )
    median, high = np.percentile(times[_WARM_UP:], [50, 90])
    return Cost(float(median), float(high), heaviest)
