"""Any Hopline graph as a LiveKit frame processor, which goes in as `noise_cancellation`."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from hopline.adapters import sound
from hopline.engine.background_compiling import compiling_in_background
from hopline.engine.stream import Stream
from hopline.errors import HoplineError
from hopline.events import Event
from hopline.extras import require_extra

require_extra("livekit", "the LiveKit adapter", "livekit")

from livekit import rtc  # noqa: E402


class HoplineFrameProcessor(rtc.FrameProcessor[rtc.AudioFrame]):
    """Gives a frame for each frame, `delay` samples late. Make one for each track, with `open`.

    LiveKit calls it on the event loop and cannot await it, so each hop is computed there.
    """

    def __init__(self, stream: Stream, on_event: Callable[[Event], None] | None = None) -> None:
        self._stream, self._on_event, self._enabled = stream, on_event, True
        (self._spec,) = stream.feed.engine.plan.inputs.values()
        specs = stream.feed.engine.output_specs
        (self.delay,) = (x for port, x in stream.feed.delays.items() if specs[port].kind == "audio")
        self._stale = 0  # samples still to come out that went in before it was last switched off

    @classmethod
    async def open(
        cls,
        graph: sound.GraphOrName = "denoise",
        rate: int = 48000,
        channels: int = 1,
        *,
        backend: str = "auto",
        on_event: Callable[[Event], None] | None = None,
        **settings: Any,
    ) -> Self:
        """Loads and compiles off the event loop. `rate` and `channels` are those of the frames."""
        is_unwanted = threading.Event()

        def opened() -> Stream:
            with compiling_in_background(is_unwanted):
                fitted = sound.as_filter(sound.graph_of(graph, settings), rate, channels)
                return fitted.open(rate, channels, backend=backend, constant=True)

        opening = asyncio.get_running_loop().run_in_executor(None, opened)
        try:
            return cls(await asyncio.shield(opening), on_event)
        except asyncio.CancelledError:
            is_unwanted.set()  # which ends a compilation in another process
            opening.add_done_callback(_close_if_opened)
            raise

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        if not value:
            self._stale = self.delay
        self._enabled = value

    def set(self, name: str, value: float | str) -> None:
        """Move one of the graph's live parameters."""
        self._stream.set(name, value)

    def _process(self, frame: rtc.AudioFrame) -> rtc.AudioFrame:
        rate, channels = frame.sample_rate, frame.num_channels
        if rate != self._spec.rate or channels != self._spec.channels:
            raise HoplineError(
                f"the processor was opened for {self._spec}, and this frame differs.\n"
                f"Open it with rate={rate}, channels={channels}."
            )
        samples = sound.samples_of(frame.data, channels)[:, : frame.samples_per_channel]
        made, events = sound.sound_and_events(self._stream.push(samples))
        if self._on_event:
            for event in events:
                self._on_event(event)
        if self._stale:
            made = made * (np.arange(made.shape[1]) >= self._stale)
            self._stale = max(self._stale - made.shape[1], 0)
        pcm = sound.pcm_of(made)
        return rtc.AudioFrame(pcm, rate, channels, made.shape[1], userdata=frame.userdata)

    def _close(self) -> None:
        self._stream.close()


def _close_if_opened(opening: asyncio.Future[Stream]) -> None:
    if not opening.exception():
        opening.result().close()
