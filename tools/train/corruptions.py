"""What the restoring tasks undo, other than noise: a room, a codec and a narrow band."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from hopline.media.opus import through_opus
from hopline.tools.train.voices import RATE, Signal, Voices, from_db, rms

Item = TypeVar("Item")
_KEPT_DECAY_SECONDS = 0.07  # of the room that is left in the target


def split_rooms(rooms: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Those to train on, and every third one, which is kept back for scoring."""
    return [room for i, room in enumerate(rooms) if i % 3 != 1], list(rooms[1::3])


def direct_sound_at(response: Signal) -> int:
    """The first strong peak. In a hall, a reflection can be stronger still."""
    first = int((abs(response) >= 0.5 * abs(response).max()).argmax())
    return first + int(abs(response[first : first + 8]).argmax())


def in_room(signal: Signal, response: Signal) -> Signal:
    """As long as `signal`, and aligned with it by the direct sound."""
    size = 2 ** (len(signal) + len(response)).bit_length()
    wet = np.fft.irfft(np.fft.rfft(signal, size) * np.fft.rfft(response, size))
    return wet[direct_sound_at(response) :][: len(signal)]


def simulated_room(rng: np.random.Generator) -> Signal:
    """The direct sound, then echoes that thicken into a tail, whose high bands die sooner."""
    decay = float(np.exp(rng.uniform(np.log(0.2), np.log(1.7))))
    time = np.arange(2 ** round(np.log2(decay * RATE))) / RATE
    density = np.clip((time / rng.uniform(0.02, 0.09)) ** 2 + 0.02, 0, 1)
    echoes = rng.standard_normal(len(time)) * (rng.random(len(time)) < density) / np.sqrt(density)
    echoes[time < rng.uniform(0.001, 0.012)] = 0
    height = np.sqrt(np.linspace(0, 1, len(time) // 2 + 1))
    bands = np.clip(1 - abs(height - np.array([[0], [0.5], [1]])) * 2, 0, 1)
    decays = decay * np.array([[rng.uniform(0.8, 1.3)], [1], [rng.uniform(0.4, 0.9)]])
    tail = (np.fft.irfft(np.fft.rfft(echoes) * bands) * from_db(-60 * time / decays)).sum(0)
    response: Signal = tail * from_db(rng.uniform(-9, 8)) / np.linalg.norm(tail)
    response[0] = max(1, 1.2 * abs(response).max())
    return response


class Rooms(Voices):
    def __init__(self, speech: Sequence[Signal], rooms: Sequence[Signal], length: int) -> None:
        super().__init__(speech, length)
        self._rooms = rooms

    def _response(self, rng: np.random.Generator) -> Signal:
        if not self._rooms or rng.random() < 0.6:
            return simulated_room(rng)
        room = self._rooms[int(rng.integers(len(self._rooms)))][: 3 * RATE // 2]
        late = np.maximum(np.arange(len(room)) - direct_sound_at(room) - 30, 0) / RATE
        return room * from_db((late > 0) * rng.uniform(-7, 0) - late * rng.uniform(0, 40))

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        voice = self._spoken(rng)
        if rng.random() < 0.05:
            return voice, voice
        response = self._response(rng)
        late = np.maximum(np.arange(len(response)) - direct_sound_at(response) - 30, 0) / RATE
        near = (response * from_db(-60 * late / _KEPT_DECAY_SECONDS))[late < _KEPT_DECAY_SECONDS]
        wet, dry = in_room(voice, response), in_room(voice, near)
        gain = rms(voice) / rms(wet)
        return wet * gain, dry * gain


class Codec(Voices):
    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        voice = self._spoken(rng)
        bit_rate = 6000 if rng.random() < 0.85 else int(rng.choice([7000, 8000, 9000, 12000]))
        return through_opus(voice, RATE, bit_rate), voice


class NarrowBand(Voices):
    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        voice = self._spoken(rng)
        edge = rng.uniform(3400, 3800) if rng.random() < 0.35 else 3840
        narrow = np.fft.rfft(voice) * self._low_pass(edge, (4000 - edge) / rng.uniform(20, 80))
        return np.fft.irfft(narrow * (self._hertz < 4000)), voice
