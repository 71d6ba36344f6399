"""Any Hopline graph as a Pipecat audio filter."""

from __future__ import annotations

import asyncio
import copy
import json
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
from pipecat.frames.frames import (
    FilterControlFrame,
    FilterEnableFrame,
    FilterUpdateSettingsFrame,
    Frame,
    InputAudioRawFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor, FrameProcessorSetup

from hopline.adapters import sound
from hopline.adapters.pipecat.playback import Playback
from hopline.adapters.pipecat.pools import CALLS_IN_A_POOL, Seat
from hopline.engine.async_pool import AsyncPool
from hopline.engine.async_stream import AsyncStream
from hopline.errors import HoplineError
from hopline.events import Event
from hopline.program.value import Array

_PLAYBACK_SECONDS = 30  # how long the output may take to start, once the microphone has


class HoplineFilter(BaseAudioFilter):
    """Give it to the transport as `audio_in_filter`. Joined, its output is that of a file run.

    `graph` is a name or a file, with its `settings`, or a `Graph`. With `echo_of`, the echo of
    what that plays is cancelled first. `on_event` gets any events that the graph gives.
    """

    def __init__(
        self,
        graph: sound.GraphOrName = "denoise",
        *,
        echo_of: Playback | None = None,
        channels: int = 1,
        backend: str = "auto",
        on_event: Callable[[Event], None] | None = None,
        **settings: Any,
    ) -> None:
        self._graph, self._settings, self._playback = graph, settings, echo_of
        self._channels, self._backend, self._on_event = channels, backend, on_event
        self._seat: Seat | None = None
        self._stream: AsyncStream | None = None
        self._is_enabled = True
        self._rate: int | None = None  # while it is started
        self._live_values: dict[str, Any] = {}  # which each new stream is given too
        # Pipecat sends sound and settings from different tasks, and either may open the stream.
        self._turn = asyncio.Lock()

    async def start(self, sample_rate: int) -> None:
        await self.stop()
        self._rate = sample_rate
        if not self._playback:  # whose rate is known only once the whole pipeline has started
            seat = await self._seated()
            await seat.set_up()

    async def loaded(self) -> None:
        """Waits for a first compilation. Until then, the microphone's frames wait."""
        seat = await self._seated()
        await seat.pool()

    async def stop(self) -> None:
        seat = self._seat
        self._seat = self._stream = self._rate = None
        if seat:
            await seat.leave()

    async def process_frame(self, frame: FilterControlFrame) -> None:
        async with self._turn:
            if isinstance(frame, FilterEnableFrame):
                if frame.enable and not self._is_enabled:
                    self._stream = None  # it still holds a little of the sound before the break
                self._is_enabled = frame.enable
            elif isinstance(frame, FilterUpdateSettingsFrame):
                stream = await self._opened()
                for name, value in frame.settings.items():
                    await stream.set(name, value)
                    self._live_values[name] = value

    async def filter(self, audio: bytes) -> bytes:
        """Gives what is ready, which may be nothing. Pipecat then skips the frame."""
        async with self._turn:
            if not self._is_enabled:
                await self._played_during(audio)  # or the canceller would later get stale sound
                return audio
            stream, near = await self._opened(), sound.samples_of(audio, self._channels)
            far = await self._played_during(audio)
            await stream.push(near if far is None else {"near": near, "far": far})
        cleaned = b""
        for samples, events in map(sound.sound_and_events, stream.take()):
            cleaned += sound.pcm_of(samples)
            if self._on_event:
                for event in events:
                    self._on_event(event)
        return cleaned

    async def _played_during(self, audio: bytes) -> Array | None:
        """None if this filter cancels no echo."""
        if not self._playback:
            return None
        count = len(audio) // (2 * self._channels)
        return await self._playback.take(Fraction(count, self._started_rate()))

    async def _opened(self) -> AsyncStream:
        if not self._stream:
            seat = await self._seated()
            self._stream = stream = await seat.new_stream()
            for name, value in self._live_values.items():
                await stream.set(name, value)
        return self._stream

    async def _seated(self) -> Seat:
        if self._playback:
            await _until_started(self._playback)
        self._seat = self._seat or self._new_seat(self._started_rate())
        return self._seat

    def _started_rate(self) -> int:
        if self._rate is None:
            raise HoplineError("this filter is not started.\nUse it while its pipeline runs.")
        return self._rate

    def _new_seat(self, rate: int) -> Seat:
        channels, playback = self._channels, self._playback
        rates = {"near": rate, "far": playback.rate} if playback else rate
        counts = {"near": channels, "far": playback.channels} if playback else channels

        def make_pool() -> AsyncPool:
            graph = sound.graph_of(self._graph, self._settings)
            return sound.as_filter(graph, rate, channels, bool(playback)).open_pool_async(
                CALLS_IN_A_POOL, rates, counts, backend=self._backend, realtime=False, threads=1
            )

        key = self._graph, _as_key(self._settings), repr((rates, counts)), self._backend
        return Seat(key, make_pool, CALLS_IN_A_POOL)


async def _until_started(playback: Playback) -> None:
    try:
        await asyncio.wait_for(playback.has_started.wait(), _PLAYBACK_SECONDS)
    except TimeoutError:
        raise HoplineError(
            "the filter's Playback never started.\nGive it to the transport as "
            "audio_out_mixer, with audio_out_enabled=True."
        ) from None


def _as_key(settings: Mapping[str, Any]) -> str:
    """An object counts by its identity, since modules with different weights print alike."""
    return json.dumps(settings, default=lambda x: str(x) if isinstance(x, Path) else id(x))


class FilterProcessor(FrameProcessor):
    """Filters the user's sound further down a pipeline, such as after its speech recogniser."""

    def __init__(self, audio_filter: BaseAudioFilter) -> None:
        super().__init__()
        self._filter = audio_filter

    async def setup(self, setup: FrameProcessorSetup) -> None:  # type: ignore[override]
        await super().setup(setup)
        await self._filter.start(setup.audio_in_sample_rate)

    async def cleanup(self) -> None:
        await super().cleanup()  # type: ignore[no-untyped-call]
        await self._filter.stop()

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, FilterControlFrame):  # as in a transport, the first filter takes it
            await self._filter.process_frame(frame)
        elif not isinstance(frame, InputAudioRawFrame):
            await self.push_frame(frame, direction)
        elif audio := await self._filter.filter(frame.audio):
            filtered = copy.copy(frame)  # earlier processors may still hold the frame that came
            filtered.audio, filtered.num_frames = audio, len(audio) // (2 * frame.num_channels)
            await self.push_frame(filtered, direction)
