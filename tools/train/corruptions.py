"""What the restoring tasks undo, other than noise: a room, a codec and a narrow band."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hopline.media.opus import through_opus
from hopline.tools.train.excerpts import Recordings, Signal
from hopline.tools.train.rooms import direct_sound_at, in_room, simulated_room
from hopline.tools.train.voices import RATE, Voices, from_db, rms


class Rooms(Voices):
    """Adds the reverberation of a measured room or of a simulated one."""

    def __init__(self, speech: Recordings, rooms: Sequence[Signal], length: int) -> None:
        super().__init__(speech, length)
        self._rooms = rooms

    def _response(self, rng: np.random.Generator) -> Signal:
        if not self._rooms or rng.random() < 0.45:
            return simulated_room(rng, RATE)
        room = self._rooms[int(rng.integers(len(self._rooms)))][: 3 * RATE // 2]
        late = np.maximum(np.arange(len(room)) - direct_sound_at(room) - 30, 0) / RATE
        return room * from_db((late > 0) * rng.uniform(-5, 2) - late * rng.uniform(0, 30))

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        voice = self._spoken(rng)
        if rng.random() < 0.15:
            return voice, voice
        # The target is as loud as the input. The direct sound alone would be far quieter.
        wet = in_room(voice, self._response(rng))
        return wet * (rms(voice) / rms(wet)), voice


class Codec(Voices):
    """Sends the voice through Opus at a very low bit rate."""

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        voice = self._spoken(rng)
        bit_rate = 6000 if rng.random() < 0.85 else int(rng.choice([7000, 8000, 9000, 12000]))
        return through_opus(voice, RATE, bit_rate), voice


class NarrowBand(Voices):
    """Takes away all above 4 kHz, as a telephone does."""

    def clip(self, rng: np.random.Generator) -> tuple[Signal, Signal]:
        voice = self._spoken(rng)
        edge = rng.uniform(3400, 3800) if rng.random() < 0.35 else 3840
        narrow = np.fft.rfft(voice) * self._low_pass(edge, (4000 - edge) / rng.uniform(20, 80))
        return np.fft.irfft(narrow * (self._hertz < 4000)), voice
