"""Impulse responses of rooms, measured and simulated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hopline.tools.train.excerpts import Signal
from hopline.tools.train.voices import from_db


def rooms_to_train_in(rooms: Sequence[Signal]) -> list[Signal]:
    return [room for index, room in enumerate(rooms) if index % 3 != 1]


def rooms_to_score_in(rooms: Sequence[Signal]) -> list[Signal]:
    """Every third one, which training keeps back. A lone room has to serve for both."""
    return list(rooms[1::3] or rooms)


def direct_sound_at(response: Signal) -> int:
    """The first strong peak. In a hall, a reflection can be stronger still."""
    first = int((abs(response) >= 0.5 * abs(response).max()).argmax())
    return first + int(abs(response[first : first + 8]).argmax())


def starting_at_direct_sound(response: Signal) -> Signal:
    return response[direct_sound_at(response) :]


def in_room(signal: Signal, response: Signal) -> Signal:
    """As long as `signal`, and aligned with it by the direct sound."""
    size = 2 ** (len(signal) + len(response)).bit_length()
    wet = np.fft.irfft(np.fft.rfft(signal, size) * np.fft.rfft(response, size))
    return wet[direct_sound_at(response) :][: len(signal)]


def shortened(response: Signal, rate: int, early_seconds: float, decay_seconds: float) -> Signal:
    """After its early part, the response falls by a further 60 dB in `decay_seconds`."""
    late = np.maximum(np.arange(len(response)) / rate - early_seconds, 0)
    return (response * from_db(-60 * late / decay_seconds))[late < decay_seconds]


def simulated_room(
    rng: np.random.Generator,
    rate: int,
    decay_seconds: tuple[float, float] = (0.2, 1.7),
    tail_db: tuple[float, float] = (-9, 8),
) -> Signal:
    """The direct sound, then echoes that thicken into a tail, whose high bands die sooner.

    The decay time, and the tail's energy against the direct sound's, are drawn from their ranges.
    """
    decay = float(np.exp(rng.uniform(*np.log(decay_seconds))))
    time = np.arange(2 ** round(np.log2(decay * rate))) / rate
    density = np.clip((time / rng.uniform(0.02, 0.09)) ** 2 + 0.02, 0, 1)
    echoes = rng.standard_normal(len(time)) * (rng.random(len(time)) < density) / np.sqrt(density)
    echoes[time < rng.uniform(0.001, 0.012)] = 0
    height = np.sqrt(np.linspace(0, 1, len(time) // 2 + 1))
    bands = np.clip(1 - abs(height - np.array([[0], [0.5], [1]])) * 2, 0, 1)
    decays = decay * np.array([[rng.uniform(0.8, 1.3)], [1], [rng.uniform(0.4, 0.9)]])
    tail = (np.fft.irfft(np.fft.rfft(echoes) * bands) * from_db(-60 * time / decays)).sum(0)
    response: Signal = tail * from_db(rng.uniform(*tail_db)) / np.linalg.norm(tail)
    response[0] = max(1, 1.2 * abs(response).max())
    return response
