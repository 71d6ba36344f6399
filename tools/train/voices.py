"""Clips of clean speech, varied on the fly. A clip depends only on the generator passed in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hopline.tools.train.excerpts import Recordings, Signal

Draw = Callable[[np.random.Generator, int], Signal]
RATE = 16000
_STRETCHES = (27 / 32, 7 / 8, 15 / 16, 1, 1, 1, 9 / 8, 5 / 4)  # keep FFT sizes smooth


def rms(signal: Signal) -> float:
    return float(np.sqrt(np.mean(np.square(signal)) + 1e-12))


def from_db(value: Signal | float) -> Signal:
    gain: Signal = np.power(10.0, np.asarray(value) / 20)
    return gain


def stacked(clips: Iterable[Sequence[Signal]]) -> list[Signal]:
    """A batch: for each part of a clip, that part of all the clips."""
    return [np.stack(parts).astype(np.float32) for parts in zip(*clips, strict=True)]


class Voices:
    """A subclass is a corruption: its `clip` gives what a model hears, and what it should say."""

    def __init__(self, speech: Recordings, length: int) -> None:
        self._speech, self._length, self._rate = speech, length, speech.rate
        self._hertz = np.fft.rfftfreq(length, 1 / self._rate)
        self._octaves = np.log2(np.maximum(self._hertz, 30) / 1000)

    def batch(self, rng: np.random.Generator, size: int) -> list[Signal]:
        return stacked(self.clip(rng) for _ in range(size))

    def clip(self, rng: np.random.Generator) -> tuple[Signal, ...]:
        voice = self._spoken(rng)
        return voice, voice

    def _spoken(self, rng: np.random.Generator) -> Signal:
        """Mostly speech, close to how it was recorded, at an everyday level."""
        spectra = [self._stretched(rng, self._speech.excerpt) for _ in range(2)]
        livelier = max(spectra, key=lambda spectrum: float(abs(spectrum).sum()))
        voice = self._signal(livelier * self._equaliser(rng, 3, rng.normal(0, 0.6)))
        return voice * from_db(rng.uniform(-34, -20))

    def _voice(self, rng: np.random.Generator, band: Signal | float = 1) -> Signal:
        """Strongly varied, and with pauses."""
        voice = self._stretched(rng, self._speech.excerpt)
        voice = voice * self._equaliser(rng, 4, rng.normal(-0.5, 1))
        if rng.random() < 0.12:
            voice = voice * self._room(rng, rng.uniform(0.05, 0.35), rng.uniform(0.1, 0.5))
        clean = self._signal(voice * band)
        if rng.random() < 0.45:  # a pause before the first word, or after the last
            pause = rng.uniform(0.1, 0.45) * self._length
            fade = np.clip((np.arange(self._length) - pause) / 400, 0, 1)
            clean = clean * (fade if rng.random() < 0.7 else fade[::-1])
        return clean

    def _low_pass(self, hertz: float, hertz_per_db: float = 5) -> Signal:
        return from_db(-np.clip((self._hertz - hertz) / hertz_per_db, 0, 90))

    def _stretched(self, rng: np.random.Generator, draw: Draw) -> NDArray[np.complex128]:
        """The spectrum of an excerpt played a little faster or slower."""
        spectrum = np.fft.rfft(draw(rng, int(self._length * rng.choice(_STRETCHES))))
        bins = len(self._hertz)
        return np.pad(spectrum[:bins], (0, max(bins - len(spectrum), 0)))

    def _equaliser(self, rng: np.random.Generator, depth_db: float, tilt_db: float) -> Signal:
        """A gain for each bin: random bumps, on a slope of `tilt_db` an octave."""
        knots = rng.normal(0, depth_db * rng.random(), 10)
        bumps = np.interp(self._octaves, np.linspace(-5, 3, len(knots)), knots)
        return from_db(bumps + tilt_db * self._octaves)

    def _room(self, rng: np.random.Generator, decay_s: float, wet: float) -> NDArray[np.complex128]:
        """The spectrum of a direct sound with a tail of decaying noise."""
        taps = min(int(decay_s * self._rate), self._length)
        response = rng.standard_normal(taps) * from_db(np.linspace(0, -60, taps))
        response *= wet / np.linalg.norm(response)
        response[0] = 1
        return np.fft.rfft(response, self._length)

    def _signal(self, spectrum: NDArray[np.complex128]) -> Signal:
        """The clip that has this spectrum, at an RMS of one."""
        signal = np.fft.irfft(spectrum, self._length)
        return signal / rms(signal)
