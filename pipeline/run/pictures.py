"""The pictures of a live run, on a thread of their own.

If it falls behind, frames for a recording wait, and those for a screen or a URL are dropped.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.keeping_up import with_enough_threads
from hopline.engine.timed_feed import Profile
from hopline.errors import RunError
from hopline.live.budget import costs_by_steps
from hopline.live.figures import Statistics
from hopline.live.governor import Governor
from hopline.media import targets
from hopline.media.camera import Camera
from hopline.media.reader import MediaReader
from hopline.media.screen import Screen
from hopline.media.timeline import Timed
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.run.recorder import Recorder
from hopline.run.stamps import Stamps, keeps_frame_times

_MOST_WAITING = 48  # frames
# A file may hold a second of frames, and only then their sound, so more must wait at high rates.
_SECONDS_BEFORE_SOUND, _MOST_BYTES_BEFORE_SOUND = 1.5, 2**29
_HEADROOM = 1.5  # times the measured cost of a frame, which is what the run allows for one
_TRIALS = 3  # frames on which that cost is measured
_BURST_SECONDS = 1.0  # that a stream which is sent on may lag by before it drops frames


class _Waiting(NamedTuple):
    frame: Timed
    since: float
    """By `time.monotonic`."""


class Pictures:
    """Queues a live run's frames, and takes each through the graph when its time has come.

    A frame enters the graph whole or not at all, so a model sees a drop as faster motion.
    """

    def __init__(
        self,
        plan: Plan,
        source: Camera | MediaReader,
        sinks: Collection[str],
        stopping: threading.Event,
        profile: Profile | None,
        threads: int | None = None,
    ) -> None:
        self.plan, self._stopping = plan, stopping
        engine = Engine(plan, live=True, threads=threads)
        measured = with_enough_threads(engine, lambda _: cost.measure(engine, _TRIALS))
        self.compute = _HEADROOM * measured.high
        self._governor = Governor(costs_by_steps(engine, measured, _TRIALS), float(engine.hop))
        self.latency = float(plan.latency.delay) + self.compute
        """Seconds from a frame's arrival to its result."""
        self.feed = profile.feed(engine) if profile else Feed(engine)
        self._trace, self._told = profile.trace if profile else None, deque[tuple[str, Array]]()
        self._port = next(port for port, spec in plan.inputs.items() if spec.kind == "video")
        self._camera = source if isinstance(source, Camera) else None
        is_stream = isinstance(source, MediaReader) and source.demuxer.is_network
        self._arrives_live = bool(self._camera) or is_stream
        # A camera cannot be slowed down, so a graph that is too slow for it has to drop frames.
        can_keep_up = not self._camera or self.compute * self._camera.spec.rate < 1
        self.keeps_every_frame = can_keep_up and not all(map(targets.is_live, sinks))
        is_relayed = is_stream and not any(map(targets.device_kind, sinks))
        allowed_lag = _BURST_SECONDS if is_relayed else 0
        self._patience = math.inf if self.keeps_every_frame else allowed_lag
        """A frame is dropped if a newer one is due, and it has waited this many seconds."""
        self._stamps = {port: Stamps(spec) for port, spec in engine.output_specs.items()}
        self._waiting = deque[_Waiting]()
        spec = plan.inputs[self._port]
        frame_bytes = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        room = min(_SECONDS_BEFORE_SOUND * spec.rate, _MOST_BYTES_BEFORE_SOUND / frame_bytes)
        self._most_before_sound = max(room, _MOST_WAITING)
        self._changed = threading.Condition()
        self.figures, self.dropped, self.seconds, self._ended = Statistics(), 0, 0.0, False
        self.outlets: list[Screen | Recorder] = []
        """What takes the frames. Each times their way to it."""
        self._first_seconds = 0.0

    def is_full(self, needs_sound: bool = False) -> bool:
        """A reader `needs_sound` if it must get past these frames to keep a speaker going."""
        return len(self._waiting) >= (self._most_before_sound if needs_sound else _MOST_WAITING)

    def offer(self, frame: Timed) -> None:
        """A reader waits for room before it offers a frame. A camera cannot."""
        with self._changed:
            if self._camera and self.is_full():
                self._drop()
            now = time.monotonic()
            self._waiting.append(_Waiting(frame._replace(arrived=frame.arrived or now), now))
            self._changed.notify()

    def tell(self, port: str, item: Timed) -> None:
        """Events from the sound, which go in with the next frame."""
        if any(item.data.flat):
            self._told.append((port, item.data))

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _drop(self) -> None:
        self._waiting.popleft()
        self.dropped += 1
        if self._trace:
            self._trace.add("video", "a frame was dropped", time.perf_counter())

    def _next(self, playhead: Callable[[], float]) -> Timed | None:
        with self._changed:
            while self._waiting or not self._ended:
                if self._stopping.is_set():
                    # What has arrived is still recorded. A file's frames were only read ahead.
                    is_owed = self._waiting and self.keeps_every_frame and self._arrives_live
                    return self._waiting.popleft().frame if is_owed else None
                due, waiting = playhead() + self.latency, self._waiting
                while (
                    len(waiting) > 1
                    and waiting[1].frame.seconds <= due
                    and time.monotonic() - waiting[0].since >= self._patience
                ):
                    self._drop()
                early = waiting[0].frame.seconds - due if waiting else math.inf
                if early <= 0:
                    frame, offered = waiting.popleft()
                    if self._arrives_live:
                        return frame
                    # A file is read ahead, so its frame counts as arriving when it is due.
                    return frame._replace(arrived=max(offered, time.monotonic() + early))
                self._changed.wait(min(early, 0.05))
        return None

    def run(
        self, playhead: Callable[[], float], sinks: Mapping[str, Callable[[Timed], None]]
    ) -> None:
        """`playhead` gives the input's time that is now being played: frames wait for theirs."""

        def deliver(ready: Mapping[str, Array], arrived: float | None = None) -> None:
            for port, steps in ready.items():
                for item in self._stamps[port](steps):
                    sinks[port](item._replace(arrived=arrived))

        keeps_times = keeps_frame_times(self.plan)
        while frame := self._next(playhead):
            if self.dropped and self.plan.definition.overload == "fail":
                raise RunError(
                    f"a frame was dropped at {self.seconds:.2f} s, and the overload policy is "
                    "`fail`.\nUse smaller frames, or `overload: conceal`."
                )
            for stamps in self._stamps.values():
                if keeps_times:
                    stamps.frame_times.append(frame.seconds)
                else:
                    stamps.next = max(stamps.next, frame.seconds - self.plan.latency.delay)
            began = time.perf_counter()
            while self._told:
                self.feed.put(dict([self._told.popleft()]))
            ready = self.feed.push({self._port: frame.data[..., None]})
            self._end_frame(began, time.perf_counter())
            self.seconds = float(frame.seconds)
            if self.figures.hops == 1:
                self._first_seconds = self.seconds
            # What a model with look-ahead gives now belongs to an earlier frame.
            deliver(ready, frame.arrived and frame.arrived - float(self.plan.latency.delay))
        deliver(self.feed.flush())

    @property
    def _solver_steps(self) -> int:
        return min(self.feed.controls.most_solver_steps(), self._governor.steps)

    def _end_frame(self, began: float, ended: float) -> None:
        """Where frames would be dropped, a flow gives up steps first."""
        self.figures.count_hop(ended - began)
        if not self.keeps_every_frame:
            steps = self._governor.steps
            self._governor.observe(ended, ended - began, self._solver_steps)
            if self._governor.steps != steps:
                for region in self.feed.engine.regions:
                    region.use(self._governor.steps)
                if self._trace:
                    self._trace.add("video", f"{self._governor.steps} solver steps", ended)

    def report(self) -> dict[str, Any]:
        lasted = self.seconds - self._first_seconds
        latencies = [each.latency.hop_ms() for each in self.outlets]
        not_shown = sum(each.dropped for each in self.outlets if isinstance(each, Screen))
        camera = {"camera": self._camera.mode._asdict()} if self._camera else {}
        return camera | {
            "frames": self.figures.hops,
            "fps": round((self.figures.hops - 1) / lasted, 2) if lasted > 0 else 0.0,
            "dropped_frames": self.dropped + not_shown,
            "in_planes": self.plan.inputs[self._port].in_planes,
            "measured_latency_ms": max(latencies, key=lambda each: each["p99"], default=None),
            "threads": self.feed.engine.threads,
            "solver_steps": self._solver_steps,
            "frame_ms": self.figures.hop_ms(),
            "latency_ms": round(self.latency * 1000, 2),
        }
