"""Any Hopline graph as a Pipecat audio filter."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from fractions import Fraction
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
from hopline.adapters.pipecat.pools import Seat
from hopline.engine.async_stream import AsyncPool, AsyncStream
from hopline.errors import HoplineError
from hopline.events import Event

_CALLS_IN_A_POOL = 16
_PLAYBACK_SECONDS = 30  # that the output has to start, once the microphone has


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
        self._is_enabled, self._rate = True, 0
        self._moved: dict[str, Any] = {}

    async def start(self, sample_rate: int) -> None:
        await self.stop()
        self._rate = sample_rate
        if not self._playback:  # whose rate is known only once the whole pipeline has started
            await (await self._seated()).set_up()

    async def loaded(self) -> None:
        """Waits for a first compilation. Until then, the microphone's frames wait."""
        await (await self._seated()).pool()

    async def _seated(self) -> Seat:
        rate, channels, playback = self._rate, self._channels, self._playback
        rates: Any = rate
        counts: Any = channels
        if playback:
            try:
                await asyncio.wait_for(playback.has_started.wait(), _PLAYBACK_SECONDS)
            except TimeoutError:
                raise HoplineError(
                    "the filter's Playback never started.\nGive it to the transport as "
                    "audio_out_mixer, with audio_out_enabled=True."
                ) from None
            rates = {"near": rate, "far": playback.rate}
            counts = {"near": channels, "far": playback.channels}

        def make_pool() -> AsyncPool:
            graph = sound.graph_of(self._graph, self._settings)
            return sound.as_filter(graph, rate, channels, bool(playback)).open_pool_async(
                _CALLS_IN_A_POOL, rates, counts, backend=self._backend, realtime=False, threads=1
            )

        key = self._graph, repr((self._settings, rates, counts, self._backend))
        self._seat = self._seat or Seat(key, make_pool, _CALLS_IN_A_POOL)
        return self._seat

    async def _opened(self) -> AsyncStream:
        if not self._stream:
            self._stream = stream = await (await self._seated()).new_stream()
            for name, value in self._moved.items():
                await stream.set(name, value)
        return self._stream

    async def stop(self) -> None:
        seat, self._seat, self._stream = self._seat, None, None
        if seat:
            await seat.leave()

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            if frame.enable and not self._is_enabled:
                self._stream = None  # it still holds a little of the sound before the break
            self._is_enabled = frame.enable
        elif isinstance(frame, FilterUpdateSettingsFrame):
            for name, value in frame.settings.items():
                await (await self._opened()).set(name, value)
                self._moved[name] = value

    async def filter(self, audio: bytes) -> bytes:
        """Gives what is ready, which may be nothing. Pipecat then skips the frame."""
        if not self._is_enabled:
            return audio
        stream, near = await self._opened(), sound.samples_of(audio, self._channels)
        if self._playback:
            far = await self._playback.take(Fraction(near.shape[1], self._rate))
            await stream.push({"near": near, "far": far})
        else:
            await stream.push(near)
        cleaned = b""
        for samples, events in map(sound.sound_and_events, stream.take()):
            cleaned += sound.pcm_of(samples)
            if self._on_event:
                for event in events:
                    self._on_event(event)
        return cleaned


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
        if isinstance(frame, InputAudioRawFrame):
            if not (audio := await self._filter.filter(frame.audio)):
                return
            # Earlier processors may still hold the frame that came.
            frame = dataclasses.replace(frame, audio=audio)
        await self.push_frame(frame, direction)
