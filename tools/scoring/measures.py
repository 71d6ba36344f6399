"""Measures that compare a mono signal with a reference of the same length, by arithmetic alone."""

from __future__ import annotations

import numpy as np

from hopline.program.value import Array

OCTAVE_CENTRES_HZ = (125, 250, 500, 1000, 2000, 4000, 8000, 16000)
TOP_BAND_HZ = 8500  # clear of the edge of anything that was processed at 16 kHz
_NO_ENERGY = 1e-20  # keeps the ratios finite for silence


def _decibels(energy: float, reference_energy: float) -> float:
    return float(10 * np.log10((energy + _NO_ENERGY) / (reference_energy + _NO_ENERGY)))


def _without_offset(signal: Array) -> Array:
    return np.asarray(signal.astype(np.float64) - signal.mean())


def si_sdr(clean: Array, heard: Array) -> float:
    """The scale-invariant ratio of signal to distortion, in dB."""
    clean, heard = _without_offset(clean), _without_offset(heard)
    target = clean * (heard @ clean) / (clean @ clean + _NO_ENERGY)
    return _decibels(float(target @ target), np.square(heard - target).sum())


def top_band_si_sdr(clean: Array, heard: Array, rate: int) -> float:
    """SI-SDR of what lies above 8.5 kHz."""
    is_above = np.fft.rfftfreq(len(clean), 1 / rate) >= TOP_BAND_HZ
    clean, heard = (np.fft.irfft(np.fft.rfft(x) * is_above, len(x)) for x in (clean, heard))
    return si_sdr(clean, heard)


def level_change(reference: Array, heard: Array) -> float:
    """By how many dB `heard` is louder. A constant offset does not count."""
    reference, heard = _without_offset(reference), _without_offset(heard)
    return _decibels(float(heard @ heard), float(reference @ reference))


def octave_changes(reference: Array, heard: Array, rate: int) -> dict[int, float]:
    """By how many dB `heard` is louder in each octave band, by the band's centre in Hz.

    The highest band may end early, at half the sample rate.
    """
    hertz = np.fft.rfftfreq(len(reference), 1 / rate)
    before, after = (abs(np.fft.rfft(_without_offset(x))) ** 2 for x in (reference, heard))
    changes = {}
    for centre in OCTAVE_CENTRES_HZ:
        if centre <= rate / 2:
            in_band = (centre / 2**0.5 <= hertz) & (hertz < centre * 2**0.5)
            changes[centre] = _decibels(after[in_band].sum(), before[in_band].sum())
    return changes
