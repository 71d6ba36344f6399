"""Places a graph's output in the playback ring, a fixed time after its input was captured."""

from __future__ import annotations

import statistics

import numpy as np

from hopline.graph.spec import Spec
from hopline.live.drift import TOLERANCE, AdaptiveResampler, LatencyKeeper
from hopline.live.rings import Capture, Playback
from hopline.program.value import Array

_ENDED_SECONDS = 0.3  # without sound, which is more than a late hop would explain
_RUNAWAY = 16  # 24 dB over full scale


def _spread(offsets: list[float], side: int) -> float:
    """How much later (-1) or earlier (+1) than usual nearly all callbacks stay within."""
    return abs(float(np.percentile(offsets, 50 + 48 * side)) - statistics.median(offsets))


class Speaker:
    """Holds the time from input to output steady, through jitter and drifting clocks.

    Without `capture`, the input has no clock of its own, and the speaker's sets the pace.
    """

    def __init__(
        self,
        playback: Playback,
        capture: Capture | None,
        spec: Spec,
        inside: float,
        slack: float | None,
        least_latency: float = 0,
    ) -> None:
        """`inside` is the longest that a sample takes through the graph, compute included."""
        self.playback, self._capture, self._rate = playback, capture, float(spec.rate)
        self._resampler = AdaptiveResampler(int(spec.rate), playback.rate, spec.channels)
        self.keeper, self.muted_chunks = LatencyKeeper(), 0
        if slack is None:
            slack = TOLERANCE + _spread(list(playback.offsets), 1)
            slack += _spread(list(capture.offsets), -1) if capture else 0
        self.slack = slack = max(slack, least_latency - inside)
        self.buffering = slack + playback.block / playback.rate + self._resampler.delay
        """Seconds added for the devices' blocks, jitter and drift. The input's block is its own."""
        self._lead = inside + self.buffering + (capture.block / capture.rate if capture else 0)
        self._given = 0.0  # the input's time, up to which output has been handed over

    def start(self, input_time: float) -> None:
        self._given = input_time
        if self._capture:
            offsets = (
                statistics.median(list(ring.offsets)[-64:])
                for ring in (self._capture, self.playback)
            )
            self._shift(-self._error(*offsets))
        else:
            self.playback.move_to(self.playback.position + round(self._lead * self.playback.rate))

    def _error(self, captured: float, played: float) -> float:
        """The seconds of latency too many, given each ring's offset from the clock."""
        written = self.playback.written / self.playback.rate
        return (written - played) - (self._given - self._resampler.held - captured) - self._lead

    def _shift(self, seconds: float) -> None:
        self.playback.move_to(self.playback.written + round(seconds * self.playback.rate))

    def keep_latency(self, now: float) -> bool:
        """Returns whether it had to jump."""
        if not self._capture:
            return False
        jump = self.keeper.observe(
            now, self._error(self._capture.offsets[-1], self.playback.offsets[-1])
        )
        self._resampler.correction = self.keeper.correction
        if jump:
            self._shift(-jump)
        return bool(jump)

    @property
    def seconds_ahead(self) -> float:
        return (self.playback.written - self.playback.position) / self.playback.rate

    def playing(self, now: float) -> float:
        """The input's time of what the device is being given. It runs on past the last sound."""
        played = self.playback.offsets[-1] + now
        ahead = self.playback.written / self.playback.rate - played
        return self._given - self._resampler.held - ahead

    @property
    def wants_more(self) -> bool:
        return self.seconds_ahead < self._lead

    def skip(self, seconds: float) -> None:
        """Input was lost: leave its place empty."""
        self._given += seconds
        self._shift(seconds)

    def expect_tail(self) -> None:
        """A film's sound may end long before its pictures, and we learn of it only at the end.

        The graph's tail is then not late, and must not set back the time that the pictures follow.
        """
        if not self._capture and self.seconds_ahead < -_ENDED_SECONDS:
            self.skip(self._lead - self.seconds_ahead)

    def play(self, steps: Array) -> bool:
        """Returns whether it came late."""
        self._given += steps.shape[1] / self._rate
        if steps.size and not abs(steps).max() <= _RUNAWAY:  # clipped, it would be a full blast
            self.muted_chunks, steps = self.muted_chunks + 1, np.zeros_like(steps)
        frames = self._resampler.process(steps).clip(-1, 1)
        if frames.shape[1] not in (1, self.playback.channels):
            frames = frames.mean(1, keepdims=True)
        if not self._capture and self.seconds_ahead < 0:  # a file can wait, so nothing is dropped
            self.start(self._given)
            self.playback.place(frames)
            return True
        return self.playback.place(frames) > 0

    def drain(self, channels: int) -> None:
        self.play(np.zeros((channels, round(self._resampler.delay * self._rate)), np.float32))
