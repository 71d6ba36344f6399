"""Paces a run on files as if its input came live, and checks each hop against the budget."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from hopline.engine.engine import TYPICAL_CHUNK
from hopline.engine.host_stage import queue_for
from hopline.engine.timed_feed import TimedFeed, TimedPush
from hopline.live.figures import Statistics
from hopline.media.timeline import Timed
from hopline.plan.latency import Latency
from hopline.run.file_items import Routed


class _Track:
    """The audio or the video, each of which would have a thread of its own in a live run.

    Its clock moves only by the time that the graph takes. So neither the other track, nor a slow
    decoder, nor a late return from sleep makes a hop late.
    """

    def __init__(self, latency: Latency, period: Fraction, budget: Fraction | None) -> None:
        self.period, self._latency, self._wait = period, latency, float(latency.wait)
        self._allowed = float(period if budget is None else budget - latency.wait)
        self._figures, self._slow_hops_by_node = Statistics(), defaultdict[str, float](float)
        self._arrival = self._done = self._worst = self._busy = 0.0

    def count(self, arrival: float, pushes: list[TimedPush]) -> None:
        """A hop that arrived at this time has been pushed. It had to wait for the one before it."""
        seconds = sum(push.seconds for push in pushes)
        self._arrival, self._done = arrival, max(self._done, arrival) + seconds
        self._figures.count_hop(seconds)
        self._busy += seconds
        self._worst = max(self._worst, self._done - arrival)
        self._figures.late_hops += self._done - arrival > self._allowed
        if seconds > min(self._allowed, float(self.period)):
            for push in pushes:
                for node, share in push.nodes.items():
                    self._slow_hops_by_node[node] += share

    @property
    def latency(self) -> Latency:
        """With the mean compute of its hops."""
        return replace(self._latency, compute=Fraction(self._busy / max(self._figures.hops, 1)))

    def report(self) -> dict[str, Any]:
        figures, slowest = self._figures, self._slow_hops_by_node
        return {
            "hops": figures.hops,
            "late_hops": figures.late_hops,
            "keeps_up": self._busy <= self._arrival + self.period,
            "hop_ms": figures.hop_ms(),
            "worst_latency_ms": round((self._wait + self._worst) * 1000, 2),
            "allowed_latency_ms": round((self._wait + self._allowed) * 1000, 2),
            "slowest_node": max(slowest, key=slowest.__getitem__, default=None),
        }


class Pacer:
    """Gives out a run's items a hop or a frame at a time, each when it would have arrived."""

    def __init__(self, feed: TimedFeed) -> None:
        self._feed, plan = feed, feed.engine.plan
        self._specs = plan.inputs
        self._queues = {port: queue_for(x) for port, x in plan.inputs.items() if x.kind != "video"}
        self._tracks: dict[str, _Track] = {}
        for port, spec in plan.inputs.items():
            name = feed.track_of([port])
            latency, step = plan.budgeted_by_track.get(name, plan.budgeted), 1 / spec.rate
            period = step if name == "video" else latency.hop or max(TYPICAL_CHUNK, step)
            self._tracks[name] = _Track(latency, period, plan.definition.budget)
        self._played = Fraction(0)  # the seconds of audio that have been given out
        self._began = time.perf_counter()

    def paced(self, items: Iterable[Routed]) -> Iterator[Routed]:
        """The caller must push each item into the feed before it asks for the next."""
        first_frame = None
        for port, item in items:
            if port is None:
                yield port, item
            elif item.kind == "video":
                first_frame = item.seconds if first_frame is None else first_frame
                yield from self._at(item.seconds - first_frame, "video", {port: item})
            else:
                self._queues[port].put(item.data)
                while all(len(x) >= self._steps_in_hop(p) for p, x in self._queues.items()):
                    yield from self._next_hop()
        while any(self._queues.values()):
            yield from self._next_hop()

    def _steps_in_hop(self, port: str) -> int:
        """Of the next one. Hops differ by a step where their length is no whole number of steps."""
        rate, end = self._specs[port].rate, self._played + self._tracks["audio"].period
        return math.ceil(end * rate) - math.ceil(self._played * rate)

    def _next_hop(self) -> Iterator[Routed]:
        items = {
            port: Timed(self._specs[port].kind, queue.take(self._steps_in_hop(port)), self._played)
            for port, queue in self._queues.items()
        }
        self._played += self._tracks["audio"].period
        return self._at(self._played, "audio", items)

    def _at(self, arrival: Fraction, track: str, items: dict[str, Timed]) -> Iterator[Routed]:
        time.sleep(max(self._began + float(arrival) - time.perf_counter(), 0))
        pushes = []
        for port, item in items.items():
            if item.data.size:
                yield port, item
                pushes.append(self._feed.latest)
        self._tracks[track].count(float(arrival), pushes)

    def report(self) -> dict[str, Any]:
        tracks = {name: track.report() for name, track in self._tracks.items()}
        latency = max((x.latency for x in self._tracks.values()), key=lambda each: each.total)
        return {
            "hops": sum(track["hops"] for track in tracks.values()),
            "late_hops": sum(track["late_hops"] for track in tracks.values()),
            "latency_ms": latency.as_milliseconds(),
            "realtime": tracks,
        }
