"""Speech as real microphones pick it up: in a room, among noises, and through cheap equipment."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hopline.media.opus import through_opus
from hopline.tools.train.excerpts import Recordings, Signal
from hopline.tools.train.mixer import Mixer
from hopline.tools.train.rooms import shortened, simulated_room, starting_at_direct_sound
from hopline.tools.train.voices import from_db, rms

Spectrum = NDArray[np.complex128]

# The target keeps a small room's sound, so that a clean recording has nothing to lose.
_KEPT_EARLY_SECONDS, _KEPT_DECAY_SECONDS = 0.02, 0.3
_CUTOFFS_HZ = (3400, 3700, 4000, 5500, 7000, 7600, 8000, 11000, 12000, 16000)


class World(Mixer):
    """A clip's target is its speech as the microphone coloured it, with no noise and less echo."""

    def __init__(
        self, speech: Recordings, noise: Recordings, rooms: Sequence[Signal], length: int
    ) -> None:
        super().__init__(speech, noise, length)
        self._rooms = [starting_at_direct_sound(room) for room in rooms]

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        microphone = self._microphone(rng)
        heard, wanted = self._in_room(rng, self._talk(rng), microphone)
        noise = self._noises(rng, microphone)
        kind = rng.random()
        if kind < 0.07:  # clean speech, which must come out untouched
            snr = rng.uniform(50, 90)
        elif kind < 0.17:
            snr = rng.uniform(20, 42)
        else:
            snr = rng.uniform(-5, 20)
        noisy = heard + noise * from_db(-snr)
        scale = 1 / abs(noisy).max()
        return self._recorded(rng, noisy * scale, wanted * scale)

    def _microphone(self, rng: np.random.Generator) -> Signal:
        """Its response, which speech and noise share: a low cut, resonances and a band limit."""
        response = np.ones(len(self._hertz))
        if rng.random() < 0.3:
            corner = np.exp(rng.uniform(np.log(60), np.log(350)))
            response = 1 / (1 + (corner / np.maximum(self._hertz, 1)) ** 2)
            response *= self._equaliser(rng, 6, 0)
        if rng.random() < 0.14:
            response = response * self._low_pass(rng.choice(_CUTOFFS_HZ), rng.uniform(3, 25))
        return response

    def _talk(self, rng: np.random.Generator) -> Signal:
        """One voice with pauses, or now and then two that take turns at different levels."""
        talk = self._voice(rng)
        if rng.random() < 0.12:
            turn = np.arange(self._length) - rng.uniform(0.3, 0.7) * self._length
            first, second = (np.clip(sign * turn / self._rate * 20, 0, 1) for sign in (-1, 1))
            talk = talk * first + self._voice(rng) * second * from_db(rng.uniform(-12, 8))
        return talk

    def _in_room(
        self, rng: np.random.Generator, talk: Signal, microphone: Signal
    ) -> tuple[Signal, Signal]:
        """What the microphone hears of the talk, and the target."""
        spectrum = np.fft.rfft(talk) * microphone
        if rng.random() < 0.72:
            dry = self._signal(spectrum)
            return dry, dry
        response = self._room_response(rng)
        kept = shortened(response, self._rate, _KEPT_EARLY_SECONDS, _KEPT_DECAY_SECONDS)
        wet, drier = (
            np.fft.irfft(spectrum * np.fft.rfft(each, self._length), self._length)
            for each in (response, kept)
        )
        return wet / rms(wet), drier / rms(wet)

    def _room_response(self, rng: np.random.Generator) -> Signal:
        if self._rooms and rng.random() < 0.35:
            room = self._rooms[int(rng.integers(len(self._rooms)))]
            # Most measured rooms are halls, heard from afar. People sit closer, in smaller rooms.
            room = shortened(room, self._rate, 0.002, rng.uniform(0.3, 1.2))
            room[int(0.002 * self._rate) :] *= from_db(rng.uniform(-12, 0))
            return room
        return simulated_room(rng, self._rate, decay_seconds=(0.15, 0.9), tail_db=(-16, 1))

    def _noises(self, rng: np.random.Generator, microphone: Signal) -> Signal:
        """Up to three sounds, over the microphone's own hiss."""
        spectrum = self._one_noise(rng)
        for chance in (0.5, 0.15):
            if rng.random() < chance:
                spectrum = spectrum + self._one_noise(rng) * from_db(rng.uniform(-16, 0))
        if rng.random() < 0.4:
            hiss = self._white(rng) * self._equaliser(rng, 3, rng.uniform(-3, 0.5))
            spectrum = spectrum + _normalised(hiss) * from_db(rng.uniform(-35, -8))
        return self._signal(spectrum * microphone)

    def _one_noise(self, rng: np.random.Generator) -> Spectrum:
        kind = rng.random()
        tilt = rng.uniform(-6.5, 0) if rng.random() < 0.5 else rng.uniform(-1, 1.5)
        if kind < 0.2:
            spectrum, tilt = self._babble(rng), rng.uniform(-3, 1)
        elif kind < 0.34:
            spectrum = self._wandering(rng)
        elif kind < 0.37:
            spectrum, tilt = np.fft.rfft(self._mains_hum(rng)), rng.uniform(-3, 2)
        elif kind < 0.4:
            spectrum = np.fft.rfft(self._tones(rng))
        else:
            spectrum = self._stretched(rng, self._noise.events)
            if rng.random() < 0.3:
                spectrum = spectrum * self._room(rng, rng.uniform(0.2, 0.8), rng.uniform(0.3, 2))
        return _normalised(spectrum * self._equaliser(rng, 6, tilt))

    def _white(self, rng: np.random.Generator) -> Spectrum:
        parts = rng.standard_normal(2 * len(self._hertz), dtype=np.float32)
        return parts.view(np.complex64)

    def _babble(self, rng: np.random.Generator) -> Spectrum:
        """The fewer the voices, the farther away they are: a near voice is no noise."""
        count = int(rng.integers(3, 11))
        voices = [self._speech.excerpt(rng, self._length) for _ in range(count)]
        crowd = np.fft.rfft(sum(x / (rms(x) + 1e-3) * rng.uniform(0.4, 1) for x in voices))
        if count > 5 and rng.random() < 0.3:
            return crowd
        decay_seconds, wet = rng.uniform(0.3, 1.2), rng.uniform(0.7, 3)
        return crowd * self._room(rng, decay_seconds, wet + 3 if count < 5 else wet)

    def _wandering(self, rng: np.random.Generator) -> Spectrum:
        """Noise whose level and colour drift, as those of traffic and wind do."""
        sound = np.zeros(self._length)
        for _ in range(rng.integers(1, 3)):
            knots = rng.normal(0, rng.uniform(0, 6), rng.integers(2, 24))
            where = np.linspace(0, len(knots) - 1, self._length)
            envelope = np.interp(where, np.arange(len(knots)), from_db(knots))
            sound += self._signal(self._white(rng) * self._equaliser(rng, 8, 0)) * envelope
        return np.fft.rfft(sound)

    def _mains_hum(self, rng: np.random.Generator) -> Signal:
        """Hum or buzz: one random period, repeated at 50 or 60 Hz."""
        harmonics = np.arange(1, 120)
        strengths = rng.random(len(harmonics)) * harmonics ** -rng.uniform(0.3, 2)
        strengths[1::2] *= rng.choice([0.1, 1])  # a transformer's are mostly odd
        turns = np.exp(2j * np.pi * rng.random(len(harmonics)))
        period = np.fft.irfft(np.append(0, strengths * turns), 2048)
        cycles = np.arange(self._length) * rng.choice([50, 60]) * rng.normal(1, 0.002) / self._rate
        hum: Signal = period[(cycles * len(period)).astype(int) % len(period)]
        return hum

    def _recorded(
        self, rng: np.random.Generator, noisy: Signal, wanted: Signal
    ) -> tuple[Signal, Signal]:
        """What a converter and a call do to a clip whose peak is 1."""
        if rng.random() < 0.04:
            bit_rate = int(rng.choice([12000, 16000, 24000, 32000]))
            noisy = 2 * through_opus(noisy / 2, self._rate, bit_rate)
        is_overloaded = rng.random() < 0.05
        peak_db = rng.uniform(1, 10) if is_overloaded else rng.triangular(-60, -6, 0)
        gain = np.full(self._length, from_db(peak_db))
        if rng.random() < 0.04:  # a muted microphone opens
            gain[: rng.integers(self._length // 3)] *= rng.choice([0, 1e-3, 1e-2])
        noisy = noisy * gain
        if rng.random() < 0.04:
            noisy = noisy + rms(noisy) * rng.normal(0, 0.15)  # an offset
        if rng.random() < 0.5:
            noisy = np.round(noisy * 2**15) / 2**15
        return noisy.clip(-1, 1), wanted * gain


class FullBandWorld(World):
    """For rates above 16 kHz, where voices and microphones differ far more than they do below.

    Its rooms are all simulated, since measured ones are read at 16 kHz.
    """

    def __init__(self, speech: Recordings, noise: Recordings, length: int) -> None:
        super().__init__(speech, noise, [], length)

    def _equaliser(self, rng: np.random.Generator, depth_db: float, tilt_db: float) -> Signal:
        """A falling tilt ends at 4 kHz, or few noises would reach the top band at all."""
        knots = np.cumsum([0, *rng.normal(0, 1.1 * depth_db * rng.random(), 4)])
        top = np.interp(self._octaves, np.linspace(2.6, 4.6, len(knots)), knots)
        untilted = -min(tilt_db, 0) * np.maximum(self._octaves - 2, 0)
        return super()._equaliser(rng, depth_db, tilt_db) * from_db(top + untilted)


def _normalised(spectrum: Spectrum) -> Spectrum:
    return spectrum / (float(np.linalg.norm(spectrum)) + 1e-12)
