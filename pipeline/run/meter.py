"""Measures the loudness of a whole signal, as ITU-R BS.1770 defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hopline.program.value import FLOAT, Array
from hopline.runtime.queue import StepQueue

_STEPS_A_SECOND, _STEPS_A_BLOCK = 10, 4  # blocks of 400 ms begin every 100 ms
_OFFSET_LU = -0.691
_SILENCE = 10 ** ((-70 - _OFFSET_LU) / 10)
_OPENING_STEPS = 30


def _k_weighting(hertz: Array, rate: int) -> Array:
    """The power that the standard's shelf and high-pass filters pass at each frequency."""

    def section(corner: float, q: float, high: float, middle: float, low: float) -> Array:
        s = 1j * np.tan(np.pi * hertz / rate) / math.tan(math.pi * corner / rate)
        return np.asarray(abs((high * s**2 + middle * s / q + low) / (s**2 + s / q + 1)) ** 2)

    warped = math.tan(math.pi * 38.135 / rate)
    passband = 1 + warped / 0.5003 + warped**2  # the standard does not scale this one to unity
    weights = section(38.135, 0.5003, passband, 0, 0)
    return weights * section(1681.97, 0.7072, 1.5849, 1.2587, 1) if rate > 3400 else weights


def _lufs(powers: Array) -> float:
    return 10 * math.log10(powers.mean()) + _OFFSET_LU


class LoudnessMeter:
    """Keeps one number for each 100 ms. A reading is None if there was nothing to hear."""

    def __init__(self, rate: int, channel_weights: Sequence[float]) -> None:
        self._step = max(rate // _STEPS_A_SECOND, 1)
        self._waiting = StepQueue((len(channel_weights),), FLOAT)
        self._powers: list[float] = []
        # The weighting is applied to each step's spectrum, which needs no recursive filter.
        weighting = _k_weighting(abs(np.fft.fftfreq(self._step, 1 / rate)), rate)
        self._weights = np.outer(channel_weights, weighting) / self._step**2

    def add(self, samples: Array) -> None:
        """Takes (channels, n)."""
        self._waiting.put(samples)
        while len(self._waiting) >= self._step:
            spectra = np.fft.fft(self._waiting.take(self._step).astype(np.float64))
            self._powers.append(float((abs(spectra) ** 2 * self._weights).sum()))

    @property
    def seconds(self) -> float:
        return len(self._powers) / _STEPS_A_SECOND

    def _blocks(self) -> Array:
        """Those that are not silent. A signal that is shorter than a block counts as one."""
        if not self._powers:
            return np.zeros(0)
        count = min(_STEPS_A_BLOCK, len(self._powers))
        blocks = np.convolve(self._powers, np.full(count, 1 / count), "valid")
        return np.asarray(blocks[blocks > _SILENCE])

    def integrated(self) -> float | None:
        """In LUFS. Blocks that are 10 LU under the mean are pauses, and do not count."""
        blocks = self._blocks()
        return _lufs(blocks[blocks > blocks.mean() / 10]) if blocks.size else None

    def opening(self) -> float | None:
        """That of the first three seconds of sound. The first voice may be 20 LU under the mean."""
        blocks = self._blocks()
        if not blocks.size:
            return None
        first = blocks[blocks > blocks.mean() / 100][:_OPENING_STEPS]
        return _lufs(first[first > first.mean() / 10])
