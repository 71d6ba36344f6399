"""Two devices have two clocks. This keeps the time from input to output where it was planned."""

from __future__ import annotations

import math
import statistics
from collections import deque
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.program.value import FLOAT, Array
from hopline.runtime.queue import StepQueue
from hopline.sinc import polyphase_filters

_QUALITY, _PHASES = 24, 256
TOLERANCE = 0.003
"""Seconds that the latency may stray. Further than this, it is put right by a jump."""
_DEAD_BAND = 0.001  # seconds. Until the error first exceeds this, the sound is not resampled
_JUMP_AFTER, _STEER_EVERY = 0.25, 1.0  # seconds
_PROPORTIONAL, _INTEGRAL = 0.2, 0.01  # the gains of the controller that steers the rate
_MOST_CORRECTION = 0.002  # as a share of the rate


class AdaptiveResampler:
    """Copies bit for bit while the rates are equal and no correction has been asked for."""

    def __init__(self, rate: int, new_rate: int, channels: int) -> None:
        ratio = Fraction(new_rate, rate)
        self._rate, self._step = rate, float(1 / ratio)
        self._reach = math.ceil(_QUALITY / min(ratio, Fraction(1)))
        table = polyphase_filters(_PHASES, self._reach, _QUALITY, ratio)
        self._filters, self._slopes = table, np.vstack([table[1:], np.roll(table[0], 1)]) - table
        self._waiting = StepQueue((channels,), FLOAT)
        self._waiting.put_zeros(self._reach - 1)
        self._phase = 0.0
        self.correction = 0.0
        """The share of extra output to make."""

    @property
    def delay(self) -> float:
        return self._reach / self._rate

    @property
    def held(self) -> float:
        """Seconds of input that have gone in and not come out."""
        return (len(self._waiting) - self._reach + 1 - self._phase) / self._rate

    def process(self, steps: Array) -> Array:
        """(channels, n) in, (m, channels) out."""
        self._waiting.put(steps)
        step, given = self._step / (1 + self.correction), self._waiting.peek(len(self._waiting))
        whole_windows = given.shape[1] - 2 * self._reach + 1
        count = max(math.ceil((whole_windows - self._phase) / step - 1e-9), 0)
        if not count or (step == 1 and not self._phase):
            made = given[:, self._reach - 1 : self._reach - 1 + count].T
        else:
            starts, phases = np.divmod((self._phase + step * np.arange(count)) * _PHASES, _PHASES)
            rows = phases.astype(int)
            # Each output's filter lies between two rows of the table.
            filters = self._slopes.take(rows, 0)
            filters *= (phases - rows).astype(FLOAT)[:, None]
            filters += self._filters.take(rows, 0)
            windows = sliding_window_view(given, 2 * self._reach, 1)[:, starts.astype(int)]
            made = np.einsum("cnt,nt->nc", windows, filters)
        whole, self._phase = divmod(self._phase + step * count, 1)
        self._waiting.take(int(whole))
        return made


class LatencyKeeper:
    """Turns noisy readings of the latency's error into a rate correction, or a jump."""

    def __init__(self) -> None:
        self.correction = self.drift = 0.0
        self._strayed = deque[tuple[float, float]]()
        self._readings: list[float] = []
        self._steered_at: float | None = None
        self._engaged = False

    def observe(self, now: float, error: float) -> float:
        """`error` is the seconds of latency too many. Returns those to drop at once, mostly 0."""
        # Callbacks come late and then in bursts. Only an error that stays is real.
        if abs(error) <= TOLERANCE or (self._strayed and error * self._strayed[-1][1] < 0):
            self._strayed.clear()
        else:
            self._strayed.append((now, error))
            if now - self._strayed[0][0] >= _JUMP_AFTER and len(self._strayed) > 4:
                jump = statistics.median(error for _, error in self._strayed)
                self._strayed.clear()
                self._readings.clear()
                return jump
        self._readings.append(error)
        self._steered_at = self._steered_at or now
        if now - self._steered_at >= _STEER_EVERY:
            if abs(typical := statistics.median(self._readings)) <= 2 * TOLERANCE:
                self._steer(typical)
            self._readings.clear()
            self._steered_at = now
        return 0.0

    def _steer(self, error: float) -> None:
        self._engaged |= abs(error) > _DEAD_BAND
        if self._engaged:
            self.drift = _limited(self.drift + _INTEGRAL * error * _STEER_EVERY)
            self.correction = -_limited(self.drift + _PROPORTIONAL * error)


def _limited(correction: float) -> float:
    return max(min(correction, _MOST_CORRECTION), -_MOST_CORRECTION)
