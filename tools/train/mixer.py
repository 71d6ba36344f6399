"""Noisy speech, mixed on the fly. A clip depends only on the generator passed in."""

from __future__ import annotations

import numpy as np

from hopline.tools.train.excerpts import Recordings, Signal
from hopline.tools.train.voices import Voices, from_db, rms


class Mixer(Voices):
    """Adds recorded noise, babble, coloured noise or tones, at many levels."""

    def __init__(self, speech: Recordings, noise: Recordings, length: int) -> None:
        super().__init__(speech, length)
        self._noise = noise

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        """A noisy clip and the speech in it."""
        band = self._low_pass(rng.uniform(3300, 3800) if rng.random() < 0.07 else self._rate)
        clean = self._voice(rng, band)
        noise = self._background(rng, band)
        if rng.random() < 0.4:
            noise = noise + self._background(rng, band) * from_db(rng.uniform(-15, 0))
        snr = rng.uniform(-4, 21) if rng.random() < 0.89 else rng.uniform(25, 70)
        noisy = clean + noise * from_db(-snr) / rms(noise)

        gain = from_db(rng.uniform(-48, -10)) / rms(noisy) * np.ones(self._length)
        if rng.random() < 0.04:  # a muted microphone opens
            gain[: rng.integers(self._length // 3)] *= rng.choice([0, 1e-3, 1e-2])
        return noisy * gain, clean * gain

    def _background(self, rng: np.random.Generator, band: Signal) -> Signal:
        kind = rng.random()
        tilt = rng.uniform(-7, 0) if rng.random() < 0.6 else rng.uniform(-1, 2)
        envelope: Signal = np.ones(self._length)
        if kind < 0.22:  # babble
            voices = [self._speech.excerpt(rng, self._length) for _ in range(rng.integers(4, 10))]
            crowd = sum(voice / (rms(voice) + 1e-3) * rng.uniform(0.5, 1) for voice in voices)
            spectrum, tilt = np.fft.rfft(crowd), rng.uniform(-3, 1)
            if rng.random() < 0.75:
                spectrum = spectrum * self._room(rng, rng.uniform(0.2, 0.9), rng.uniform(0.7, 3))
        elif kind < 0.35:  # coloured noise whose level wanders
            spectrum = np.fft.rfft(rng.standard_normal(self._length, dtype=np.float32))
            knots = rng.normal(0, rng.uniform(0, 5), rng.integers(2, 16))
            where = np.linspace(0, len(knots) - 1, self._length)
            envelope = from_db(np.interp(where, np.arange(len(knots)), knots))
        elif kind < 0.41:
            spectrum = np.fft.rfft(self._tones(rng))
        else:
            spectrum = self._stretched(rng, self._noise.excerpt)
            if rng.random() < 0.25:
                spectrum = spectrum * self._room(rng, rng.uniform(0.2, 0.8), rng.uniform(0.5, 2))
        return self._signal(spectrum * self._equaliser(rng, 6, tilt) * band) * envelope

    def _tones(self, rng: np.random.Generator) -> Signal:
        """Hum, or a few struck notes."""
        time = np.arange(self._length, dtype=np.float32) / self._rate
        sound = 0.02 * rng.standard_normal(self._length, dtype=np.float32)
        struck = rng.random() < 0.6
        for _ in range(rng.integers(3, 8) if struck else 1):
            pitch = 2 ** rng.uniform(6.5, 10.5) if struck else 2 ** rng.uniform(5.5, 8)
            age = time - rng.uniform(-0.5, float(time[-1]))
            decay = (age > 0) * np.exp(-np.abs(age) * rng.uniform(0.5, 8)) if struck else 1
            partials = [k for k in range(1, 9) if k * pitch < self._rate / 2]
            note = sum(np.sin(2 * np.pi * k * pitch * time) * rng.random() / k for k in partials)
            sound = sound + note * decay
        return sound
