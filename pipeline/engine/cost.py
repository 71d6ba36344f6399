"""Measures what a hop costs on this machine, by running the graph on noise."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from hopline.engine import feed_batch
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.timed_feed import TimedFeed, TimedPush, joint_name
from hopline.errors import HoplineError
from hopline.plan.region import Region
from hopline.program.value import Array

_WARM_UP = 4
_LONGEST_PAUSE = 0.02  # seconds: the caches are cold by then
_LONGEST_SECONDS, _FEWEST_HOPS = 3.0, 3  # a slow graph is measured on fewer hops


@dataclass(frozen=True)
class Cost:
    """Seconds for one hop."""

    median: float
    high: float  # nine hops in ten take less
    heaviest: str  # the node that takes most of it
    mean: float = 0.0
    nodes: Mapping[str, float] = field(default_factory=dict)  # means
    workers: Mapping[str, float] = field(default_factory=dict)  # of slow nodes, beside the hop


def seconds_of_region(region: Region, seconds: Mapping[str, float]) -> float:
    names = {joint_name(region), *(bound.name for bound in region.nodes)}
    return sum(seconds.get(name, 0.0) for name in names)


def noise(engine: Engine) -> dict[str, Array]:
    """A hop for each input."""
    if engine.plan.takes_text:
        raise HoplineError(
            "a graph that takes text has no hop to time.\nRun `hopline bench speak`."
        )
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

    `as_pool` measures as `Pool.push` runs live: paced, and with one array for all signals.
    """
    chunks, times = noise(engine), []
    hops = np.stack([next(iter(chunks.values()))] * count) if as_pool else None
    with ExitStack() as closing:
        feeds = [closing.enter_context(Feed(engine)) for _ in range(count)]
        for _ in range(trials):
            began = time.perf_counter()
            if hops is None or feed_batch.push_array(engine, feeds, hops) is None:
                for feed in feeds:
                    feed.put(chunks)
                engine.run()
                feed_batch.take_all(engine, feeds)
            times.append(time.perf_counter() - began)
            if as_pool:
                _wait_out_hop(engine, times[-1])
    return times


def measure(engine: Engine, hops: int = 24, rounds: int = 1) -> Cost:
    """What a hop of one signal costs, when hops come in real time.

    Each round runs the same signal from its start, and the quickest run of each hop counts. That
    leaves out what other programs took, and keeps a hop that is slow every time.
    """
    until = time.perf_counter() + _LONGEST_SECONDS
    pushes, workers = _timed_hops(engine, hops, until)
    for _ in range(rounds - 1):
        if time.perf_counter() < until:
            for index, push in enumerate(_timed_hops(engine, len(pushes), until)[0]):
                pushes[index] = min(pushes[index], push, key=lambda each: each.seconds)
    times = [push.seconds for push in pushes]
    names = dict.fromkeys(name for push in pushes for name in push.nodes)
    nodes = {name: sum(push.nodes.get(name, 0) for push in pushes) / len(pushes) for name in names}
    median, high = np.percentile(times, [50, 90])
    heaviest = max(nodes, key=nodes.__getitem__)
    return Cost(float(median), float(high), heaviest, float(np.mean(times)), nodes, workers)


def _timed_hops(
    engine: Engine, hops: int, until: float
) -> tuple[list[TimedPush], dict[str, float]]:
    """Also gives the seconds for a hop that each slow node took on its worker."""
    chunks, pushes = noise(engine), list[TimedPush]()
    with TimedFeed(engine) as feed:
        for _ in range(_WARM_UP):
            feed.push(chunks)
        while len(pushes) < hops and (len(pushes) < _FEWEST_HOPS or time.perf_counter() < until):
            feed.push(chunks)
            pushes.append(feed.latest)
            _wait_out_hop(engine, feed.latest.seconds)
    count = _WARM_UP + len(pushes)
    return pushes, {node: seconds / count for node, seconds in feed.worker_seconds.items()}
