"""Finds how long each node takes. A run that does not ask for that uses a plain `Feed`."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from hopline.backends.stopwatch import Stopwatch
from hopline.engine.engine import Engine, Lap
from hopline.engine.feed import Chunks, Feed
from hopline.engine.region_stage import RegionStage
from hopline.engine.slow_stage import SlowStage, WorkerCall
from hopline.engine.trace import Trace
from hopline.plan.region import Region
from hopline.program.value import Array


class Span(NamedTuple):
    """A node's part in one push."""

    node: str
    began: float
    seconds: float


class TimedPush(NamedTuple):
    """What one push took: in all, and by node."""

    seconds: float
    nodes: dict[str, float]


def joint_name(region: Region) -> str:
    """What a region's time is charged to, on a backend that cannot tell its nodes apart."""
    return "+".join(bound.name for bound in region.nodes)


class TimedFeed(Feed):
    """A feed that times each `push` and its `flush`. No other feed may run its engine meanwhile.

    A stage's time includes moving steps through its queues. A region's is divided among its nodes
    as its executor's stopwatch found. Inputs are charged with checking and queueing their chunks,
    and outputs with handing theirs out.
    """

    def __init__(self, engine: Engine, trace: Trace | None = None) -> None:
        super().__init__(engine)
        self._trace = trace
        self._regions = dict(zip(engine.regions, engine.plan.regions, strict=True))
        self._worker_calls = deque[WorkerCall]()
        for stage in engine.stages:
            if isinstance(stage, SlowStage):
                stage.work[self.slot].on_timed = self._worker_calls.append
        self.latest = TimedPush(0.0, {})
        self.seconds = 0.0
        """The time that all pushes have taken so far."""
        self.node_seconds = defaultdict[str, float](float)
        self.worker_seconds = defaultdict[str, float](float)
        """What each slow node has spent on its worker, which no push waits for."""

    def push(self, chunks: Chunks, refuse_loud: bool = True) -> dict[str, Array]:
        push = super().push
        return self._timed(lambda: push(chunks, refuse_loud), chunks)

    def flush(self) -> dict[str, Array]:
        return self._timed(super().flush, self.engine.plan.inputs)

    def track_of(self, inputs: Collection[str]) -> str:
        """Where the trace shows the work on chunks of these inputs."""
        is_video = all(self.engine.plan.inputs[name].kind == "video" for name in inputs)
        return "video" if is_video else "audio"

    def _timed(
        self, step: Callable[[], dict[str, Array]], inputs: Collection[str]
    ) -> dict[str, Array]:
        """All the bookkeeping comes before or after the step, so that it is not counted."""
        engine, laps = self.engine, list[Lap]()
        for stage in engine.regions:
            for stopwatch in _stopwatches(stage):
                stopwatch.start()
        engine.laps = laps
        try:
            began = time.perf_counter()
            ready = step()
            ended = time.perf_counter()
        finally:
            engine.laps = None
        ticks = {stage: _stopped(stage) for stage in engine.regions}
        if not laps and len(engine.stages) == len(engine.regions) == 1:  # it went past the queues
            laps = [Lap(engine.regions[0], began, ended, has_worked=True)]
        first, last = (laps[0].began, laps[-1].ended) if laps else (ended, ended)
        spans = list(_divided(began, first, dict.fromkeys(inputs, 1.0)))
        for lap in laps:
            if lap.has_worked:
                spans += _divided(lap.began, lap.ended, self._weights(lap, ticks))
        spans += _divided(last, ended, {name: 1.0 for name, steps in ready.items() if steps.size})
        self._record(self.track_of(inputs), began, ended - began, spans)
        return ready

    def _weights(self, lap: Lap, ticks: Mapping[RegionStage, dict[str, float]]) -> dict[str, float]:
        """The nodes of a lap's stage, each with its part of the time."""
        if not isinstance(lap.stage, RegionStage):
            return {lap.stage.name: 1.0}
        region = self._regions[lap.stage]
        if not _stopwatches(lap.stage):
            return {joint_name(region): 1.0}
        counted = {bound.name: ticks[lap.stage].get(bound.name, 0.0) for bound in region.nodes}
        # If nothing was computed, the time went into the queues in front of the first node.
        return counted if any(counted.values()) else {region.nodes[0].name: 1.0}

    def _record(self, track: str, began: float, seconds: float, spans: list[Span]) -> None:
        self.latest = TimedPush(seconds, {span.node: span.seconds for span in spans})
        self.seconds += seconds
        for span in spans:
            self.node_seconds[span.node] += span.seconds
        if self._trace:
            for span in (Span("step", began, seconds), *spans):
                self._trace.add(track, *span)
        while self._worker_calls:
            call = self._worker_calls.popleft()
            self.worker_seconds[call.node] += call.seconds
            if self._trace:
                self._trace.add(f"worker of {call.node}", *call)


def _stopwatches(stage: RegionStage) -> list[Stopwatch]:
    return [executor.stopwatch for executor in stage.executors if executor.stopwatch]


def _stopped(stage: RegionStage) -> dict[str, float]:
    """The ticks of each node, in whichever forms of the region have run."""
    ticks = defaultdict[str, float](float)
    for stopwatch in _stopwatches(stage):
        for node, count in stopwatch.stop().items():
            ticks[node] += count
    return ticks


def _divided(began: float, ended: float, weights: Mapping[str, float]) -> Iterator[Span]:
    """One span after another, which together last from `began` to `ended`."""
    length, total = ended - began, sum(weights.values())
    for node, weight in weights.items():
        if seconds := length * weight / total:
            yield Span(node, began, seconds)
            began += seconds


class Profile:
    """The time that one run spends in each node, over all of its feeds, and perhaps its trace."""

    def __init__(self, keeps_trace: bool = False) -> None:
        self.trace = Trace() if keeps_trace else None
        self._feeds: list[TimedFeed] = []

    def feed(self, engine: Engine) -> TimedFeed:
        self._feeds.append(TimedFeed(engine, self.trace))
        return self._feeds[-1]

    def report(self) -> dict[str, Any]:
        """It may be asked for while the feeds run on other threads."""
        in_nodes, on_workers = dict[str, float](), dict[str, float]()
        for feed in self._feeds:
            in_nodes |= feed.node_seconds.copy()
            on_workers |= feed.worker_seconds.copy()
        return {
            "compute_seconds": round(sum(feed.seconds for feed in self._feeds), 6),
            "node_seconds": {node: round(seconds, 6) for node, seconds in in_nodes.items()},
            "worker_seconds": {node: round(seconds, 6) for node, seconds in on_workers.items()},
        }
