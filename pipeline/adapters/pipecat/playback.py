"""What the agent really plays: the echo canceller's second input, and a way to pause a reply."""

from __future__ import annotations

import asyncio
import contextlib
import math
from fractions import Fraction

import numpy as np
from pipecat.audio.mixers.base_audio_mixer import BaseAudioMixer
from pipecat.frames.frames import MixerControlFrame, OutputAudioRawFrame
from pipecat.transports.base_output import BaseOutputTransport

from hopline.adapters.sound import pcm_of, samples_of
from hopline.program.value import Array

# What was played waits here for the microphone, and the canceller needs it before its echo. So if
# more than this has been left over for a whole window, as after lost packets, it is dropped.
_SPARE_SECONDS, _WINDOW_SECONDS = 0.04, 0.5
# After the event loop was held up, the microphone may be served before the speaker has caught up.
# To fill that lack with silence would move the echo's delay, so we wait this long for each chunk.
_PATIENCE_SECONDS = 0.008
_MOST_SECONDS = 5  # of played sound are kept while no microphone asks for them


class Playback(BaseAudioMixer):
    """Give it to the transport as `audio_out_mixer`. A mixer of your own goes inside it.

    A mixer sees each chunk just before it is played, and never one that an interruption drops.
    It also keeps the transport playing silence between replies. So the echo's delay stays the
    same from one reply to the next, and the canceller need not find it again.
    """

    def __init__(self, mixer: BaseAudioMixer | None = None, channels: int = 1) -> None:
        self._mixer, self.channels, self.rate = mixer, channels, 0
        self.has_started, self._has_played = asyncio.Event(), asyncio.Event()
        self._played, self._frame_bytes = bytearray(), 2 * channels
        self._owed = Fraction(0)  # the part of a sample that the last `take` did not give
        self._window_seconds, self._least_spare = 0.0, math.inf
        self._paused_output: BaseOutputTransport | None = None
        self._is_faded_out = self._drops_held_chunk = False

    async def start(self, sample_rate: int) -> None:
        self.rate = sample_rate
        if self._mixer:
            await self._mixer.start(sample_rate)
        self.has_started.set()

    async def stop(self) -> None:
        self.resume()
        if self._mixer:
            await self._mixer.stop()

    async def process_frame(self, frame: MixerControlFrame) -> None:
        if self._mixer:
            await self._mixer.process_frame(frame)

    def pause(self, output: BaseOutputTransport) -> None:
        """The reply fades out, and waits in the transport together with its words."""
        self._paused_output = output

    def resume(self, was_interrupted: bool = False) -> None:
        """After an interruption, the chunk that was waiting is dropped and not played."""
        self._paused_output = None
        self._drops_held_chunk |= was_interrupted

    async def mix(self, audio: bytes) -> bytes:
        if not self._is_faded_out:
            self._is_faded_out = self._paused_output is not None
            return await self._note(self._faded(audio, 1, 0) if self._is_faded_out else audio)
        silence, self._drops_held_chunk = bytes(len(audio)), False
        # Only sound has to wait. Without any, the transport goes on by itself.
        while audio != silence and (output := self._paused_output):
            frame = OutputAudioRawFrame(await self._note(silence), self.rate, self.channels)
            is_written = await output.write_audio_frame(frame)
            await asyncio.sleep(0 if is_written else frame.num_frames / self.rate)
            if self._drops_held_chunk:
                self._is_faded_out = False
                return b""  # silence would count as the start of another reply
        self._is_faded_out = self._paused_output is not None
        return await self._note(self._faded(audio, 0, 1))

    def _faded(self, audio: bytes, first_gain: float, last_gain: float) -> bytes:
        samples = samples_of(audio, self.channels)
        return pcm_of(samples * np.linspace(first_gain, last_gain, samples.shape[1]))

    async def _note(self, audio: bytes) -> bytes:
        """Adds the inner mixer's sound, and keeps the result for the canceller."""
        if self._mixer:
            audio = await self._mixer.mix(audio)
        self._played += audio
        del self._played[: -_MOST_SECONDS * self.rate * self._frame_bytes]
        self._has_played.set()
        return audio

    async def take(self, seconds: Fraction) -> Array:
        """What was played during the microphone's next `seconds`. Silence fills any lack."""
        count, self._owed = divmod(self._owed + seconds * self.rate, 1)
        size = count * self._frame_bytes
        with contextlib.suppress(TimeoutError):
            while len(self._played) < size and self._has_played.is_set():
                self._has_played.clear()  # it stays clear if the speaker has stopped
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._has_played.wait()
        taken = bytes(self._played[:size]).ljust(size, b"\0")
        del self._played[:size]
        self._catch_up(float(seconds))
        return samples_of(taken, self.channels)

    def _catch_up(self, seconds: float) -> None:
        self._least_spare = min(self._least_spare, len(self._played) // self._frame_bytes)
        self._window_seconds += seconds
        if self._window_seconds >= _WINDOW_SECONDS:
            if self._least_spare > _SPARE_SECONDS * self.rate:
                del self._played[: int(self._least_spare) * self._frame_bytes]
            self._window_seconds, self._least_spare = 0.0, math.inf
