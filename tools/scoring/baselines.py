"""What can be done for 16 kHz speech without a model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.program.value import Array

_WINDOW, _HOP, _UPPER = 512, 256, slice(128, 256)
_HANN = np.hanning(_WINDOW + 1)[:-1]
_ITERATIONS = 32


def _spectra(signal: Array, taper: Array) -> Array:
    frames = sliding_window_view(np.pad(signal, (_HOP, _WINDOW - 1)), _WINDOW)[::_HOP]
    return np.fft.rfft(frames * taper)


def _distance(wanted: Array, heard: Array, floor: float) -> float:
    difference = 10 * np.log10((heard + floor) / (wanted + floor))
    return float(np.sqrt(np.square(difference).mean(1)).mean())


def _powers(clean: Array) -> tuple[Array, float]:
    """With a floor 80 dB under their mean."""
    powers = abs(_spectra(clean, _HANN)) ** 2
    return powers, float(powers.mean() * 1e-8)


def upper_distance(clean: Array, heard: Array) -> float:
    """The log-spectral distance from 4 to 8 kHz, in dB: RMS over bins, mean over frames."""
    wanted, floor = _powers(clean)
    return _distance(wanted[:, _UPPER], _powers(heard)[0][:, _UPPER], floor)


def tuned_folding(references: Sequence[Array]) -> Callable[[Array], Array]:
    """Mirrors the low band upwards, with the gains at 4, 6 and 8 kHz that suit these best."""
    spectra = [(powers[::4], floor) for powers, floor in map(_powers, references)]

    def distance(knots: Sequence[float]) -> float:
        gains = 10 ** (np.interp(range(128), (0, 64, 128), knots) / 10)
        return sum(_distance(p[:, _UPPER], p[:, 128:0:-1] * gains, floor) for p, floor in spectra)

    best: Sequence[float] = (-10, -20, -30)
    for step in (16, 8, 8, 4, 2, 1):
        best = min(itertools.product(*((x - step, x, x + step) for x in best)), key=distance)

    def fold(narrow: Array) -> Array:
        hertz = np.fft.rfftfreq(len(narrow), 1 / 16000)
        gains = 10 ** (np.interp(hertz, (4000, 6000, 8000), best) / 20) * (hertz >= 4000)
        mirrored = np.fft.rfft(narrow * (1 - 2 * (np.arange(len(narrow)) % 2)))
        return np.asarray(narrow + np.fft.irfft(mirrored * gains, len(narrow)), np.float32)

    return fold


def griffin_lim(signal: Array, through_mel: bool) -> Array:
    """Each frame's phase is iterated against the frames before it, with no look-ahead."""
    taper = np.sqrt(_HANN)
    magnitudes = abs(_spectra(signal, taper))
    if through_mel:
        from hopline.models.spectral import mel_filters

        filters = mel_filters(16000, _WINDOW, 80, 0, 8000).numpy()
        magnitudes = (magnitudes @ filters.T @ np.linalg.pinv(filters, 1e-3).T).clip(min=0)
    made = np.zeros((len(magnitudes) + 1) * _HOP)
    for index, magnitude in enumerate(magnitudes):
        so_far, frame = made[index * _HOP :][:_WINDOW], np.zeros(_WINDOW)
        for _ in range(_ITERATIONS):
            phase = np.angle(np.fft.rfft((so_far + frame) * taper))
            frame = np.fft.irfft(magnitude * np.exp(1j * phase)) * taper
        so_far += frame
    return made[_HOP:][: len(signal)].astype(np.float32)
