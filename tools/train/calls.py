"""Simulated calls over a loudspeaker. A call depends only on the generator passed in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hopline.models.echo.config import RATE
from hopline.program.value import Array
from hopline.tools.train.excerpts import Recordings, Signal
from hopline.tools.train.rooms import direct_sound_at, simulated_room
from hopline.tools.train.voices import from_db, rms

Talk = Literal["far", "double", "near"]
"""Who speaks in a call: only the far end, both, or only the near end."""
_OVERSAMPLING = 4  # enough for linear interpolation between samples to be 40 dB clean
_TAIL = RATE  # room for a response to ring out, so that a product of spectra does not wrap


@dataclass(frozen=True)
class Call:
    """`near` is what the microphone gives: `voice`, `noise` and the echo of `far`."""

    near: Signal
    far: Signal
    voice: Signal
    noise: Signal

    @property
    def echo(self) -> Signal:
        return self.near - self.voice - self.noise


def small_room(rng: np.random.Generator, direct_db: float) -> Signal:
    """An impulse response whose direct sound is `direct_db` above all its reflections."""
    return simulated_room(rng, RATE, (0.15, 0.8), (-direct_db, -direct_db))


def delayed(signal: Signal, delays: Signal | float) -> Signal:
    """Each sample is late by its own number of samples, which need not be whole."""
    fine = np.fft.irfft(np.fft.rfft(signal), _OVERSAMPLING * len(signal)) * _OVERSAMPLING
    places = ((np.arange(len(signal)) - delays) * _OVERSAMPLING).clip(-1, len(fine) - 2)
    whole = np.floor(places).astype(int)
    part = (places - whole).astype(np.float32)
    return np.where(whole < 0, 0, fine[whole] * (1 - part) + fine[whole + 1] * part)


class Calls:
    """Laptops and phones: small loudspeakers that distort, loose clocks, and people who move."""

    def __init__(
        self, speech: Recordings, noise: Recordings | None, rooms: Sequence[Signal], length: int
    ) -> None:
        """Without `noise`, all noise is synthetic. Without `rooms`, so are all rooms."""
        self._speech, self._noise, self._rooms, self._length = speech, noise, rooms, length
        self._size = -(-(length + _TAIL) // 2**14) * 2**14
        self._hertz = np.fft.rfftfreq(self._size, 1 / RATE).astype(np.float32).clip(min=1)
        self._octaves = np.log2(self._hertz / 1000)
        self._seconds = np.arange(length, dtype=np.float32) / RATE

    def call(self, rng: np.random.Generator, talk: Talk) -> Call:
        """With `talk` "near", the far end is silent, or is heard on headphones."""
        far = self._far(rng, is_talking=talk != "near" or rng.random() < 0.6)
        voice: Signal = np.zeros(self._length, np.float32)
        echo: Signal = np.zeros_like(voice)
        if talk != "far":
            voice = self._voice(rng, starts_late=talk == "double" and rng.random() < 0.7)
        if talk != "near":
            echo = self._echo(rng, far) * from_db(rng.uniform(-18, 15))
        quieter = min(rms(part) for part in (voice, echo) if part.any())
        noise = self._background(rng) * quieter * from_db(-rng.uniform(10, 50))

        gain = from_db(rng.uniform(-42, -16)) / rms(voice + echo + noise)
        if rng.random() < 0.25:  # the microphone's automatic gain
            gain = gain * from_db(self._wander(rng, 0.7) * rng.uniform(0.5, 3))
        near = (voice + echo + noise) * gain
        ceiling = min(abs(near).max() * rng.uniform(0.4, 1), 1) if rng.random() < 0.12 else 1
        parts = near.clip(-ceiling, ceiling), far, voice * gain, noise * gain
        return Call(*(part.astype(np.float32) for part in parts))

    def _far(self, rng: np.random.Generator, is_talking: bool) -> Signal:
        hiss = self._background(rng) * from_db(-rng.uniform(20, 70)) * (rng.random() < 0.75)
        if not is_talking:
            return hiss * from_db(-30)
        source = self._noise if self._noise and rng.random() < 0.06 else self._speech
        colour = self._colour(rng, 4)
        if rng.random() < 0.2:  # a telephone, or a codec short of bits
            colour = colour / (1 + (self._hertz / rng.uniform(3400, 7000)) ** 2) ** 0.5
            colour = colour * (self._hertz < rng.uniform(3800, 7600))
        far = self._filtered(self._turns(rng, source, rng.uniform(0, 1.5)), colour)
        far = (far / rms(far) + hiss) * from_db(rng.uniform(-38, -15))
        return far.clip(-1, 1).astype(np.float32)

    def _voice(self, rng: np.random.Generator, starts_late: bool) -> Signal:
        start = rng.uniform(0.15, 0.6) * self._seconds[-1] if starts_late else rng.uniform(0, 1)
        colour = self._colour(rng, 4) * self._high_pass(rng.uniform(40, 200), 2)
        if rng.random() < 0.75:
            colour = colour * self._spectrum(small_room(rng, rng.uniform(0, 18)))
        voice = self._filtered(self._turns(rng, self._speech, start), colour)
        return voice / rms(voice)

    def _turns(self, rng: np.random.Generator, source: Recordings, start: float) -> Signal:
        """One talker, who begins at `start` seconds and sometimes pauses."""
        is_on = np.zeros(self._length, np.float32)
        while start < self._seconds[-1]:
            end = start + rng.uniform(1, 7)
            is_on += (np.minimum(self._seconds - start, end - self._seconds) / 0.02).clip(0, 1)
            start = end + rng.uniform(0.3, 2.5)
        # Another speed gives another voice.
        taken = round(self._size * rng.choice([7 / 8, 15 / 16, 1, 1, 9 / 8, 5 / 4]))
        spectrum = np.fft.rfft(source.excerpt(rng, taken))
        sound = np.fft.irfft(spectrum, self._size)[: self._length]
        return (sound / rms(sound) + 1e-5) * is_on

    def _echo(self, rng: np.random.Generator, far: Signal) -> Signal:
        played = self._distorted(rng, delayed(far / rms(far), self._delays(rng)))
        device = self._colour(rng, 7) * self._high_pass(2 ** rng.uniform(6.5, 9.5), 3)
        if rng.random() < 0.3:
            device = device / (1 + (self._hertz / rng.uniform(3000, 7500)) ** 8)
        room = self._room(rng)
        echo, motion = self._filtered(played, device * room), rng.random()
        if motion < 0.2:  # the device is moved
            moved = self._filtered(played, device * self._colour(rng, 3) * self._room(rng))
            share = self._step(rng, rng.uniform(0.02, 1))
            echo = echo * (1 - share) + moved * share * rms(echo) / rms(moved)
        elif motion < 0.55:  # someone moves near it
            reflections = self._spectrum(small_room(rng, 0)[1:])
            moving = self._filtered(played, device * reflections) * self._wander(rng, 1.5)
            echo = echo + moving * rms(echo) / rms(moving) * from_db(-rng.uniform(6, 28))
        if rng.random() < 0.15:  # the volume is changed
            echo = echo * from_db(rng.uniform(-12, 12) * self._step(rng, 0.02))
        if rng.random() < 0.12:  # the device's own processing ducks the echo now and then
            echo = echo * from_db(-abs(self._wander(rng, 5)) * rng.uniform(2, 12))
        return echo / rms(echo)

    def _delays(self, rng: np.random.Generator) -> Signal:
        first = rng.uniform(0.002, 0.5 if rng.random() < 0.4 else 0.2)
        drift = rng.choice([0, 0, 30e-6, 120e-6, 300e-6]) * rng.standard_normal()
        seconds = first + drift * self._seconds.astype(float)
        for _ in range(rng.choice([0, 1, 2], p=[0.75, 0.18, 0.07])):  # a buffer runs dry or over
            jump = rng.choice([-1, 1]) * np.exp(rng.uniform(np.log(0.001), np.log(0.15)))
            seconds = seconds + jump * self._step(rng, 1e-9)
        return np.asarray(RATE * seconds.clip(0.001, 0.51))

    def _distorted(self, rng: np.random.Generator, sound: Signal) -> Signal:
        """What an amplifier and a small loudspeaker make of a signal whose RMS is one."""
        if rng.random() < 0.35:  # a limiter protects the loudspeaker
            peaks = abs(np.pad(sound, (0, -len(sound) % 160))).reshape(-1, 160).max(1)
            held = np.convolve(peaks, np.hanning(rng.integers(5, 30)) + 0.01)[: len(peaks)]
            over = np.maximum(held / (held.max() * rng.uniform(0.25, 0.9) + 1e-9), 1)
            sound = sound / np.interp(self._seconds * 100, np.arange(len(over)), over)
        kind, limit = rng.random(), rng.uniform(1.5, 7)
        if kind < 0.2:
            sound = sound.clip(-limit, limit)
        elif kind < 0.6:
            sound = limit * np.tanh(sound / limit)
        if rng.random() < 0.5:  # the cone moves more easily one way
            sound = sound + abs(sound) * np.tanh(abs(sound) / 3) * from_db(-rng.uniform(8, 35))
        if rng.random() < 0.15:  # the case rattles at peaks
            rattle = np.maximum(abs(sound) - 1.5, 0) * rng.standard_normal(len(sound))
            sound = sound + rattle * from_db(-rng.uniform(10, 30))
        return sound

    def _room(self, rng: np.random.Generator) -> Array:
        if not self._rooms or rng.random() < 0.7:
            return self._spectrum(small_room(rng, rng.uniform(-6, 18)))
        room = self._rooms[int(rng.integers(len(self._rooms)))]
        room = room[max(direct_sound_at(room) - 16, 0) :][:_TAIL]
        # Most measured rooms are halls, heard from afar. This makes them smaller and closer.
        late = np.maximum(np.arange(len(room)) - 48, 0) / RATE
        fade = from_db((late > 0) * rng.uniform(-15, 0) - late * rng.uniform(20, 100))
        return self._spectrum(room * fade)

    def _background(self, rng: np.random.Generator) -> Signal:
        noise = rng.standard_normal(self._length, dtype=np.float32)
        tilt = rng.uniform(-6, 0)
        if self._noise and rng.random() < 0.5:
            recorded = self._noise.excerpt(rng, self._length)
            noise, tilt = recorded / rms(recorded) + 0.03 * noise, rng.uniform(-3, 0)
        colour = self._colour(rng, 5) * from_db(tilt * self._octaves.clip(min=-4))
        noise = self._filtered(noise, colour)
        return noise / rms(noise)

    def _colour(self, rng: np.random.Generator, depth_db: float) -> Signal:
        knots = rng.normal(0, depth_db * rng.uniform(0.3, 1), 14) + rng.normal() * np.arange(14) / 2
        return from_db(np.interp(self._octaves, np.linspace(-4, 3, len(knots)), knots))

    def _high_pass(self, hertz: float, order: int) -> Array:
        slope = 1j * self._hertz / np.float32(hertz)
        return np.asarray((slope / (1 + slope)) ** order)

    def _wander(self, rng: np.random.Generator, hertz: float) -> Signal:
        """A slow random curve of about unit size."""
        knots = rng.standard_normal(round(hertz * self._seconds[-1]) + 2)
        return np.asarray(np.interp(self._seconds * hertz, np.arange(len(knots)), knots))

    def _step(self, rng: np.random.Generator, seconds: float) -> Signal:
        """Rises from zero to one in `seconds`, at a random time."""
        start = rng.uniform(0.2, 0.85) * self._seconds[-1]
        return np.asarray((self._seconds - start) / seconds).clip(0, 1)

    def _spectrum(self, signal: Signal) -> Array:
        return np.fft.rfft(signal.astype(np.float32), self._size)

    def _filtered(self, signal: Signal, response: Array) -> Signal:
        spectrum = self._spectrum(signal) * response.astype(np.complex64)
        return np.fft.irfft(spectrum)[: self._length]
