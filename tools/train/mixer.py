"""Noisy speech, mixed on the fly. A clip depends only on the generator passed in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Signal = NDArray[np.floating]
RATE = 16000
_STRETCHES = (27 / 32, 7 / 8, 15 / 16, 1, 1, 1, 9 / 8, 5 / 4)  # keep FFT sizes smooth


def _rms(signal: Signal) -> float:
    return float(np.sqrt(np.mean(np.square(signal)) + 1e-12))


def _decibels(value: Signal | float) -> Signal:
    gain: Signal = np.power(10.0, np.asarray(value) / 20)
    return gain


class Recordings:
    """Random excerpts. Long files are drawn more often, but less than in proportion."""

    def __init__(self, signals: Sequence[Signal]) -> None:
        self._signals = signals
        weights = np.sqrt([len(signal) for signal in signals])
        self._chances = weights / weights.sum()

    def excerpt(self, rng: np.random.Generator, length: int) -> Signal:
        signal = self._signals[rng.choice(len(self._signals), p=self._chances)]
        start = rng.integers(max(len(signal) - length, 0) + 1)
        return np.resize(signal[start : start + length], length).astype(np.float32)


class Mixer:
    def __init__(self, speech: Sequence[Signal], noise: Sequence[Signal], length: int) -> None:
        self._speech, self._noise, self._length = Recordings(speech), Recordings(noise), length
        self._hertz = np.fft.rfftfreq(length, 1 / RATE)
        self._octaves = np.log2(np.maximum(self._hertz, 30) / 1000)

    def batch(self, rng: np.random.Generator, size: int) -> tuple[Signal, Signal]:
        noisy, clean = zip(*(self.clip(rng) for _ in range(size)), strict=True)
        return np.stack(noisy).astype(np.float32), np.stack(clean).astype(np.float32)

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        """A noisy clip and the speech in it."""
        band = np.ones_like(self._hertz)
        if rng.random() < 0.07:  # a telephone line
            band = _decibels(-np.clip((self._hertz - rng.uniform(3300, 3800)) / 5, 0, 90))
        voice = self._stretched(rng, self._speech) * self._equaliser(rng, 4, rng.normal(-0.5, 1))
        if rng.random() < 0.12:
            voice = voice * self._room(rng, rng.uniform(0.05, 0.35), rng.uniform(0.1, 0.5))
        clean = self._signal(voice * band)
        if rng.random() < 0.45:  # a pause before the first word, or after the last
            pause = rng.uniform(0.1, 0.45) * self._length
            fade = np.clip((np.arange(self._length) - pause) / 400, 0, 1)
            clean = clean * (fade if rng.random() < 0.7 else fade[::-1])

        noise = self._background(rng, band)
        if rng.random() < 0.4:
            noise = noise + self._background(rng, band) * _decibels(rng.uniform(-15, 0))
        snr = rng.uniform(-4, 21) if rng.random() < 0.89 else rng.uniform(25, 70)
        noisy = clean + noise * _decibels(-snr) / _rms(noise)

        gain = _decibels(rng.uniform(-48, -10)) / _rms(noisy) * np.ones(self._length)
        if rng.random() < 0.04:  # a muted microphone opens
            gain[: rng.integers(self._length // 3)] *= rng.choice([0, 1e-3, 1e-2])
        return noisy * gain, clean * gain

    def _background(self, rng: np.random.Generator, band: Signal) -> Signal:
        kind = rng.random()
        tilt = rng.uniform(-7, 0) if rng.random() < 0.6 else rng.uniform(-1, 2)
        envelope: Signal = np.ones(self._length)
        if kind < 0.22:  # babble
            voices = [self._speech.excerpt(rng, self._length) for _ in range(rng.integers(4, 10))]
            crowd = sum(voice / (_rms(voice) + 1e-3) * rng.uniform(0.5, 1) for voice in voices)
            spectrum, tilt = np.fft.rfft(crowd), rng.uniform(-3, 1)
            if rng.random() < 0.75:
                spectrum = spectrum * self._room(rng, rng.uniform(0.2, 0.9), rng.uniform(0.7, 3))
        elif kind < 0.35:  # coloured noise whose level wanders
            spectrum = np.fft.rfft(rng.standard_normal(self._length, dtype=np.float32))
            knots = rng.normal(0, rng.uniform(0, 5), rng.integers(2, 16))
            where = np.linspace(0, len(knots) - 1, self._length)
            envelope = _decibels(np.interp(where, np.arange(len(knots)), knots))
        elif kind < 0.41:
            spectrum = np.fft.rfft(self._tones(rng))
        else:
            spectrum = self._stretched(rng, self._noise)
            if rng.random() < 0.25:
                spectrum = spectrum * self._room(rng, rng.uniform(0.2, 0.8), rng.uniform(0.5, 2))
        return self._signal(spectrum * self._equaliser(rng, 6, tilt) * band) * envelope

    def _tones(self, rng: np.random.Generator) -> Signal:
        """Hum, or a few struck notes."""
        time = np.arange(self._length, dtype=np.float32) / RATE
        sound = 0.02 * rng.standard_normal(self._length, dtype=np.float32)
        struck = rng.random() < 0.6
        for _ in range(rng.integers(3, 8) if struck else 1):
            pitch = 2 ** rng.uniform(6.5, 10.5) if struck else 2 ** rng.uniform(5.5, 8)
            age = time - rng.uniform(-0.5, float(time[-1]))
            decay = (age > 0) * np.exp(-np.abs(age) * rng.uniform(0.5, 8)) if struck else 1
            partials = [k for k in range(1, 9) if k * pitch < RATE / 2]
            note = sum(np.sin(2 * np.pi * k * pitch * time) * rng.random() / k for k in partials)
            sound = sound + note * decay
        return sound

    def _stretched(self, rng: np.random.Generator, source: Recordings) -> NDArray[np.complex128]:
        """The spectrum of an excerpt played a little faster or slower."""
        spectrum = np.fft.rfft(source.excerpt(rng, int(self._length * rng.choice(_STRETCHES))))
        bins = len(self._hertz)
        return np.pad(spectrum[:bins], (0, max(bins - len(spectrum), 0)))

    def _equaliser(self, rng: np.random.Generator, depth_db: float, tilt_db: float) -> Signal:
        knots = rng.normal(0, depth_db * rng.random(), 10)
        bumps = np.interp(self._octaves, np.linspace(-5, 3, len(knots)), knots)
        return _decibels(bumps + tilt_db * self._octaves)

    def _room(self, rng: np.random.Generator, decay_s: float, wet: float) -> NDArray[np.complex128]:
        taps = min(int(decay_s * RATE), self._length)
        response = rng.standard_normal(taps) * _decibels(np.linspace(0, -60, taps))
        response *= wet / np.linalg.norm(response)
        response[0] = 1
        return np.fft.rfft(response, self._length)

    def _signal(self, spectrum: NDArray[np.complex128]) -> Signal:
        signal = np.fft.irfft(spectrum, self._length)
        return signal / _rms(signal)
