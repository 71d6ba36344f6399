"""A microphone and a speaker on a simulated clock, with the real session between them."""

import heapq

import numpy as np

from hopline.live.budget import Allowance
from hopline.live.rings import Capture, Playback
from hopline.live.session import Session
from hopline.runtime.engine import Engine


class Room:
    """`signal(times)` is what the microphone hears. `cost(steps)` is the seconds that a hop takes."""

    def __init__(
        self,
        graph,
        signal,
        rate,
        out_rate=None,
        block=0.005,
        ppm=0,
        jitter=0,
        cost=lambda steps: 0,
        levels=(0,),
    ):
        self.now, self._signal, self._jitter, self._rng = (
            0.0,
            signal,
            jitter,
            np.random.default_rng(0),
        )
        self.capture, self.playback = (
            Capture(rate, 1, self.clock),
            Playback(out_rate or rate, 1, self.clock),
        )
        self._speeds = {"in": rate, "out": (out_rate or rate) * (1 + ppm * 1e-6)}
        self._sizes = {"in": round(block * rate), "out": round(block * self.playback.rate)}
        self._events = [(block, "in", 0), (0.3 * block, "out", 0)]
        heapq.heapify(self._events)
        self.played, self.session, self.deaf_until = [], None, 0.0
        self.engine = engine = Engine(graph._plan(rate, 1, "native"), live=True)
        for region in engine.regions:
            for steps in levels:
                region.prepare(steps)
        self.run(1)
        allowance = Allowance(
            1.5 * cost(levels[0]), {steps: cost(steps) or 1e-9 for steps in levels}
        )
        self.session = Session(
            engine, allowance, self.capture, playback=("output", self.playback), clock=self.clock
        )
        step = engine.run

        def costly(*slots, **options):
            before = sum(region.runner.hops for region in engine.regions[:1])
            step(*slots, **options)
            hops = sum(region.runner.hops for region in engine.regions[:1]) - before
            self._pass(self.now + hops * cost(self.session.governor.steps))

        engine.run = costly

    def clock(self):
        return self.now

    def stall(self, seconds):
        """The real-time thread stops. The devices do not."""
        self._pass(self.now + seconds)

    def _pass(self, until):
        while self._events[0][0] <= until:
            self._callback()
        self.now = until

    def _callback(self):
        due, side, position = heapq.heappop(self._events)
        self.now, size, speed = max(self.now, due), self._sizes[side], self._speeds[side]
        if side == "out":
            self.playback.read(block := np.empty((size, 1), "f"))
            self.played.append(block[:, 0])
        elif due >= self.deaf_until:
            self.capture.write(
                self._signal((position + np.arange(size)) / speed).astype("f")[:, None]
            )
        following = (position + size * (2 if side == "in" else 1.3)) / speed
        heapq.heappush(
            self._events, (following + self._jitter * self._rng.random(), side, position + size)
        )

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self._callback()
            if self.session:
                self.session.pump()

    def heard(self, seconds):
        """The latest output, and the time at which each sample was due to be played."""
        speed, size = self._speeds["out"], self._sizes["out"]
        sound = np.concatenate(self.played[-int(seconds * speed / size) :])
        return sound, (np.arange(-len(sound), 0) + len(self.played) * size + 0.3 * size) / speed

    def planned(self):
        """From a sound at the microphone to its leaving the playback ring."""
        latency = self.session.latency_ms(self._sizes["in"] / self._speeds["in"], 0)
        return latency["end_to_end"] / 1000

    def measured(self, hertz):
        """The latency of a sine of this frequency, which must be under its period."""
        sound, times = self.heard(1)
        basis = np.stack([np.sin(2 * np.pi * hertz * times), np.cos(2 * np.pi * hertz * times)], 1)
        a, b = np.linalg.lstsq(basis, sound)[0]
        return np.arctan2(-b, a) % (2 * np.pi) / (2 * np.pi * hertz)
