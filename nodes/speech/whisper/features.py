"""The log-Mel spectrogram that Whisper's encoder is given."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.models.speech.utterances import Samples
from hopline.program.value import FLOAT, Array

_LEAST_POWER, _DECADES = 1e-10, 8  # the range that Whisper was trained with, under the peak


@dataclass(frozen=True)
class MelSpectrogram:
    """As a checkpoint's feature extractor makes it, without the work on the padding."""

    filters: Array
    """(bins, bands)."""
    fft_size: int
    hop: int
    frames: int
    """Of the encoder's window. Each is two hops long."""

    @property
    def frame_samples(self) -> int:
        return 2 * self.hop

    def __call__(self, samples: Samples) -> Array:
        """(frames, bands, 5): the Mel frames that each of the encoder's frames sees."""
        hops = 2 * self.frames
        length = min(len(samples) + 2 * self.fft_size, hops * self.hop)
        padded = np.pad(samples.astype(float), (0, length - len(samples)))
        centred = np.pad(padded, self.fft_size // 2, "reflect")
        windows = sliding_window_view(centred, self.fft_size)[:: self.hop][:hops]
        power = abs(np.fft.rfft(windows * np.hanning(self.fft_size + 1)[:-1])) ** 2
        # A matrix product would wake the threads of NumPy's BLAS, which then spin on our cores.
        bands = np.einsum("tf,fb->bt", power, self.filters)
        logs = np.full((len(bands), hops), np.log10(_LEAST_POWER))
        logs[:, : len(power)] = np.log10(np.maximum(bands, _LEAST_POWER))
        scaled = (np.maximum(logs, logs.max() - _DECADES) + 4) / 4
        around = sliding_window_view(np.pad(scaled.astype(FLOAT), ((0, 0), (2, 1))), 5, axis=1)
        return around[:, ::2].swapaxes(0, 1)
