"""A microphone and a speaker on a simulated clock, with the real session between them."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hopline.api.graph import Graph
from hopline.engine.engine import Engine
from hopline.live.budget import Allowance
from hopline.live.rings import Capture, Playback
from hopline.live.session import Session
from hopline.program.value import Array

_REMEMBERED_SECONDS = 10


class Room:
    """The microphone hears `signal(times)`, and a hop takes `cost(solver steps)` seconds."""

    def __init__(
        self,
        graph: Graph,
        signal: Callable[[Array], Array],
        rate: int,
        out_rate: int | None = None,
        block: float = 0.005,
        ppm: float = 0,
        jitter: float = 0,
        cost: Callable[[int], float] = lambda _: 0,
        levels: Sequence[int] = (0,),
    ) -> None:
        self.now = self.deaf_until = 0.0
        self._signal, self._jitter, self._rng = signal, jitter, np.random.default_rng(0)
        self.capture = Capture(rate, 1, self.clock)
        self.playback = Playback(out_rate or rate, 1, self.clock)
        self._speeds = {"in": rate, "out": self.playback.rate * (1 + ppm * 1e-6)}
        self._sizes = {"in": round(block * rate), "out": round(block * self.playback.rate)}
        self._events = sorted([(block, "in", 0), (0.3 * block, "out", 0)])
        self.played = deque[Array](maxlen=round(_REMEMBERED_SECONDS / block))
        self.engine = engine = Engine(graph.plan_at(rate, 1, "native"), live=True)
        for region in engine.regions:
            for steps in levels:
                region.prepare(steps)
        while self.now < 1:
            self._callback()
        costs = {steps: cost(steps) or 1e-9 for steps in levels}
        self.session = Session(
            engine, Allowance(1.5 * cost(levels[0]), costs), self.capture,
            playback=("output", self.playback), clock=self.clock,
        )  # fmt: skip
        push = self.session.feed.push

        def costly_push(*arguments: Any, **options: Any) -> dict[str, Array]:
            before = sum(region.hops for region in engine.regions[:1])
            ready = push(*arguments, **options)
            hops = sum(region.hops for region in engine.regions[:1]) - before
            self.stall(hops * cost(self.session.solver_steps))
            return ready

        self.session.feed.push = costly_push  # type: ignore[method-assign]

    def clock(self) -> float:
        return self.now

    def stall(self, seconds: float) -> None:
        """The real-time thread stops. The devices do not."""
        until = self.now + seconds
        while self._events[0][0] <= until:
            self._callback()
        self.now = until

    def _callback(self) -> None:
        due, side, position = heapq.heappop(self._events)
        self.now, size, speed = max(self.now, due), self._sizes[side], self._speeds[side]
        if side == "out":
            self.playback.read(block := np.empty((size, 1), "f"))
            self.played.append(block[:, 0])
        elif due >= self.deaf_until:
            times = (position + np.arange(size)) / speed
            self.capture.write(self._signal(times).astype("f")[:, None])
        following = (position + size * (2 if side == "in" else 1.3)) / speed
        following += self._jitter * self._rng.random()
        heapq.heappush(self._events, (following, side, position + size))

    def run(self, seconds: float) -> None:
        until = self.now + seconds
        while self.now < until:
            self._callback()
            self.session.pump()

    def heard(self, seconds: float) -> tuple[Array, Array]:
        """The latest output, and the time at which each sample was due to be played."""
        speed, size = self._speeds["out"], self._sizes["out"]
        audio = np.concatenate([*self.played][-int(seconds * speed / size) :])
        return audio, (np.arange(-len(audio), 0) + self.playback.position + 0.3 * size) / speed

    def planned(self) -> float:
        """From a sound at the microphone to its leaving the playback ring."""
        latency = self.session.latency_ms(self._sizes["in"] / self._speeds["in"], 0)
        return latency["end_to_end"] / 1000

    def measured(self, hertz: float) -> float:
        """The latency of a sine of this frequency, which must be under its period."""
        audio, times = self.heard(1)
        basis = np.stack([np.sin(2 * np.pi * hertz * times), np.cos(2 * np.pi * hertz * times)], 1)
        a, b = np.linalg.lstsq(basis, audio)[0]
        return float(np.arctan2(-b, a) % (2 * np.pi) / (2 * np.pi * hertz))
