"""The spectra of a whole file and of its result, which the studio draws as its timeline."""

from __future__ import annotations

import math

import numpy as np

from hopline.program.value import Array

# These agree with studio/spectrogram.js, so that a file looks as live sound does.
_COLUMNS, _HIGHEST_HERTZ, _WINDOWS_A_SECOND = 900, 12000, 30
_QUIETEST, _LOUDEST = -102, -30  # dB
_MOST_WINDOWS = 8  # that one column averages, so that a long file costs no more than a short one


class Overview:
    """Takes (2, samples) in blocks of any length: the input, and the result."""

    def __init__(self, rate: int, seconds: float) -> None:
        self._size = size = 2 ** round(math.log2(rate / _WINDOWS_A_SECOND))
        self._window = np.blackman(size) / size
        bins = min(math.ceil(_HIGHEST_HERTZ * size / rate) + 2, size // 2)
        self.layout = {"rate": rate, "window": size, "columns": _COLUMNS, "bins": bins}
        samples = rate * seconds
        self._each = min(max(round(samples / _COLUMNS / size), 1), _MOST_WINDOWS)
        count = _COLUMNS * self._each
        # Silence leads in, so that the window which starts at a position is centred on it.
        self._starts = ((np.arange(count) + 0.5) * samples / count).astype(int)
        self._kept, self._kept_from = np.zeros((2, size // 2), np.float32), 0
        self._power, self._done = np.zeros((2, _COLUMNS, bins)), 0

    def add(self, block: Array) -> None:
        kept = np.concatenate([self._kept, block], 1)
        last_start = self._kept_from + kept.shape[1] - self._size
        until = int(np.searchsorted(self._starts, last_start, "right"))
        for index in range(self._done, until):
            window = kept[:, self._starts[index] - self._kept_from :][:, : self._size]
            spectrum = np.fft.rfft(window * self._window)[:, : self._power.shape[2]]
            self._power[:, index // self._each] += abs(spectrum) ** 2
        self._done, self._kept = until, kept[:, -self._size :]
        self._kept_from += kept.shape[1] - self._kept.shape[1]

    def levels(self) -> Array:
        """Ends the signal. Gives bytes of (side, column, bin), from the quietest to the loudest."""
        self.add(np.zeros((2, self._size), np.float32))
        decibels = 10 * np.log10(self._power / self._each + 1e-20)
        shares = (decibels - _QUIETEST) / (_LOUDEST - _QUIETEST)
        return np.asarray(255 * shares.clip(0, 1), np.uint8)
