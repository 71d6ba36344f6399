"""Inputs of sound that follow the master: each gives the samples that go with the master's."""

from __future__ import annotations

import math

import numpy as np

from hopline.live.drift import TOLERANCE, AdaptiveResampler, LatencyKeeper
from hopline.live.rings import Capture
from hopline.program.value import FLOAT, Array
from hopline.runtime.queue import StepQueue


class Follower:
    """An input that has no clock of its own, such as a file. It is read at the master's pace.

    When it runs dry it is silent, and it goes on where it stopped once `refill` seconds wait.
    """

    lateness = 0.0
    """Seconds after the master's samples by which the matching ones of this input have come."""
    drift = 0.0
    """The share by which its clock is faster than the master's."""

    def __init__(self, capture: Capture, refill: float = 0, is_waited_for: bool = False) -> None:
        """If it `is_waited_for`, the master goes no further than it, and so it is never late."""
        self.capture, self._refill, self.is_waited_for = capture, refill, is_waited_for
        self.position = 0
        """Where in the ring the next frame is read."""
        self.has_ended = self.is_late = False
        self.late_seconds = 0.0
        self._has_begun = False
        self._master_seconds, self._given = 0.0, 0

    @property
    def waiting_seconds(self) -> float:
        return (self.capture.position - self.position) / self.capture.rate

    def start(self, now: float) -> None:
        """`now` is when the master's first sample was captured."""

    def read(self, seconds: float, now: float) -> Array:
        """(channels, n), to go with this many seconds of the master that were captured at `now`."""
        self._master_seconds += seconds
        count = round(self._master_seconds * self.capture.rate) - self._given
        self._given += count
        return self._next(count, now)

    def skip(self, seconds: float) -> None:
        """The master has lost this much."""
        self.position = min(
            self.position + round(seconds * self.capture.rate), self.capture.position
        )

    def report(self) -> dict[str, float]:
        return {
            "late_seconds": round(self.late_seconds, 3),
            "drift_ppm": round(self.drift * 1e6, 1),
        }

    def _next(self, count: int, now: float) -> Array:
        frames = np.zeros((count, self.capture.channels), FLOAT)
        is_dry = self.is_late or not self._has_begun
        is_refilling = is_dry and self.waiting_seconds < self._refill and not self.has_ended
        ready = 0 if is_refilling else min(count, self.capture.position - self.position)
        self.capture.fetch(self.position, frames[:ready])
        self.position += ready
        self._has_begun |= ready > 0
        self._note_missing(count - ready if self._has_begun and not self.has_ended else 0)
        return frames.T

    def _note_missing(self, count: int) -> None:
        self.is_late = count > 0
        self.late_seconds += count / self.capture.rate


class DeviceFollower(Follower):
    """A second device. Its samples are matched with the master's by when they were captured.

    Its clock drifts against the master's, so it is resampled. What comes too late is left out.
    """

    def __init__(self, capture: Capture, slack: float | None) -> None:
        """Its ring must have been running for a moment. Without `slack`, jitter is measured."""
        super().__init__(capture)
        self._resampler = AdaptiveResampler(capture.rate, capture.rate, capture.channels)
        self._resampled = StepQueue((capture.channels,), FLOAT)
        self._keeper = LatencyKeeper()
        if slack is None:
            offsets = list(capture.offsets)
            slack = TOLERANCE + max(offsets) - float(np.percentile(offsets, 2))
        self.lateness = slack + capture.block / capture.rate + self._resampler.delay

    def start(self, now: float) -> None:
        self.position = round((now + self.capture.best_offset()) * self.capture.rate)

    def skip(self, seconds: float) -> None:
        self.position += round(seconds * self.capture.rate)

    def _next(self, count: int, now: float) -> Array:
        self._keep_in_step(now)
        missing = 0
        while (wanted := count - len(self._resampled)) > 0:
            size = math.ceil(wanted / (1 + self._resampler.correction))
            frames = np.zeros((size, self.capture.channels), FLOAT)
            waiting = self.capture.position - self.position
            ready = min(max(waiting, 0), size) if waiting < self.capture.capacity else 0
            self.capture.fetch(self.position, frames[:ready])
            self.position += size
            missing += size - ready
            self._resampled.put(self._resampler.process(frames.T).T)
        self._note_missing(missing)
        return self._resampled.take(count)

    def _keep_in_step(self, now: float) -> None:
        rate = self.capture.rate
        seconds = (self.position - len(self._resampled)) / rate - self._resampler.held
        captured_at = seconds - self.capture.best_offset()
        # The master's seconds go on steadily, even where its own timing jumps.
        jump = self._keeper.observe(self._master_seconds, now - captured_at)
        self.position += round(jump * rate)
        self._resampler.correction, self.drift = self._keeper.correction, self._keeper.drift
