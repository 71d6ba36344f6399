"""The work of the real-time thread: from the capture ring, through the graph, to the outputs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.timed_feed import Profile
from hopline.errors import HoplineError, RunError
from hopline.live.budget import Allowance
from hopline.live.figures import Statistics
from hopline.live.follower import Follower
from hopline.live.governor import Governor
from hopline.live.rings import Capture, Playback
from hopline.live.speaker import Speaker
from hopline.program.value import Array
from hopline.tokens import UNUSED

_FILE_SLACK = 0.03  # seconds. Nobody notices the latency of a file's sound, so it can have plenty


def _frames_to_hold(master: Capture, followers: Iterable[Follower]) -> int:
    """How long the master's samples wait for the followers'. It is a whole number of its blocks,
    since the thread is woken once a block.
    """
    seconds = max((follower.lateness for follower in followers), default=0)
    return math.ceil(seconds * master.rate / master.block) * master.block if seconds else 0


class Session:
    """Steps a graph of sound by the clock of one input, the master. Other inputs follow that one.

    Call `pump` whenever a ring has moved. The rings must have been running for a moment.
    Across lost input a model keeps its state: it sees the two sides of the gap as one signal.
    """

    def __init__(
        self,
        engine: Engine,
        allowance: Allowance,
        capture: Capture,
        *,
        clocked: bool = True,
        followers: Mapping[str, Follower] | None = None,
        playback: tuple[str, Playback] | None = None,
        recorders: Mapping[str, Callable[[Array], None]] | None = None,
        slack: float | None = None,
        seconds: float | None = None,
        least_latency: float = 0,
        clock: Callable[[], float] = time.perf_counter,
        profile: Profile | None = None,
    ) -> None:
        """`capture` is the master's ring. If it is `clocked`, it is a device's. Any other waits
        until the speaker wants more. `followers` has each of the graph's other inputs, by port.
        """
        self.engine, self.allowance, self.capture = engine, allowance, capture
        self._clocked, self._recorders, self._clock = clocked, recorders or {}, clock
        self.followers = followers or {}
        (self._master,) = engine.plan.inputs.keys() - self.followers.keys()
        self._held = _frames_to_hold(capture, self.followers.values())
        waits = {name: engine.plan.latency_of(name).wait for name in engine.output_specs}
        # The output whose timing counts: the one that is played, or else the earliest.
        self._watched = playback[0] if playback else min(waits, key=waits.__getitem__)
        self._hop, self._policy = float(engine.hop), engine.plan.definition.overload
        if clocked and not engine.plan.latency.hop:  # any will do, so take the device's
            self._hop = max(self._hop, capture.block / capture.rate)
        self._wait = float(engine.plan.latency_of(self._watched).wait)
        self._watched_rate = float(engine.output_specs[self._watched].rate)
        self.speaker = None
        if playback:
            if self._watched in engine.plan.slow_outputs:
                raise HoplineError(
                    f"'{self._watched}' comes after a slow node.\nWrite it to a file."
                )
            inside = self._wait + allowance.compute + self._held / capture.rate
            slack = _FILE_SLACK if slack is None and not clocked else slack
            spec = engine.output_specs[self._watched]
            self.speaker = Speaker(
                playback[1], capture if clocked else None, spec, inside, slack, least_latency
            )
        self.feed = profile.feed(engine) if profile else Feed(engine)
        self.limit = (
            min(allowance.compute + self.speaker.slack, self._hop) if self.speaker else self._hop
        )
        """Seconds of compute beyond which a hop risks being late."""
        crossfades = any(region.crossfades for region in engine.regions)
        self.governor = Governor(allowance.costs, self.limit, crossfades)
        self.figures = Statistics()
        self._trace = profile.trace if profile else None
        self._piece = np.zeros((math.ceil(self._hop * capture.rate), capture.channels), np.float32)
        self.consumed = self._first = capture.position if clocked else 0
        self._last = math.inf if seconds is None else self._first + round(seconds * capture.rate)
        self._busy, self._missed, self._in_gap = 0.0, False, False
        self._is_playing = True
        if self.speaker:
            self.speaker.start(self.consumed / capture.rate)
        for follower in self.followers.values():
            follower.start(self._captured_at())

    @property
    def seconds(self) -> float:
        return (self.consumed - self._first) / self.capture.rate

    @property
    def solver_steps(self) -> int:
        """What the user has set, or fewer under load."""
        return min(self.feed.controls.most_solver_steps(), self.governor.steps)

    @property
    def first_second(self) -> float:
        """Where on the capture ring's time the session began."""
        return self._first / self.capture.rate

    @property
    def is_done(self) -> bool:
        return self.consumed >= self._last

    def end_at(self, position: int) -> None:
        self._last = min(self._last, position)

    @property
    def _ready(self) -> int:
        """The master's position, up to which the followers have had time to deliver too."""
        ready = self.capture.position - self._held
        for follower in self.followers.values():
            if follower.is_waited_for and not follower.has_ended:
                ready = min(
                    ready, self.consumed + int(follower.waiting_seconds * self.capture.rate)
                )
        return int(min(ready, self._last))

    def _captured_at(self) -> float:
        """The clock's time of the master's next sample. Only a device has one."""
        offset = self.capture.best_offset() if self._clocked else 0
        return self.consumed / self.capture.rate - offset

    def pump(self) -> None:
        while (waiting := self._ready - self.consumed) > 0:
            is_paced = not self._clocked and self._is_playing
            if is_paced and self.speaker and not self.speaker.wants_more:
                break
            if self._clocked and self._ready < min(self._next_due, self._last):
                break  # waking cold caches costs more than the work, so do it once a hop
            if self._clocked and (lost := self._frames_to_skip(waiting)):
                self._skip(lost)
            else:
                self._step(min(waiting, len(self._piece)))
        if self.speaker and not self.is_done and self.speaker.keep_latency(self._clock()):
            self._gap("the devices' timing jumped")

    @property
    def _next_due(self) -> float:
        """The input position by which the plan says that more output is out."""
        released = self.feed.released[self._watched] / self._watched_rate
        seconds = released + self._wait + self.figures.lost_seconds
        return self._first + seconds * self.capture.rate - 0.5  # the half is against rounding

    def _frames_to_skip(self, waiting: int) -> int:
        """Input that was overwritten, or whose output is overdue and would take long to make."""
        hop = len(self._piece)
        if self.capture.position - self.consumed > self.capture.capacity * 0.9:
            return max(waiting - hop, 1)
        overdue = int(-self.speaker.seconds_ahead * self.capture.rate) if self.speaker else 0
        usual = self.allowance.costs[self.governor.steps]
        # Some overdue input stays, so that the splice comes out while output is still dropped.
        behind = min(overdue, waiting) // hop - math.ceil(self._wait / self._hop)
        return behind * hop if behind * max(usual, self.figures.latest) > self._hop else 0

    def _skip(self, count: int) -> None:
        seconds = count / self.capture.rate
        self.consumed += count
        self.figures.lost_seconds += seconds
        self.figures.late_hops += round(seconds / self._hop)
        if self.speaker:
            self.speaker.skip(seconds)
        for follower in self.followers.values():
            follower.skip(seconds)
        for name, record in self._recorders.items():
            spec = self.engine.output_specs[name]
            nothing = UNUSED if spec.kind == "tokens" else 0
            record(np.full((*spec.shape, round(seconds * spec.rate)), nothing, spec.dtype))
        self._gap("input was lost")

    def _step(self, count: int) -> None:
        began, piece = self._clock(), self._piece[:count]
        self.capture.fetch(self.consumed, piece)
        chunks = {self._master: piece.T}
        if self.followers:
            chunks |= self._read_followers(count / self.capture.rate)
        self.consumed += count
        self._deliver(self.feed.push(chunks, refuse_loud=False))
        peak = float(abs(piece).max())
        self.figures.input_peak = max(self.figures.input_peak, peak)
        self.figures.heard_anything |= peak > 0
        now = self._clock()
        self._busy += now - began
        if self.seconds - self.figures.lost_seconds >= (self.figures.hops + 0.9999) * self._hop:
            self._end_hop(now)

    def _read_followers(self, seconds: float) -> dict[str, Array]:
        chunks, captured_at = {}, self._captured_at()
        for port, follower in self.followers.items():
            was_late = follower.is_late
            chunks[port] = follower.read(seconds, captured_at)
            if follower.is_late and not was_late:
                self._gap(f"input '{port}' was late")
        return chunks

    def _deliver(self, ready: Mapping[str, Array]) -> None:
        if (watched := ready[self._watched]).size:
            if watched.dtype.kind == "f":
                self.figures.output_peak = max(self.figures.output_peak, float(abs(watched).max()))
            if self.speaker and self._is_playing and self.speaker.play(watched):
                self._missed = True
                self._gap("a hop was late")
            else:
                self._in_gap = False
        for name, record in self._recorders.items():
            if ready[name].size:
                record(ready[name])

    def _end_hop(self, now: float) -> None:
        seconds, self._busy = self._busy, 0.0
        self.figures.count_hop(seconds)
        self.figures.overruns += seconds > self.limit
        self.figures.late_hops += self._missed or (not self.speaker and seconds > self._hop)
        self._missed, steps = False, self.governor.steps
        self.governor.observe(now, seconds, self.solver_steps)
        if self.governor.steps != steps:
            for region in self.engine.regions:
                region.use(self.governor.steps)
            if self._trace:
                self._trace.add("audio", f"{self.governor.steps} solver steps", now)

    def _gap(self, cause: str) -> None:
        self.figures.dropouts += not self._in_gap
        self._in_gap = True
        if self._trace:
            self._trace.add("audio", cause, self._clock())
        if self._policy == "fail":
            raise RunError(
                f"{cause} at {self.seconds:.2f} s, and the overload policy is `fail`.\n"
                "Raise the slack option, or use `overload: conceal`."
            )

    def finish(self, records_the_rest: bool = False) -> None:
        """Process what was captured, and the graph's tail.

        Input without a clock may wait for seconds to be played. It is left out, or only recorded.
        """
        takes_all = self._clocked or records_the_rest
        self.end_at(max(self._ready, self.consumed) if takes_all else self.consumed)
        self._policy = "conceal"
        self._is_playing = self._clocked or self.is_done
        self.pump()
        if self.speaker:
            self.speaker.expect_tail()
        self._deliver(self.feed.flush())
        if self.speaker:
            self.speaker.drain(self.engine.output_specs[self._watched].channels)

    def latency_ms(self, device_in: float, device_out: float) -> dict[str, float]:
        planned = self.engine.plan.latency_of(self._watched)
        terms = {
            "device_in": device_in,
            "algorithmic": float(planned.algorithmic),
            "buffering": float(planned.rebuffering)
            + self._held / self.capture.rate
            + (self.speaker.buffering if self.speaker else 0),
            "compute": self.allowance.compute,
            "device_out": device_out,
        }
        sums = {
            "total": float(planned.wait) + self.allowance.compute,
            "end_to_end": sum(terms.values()),
        }
        return {name: round(seconds * 1000, 2) for name, seconds in (terms | sums).items()}

    def report(self) -> dict[str, Any]:
        figures = self.figures
        return {
            "seconds": round(self.seconds, 3),
            "hops": figures.hops,
            "late_hops": figures.late_hops,
            "overruns": figures.overruns,
            "dropouts": figures.dropouts,
            "lost_seconds": round(figures.lost_seconds, 3),
            "hop_ms": figures.hop_ms() | {"allowed": round(self.limit * 1000, 3)},
            "threads": self.feed.engine.threads,
            "solver_steps": self.solver_steps,
            "drift_ppm": round(self.speaker.keeper.drift * 1e6, 1) if self.speaker else 0.0,
            "followers": {port: each.report() for port, each in self.followers.items()},
            "bad_samples": self.feed.bad_samples,
            "muted_chunks": self.speaker.muted_chunks if self.speaker else 0,
            "slow_node_drops": self.feed.slow_node_drops,
        }
