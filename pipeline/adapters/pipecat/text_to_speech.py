"""Pipecat's text to speech, on `speak`."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from pipecat.frames.frames import ErrorFrame, Frame, TTSAudioRawFrame
from pipecat.processors.frame_processor import FrameDirection, FrameProcessorSetup
from pipecat.services.settings import TTSSettings
from pipecat.services.tts_service import TTSService
from pipecat.utils.text.base_text_aggregator import Aggregation
from pipecat.utils.text.simple_text_aggregator import SimpleTextAggregator

from hopline.adapters.pipecat.pools import Seat
from hopline.adapters.sound import pcm_of
from hopline.api.graph import load
from hopline.engine.async_pool import AsyncPool
from hopline.engine.async_stream import AsyncStream
from hopline.errors import HoplineError
from hopline.events import Word

_PAUSE_SECONDS = 0.2  # between the sentences of a reply
# After this long without sound, Pipecat counts the rest of a sentence as spoken. Its own 3 s can
# pass during a first compilation, or on a busy machine.
_MOST_WAIT_SECONDS = 300
_FEWEST_WORDS = 3  # of a first clause. A shorter one would be over before the next is ready


class _EarlyStart(SimpleTextAggregator):
    """Gives whole sentences, but begins each reply with its first clause, which comes sooner."""

    _has_begun = False

    async def aggregate(self, text: str) -> AsyncIterator[Aggregation]:
        for character in text:
            so_far = "" if self._has_begun else self.text.text
            if character == " " and so_far.endswith(",") and len(so_far.split()) >= _FEWEST_WORDS:
                clause, self._has_begun = self.text, True
                await super().reset()  # type: ignore[no-untyped-call]
                yield clause
            async for sentence in super().aggregate(character):
                self._has_begun = True
                yield sentence

    async def flush(self) -> Aggregation | None:
        self._has_begun = False
        return await super().flush()

    async def handle_interruption(self) -> None:
        self._has_begun = False
        await super().handle_interruption()  # type: ignore[no-untyped-call]


class HoplineTTSService(TTSService):
    """A Piper voice, as `speak` runs it. `settings` are that graph's, such as `speed`.

    Each word is sent behind the first half of its sound, so the history gets it once it is heard.
    """

    def __init__(
        self, voice: str = "en_US-ljspeech-medium", *, backend: str = "auto", **settings: Any
    ) -> None:
        super().__init__(
            settings=TTSSettings(model=None, voice=voice, language=None),
            push_text_frames=False,
            push_start_frame=True,
            push_stop_frames=True,
            stop_frame_timeout_s=_MOST_WAIT_SECONDS,
        )
        self._text_aggregator = _EarlyStart()  # type: ignore[no-untyped-call]
        self._graph_settings, self._backend = {"voice": voice, **settings}, backend
        self._seat: Seat | None = None
        self._reply, self._samples = "", 0  # the context's name, and how much of it was sent

    def can_generate_metrics(self) -> bool:
        return True

    async def setup(self, setup: FrameProcessorSetup) -> None:  # type: ignore[override]
        await super().setup(setup)

        def make_pool() -> AsyncPool:
            return load("speak", **self._graph_settings).open_pool_async(
                1, self.sample_rate, backend=self._backend, realtime=False, threads=1
            )

        # Voices gain nothing from a batch, so each call has its own thread. Weights are shared.
        self._seat = Seat(self, make_pool, slots=1)
        await self._seat.set_up()

    async def loaded(self) -> None:
        """Waits for a first compilation. Until then, a reply waits."""
        if self._seat:
            await self._seat.pool()

    async def cleanup(self) -> None:
        await super().cleanup()  # type: ignore[no-untyped-call]
        if self._seat:
            await self._seat.leave()

    async def push_frame(
        self, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        # A frame with a time is passed on by the transport's clock, which goes on while the sound
        # is late or paused. One without a time stays in the queue of the sound.
        if direction == FrameDirection.DOWNSTREAM:
            frame.pts = None
        await super().push_frame(frame, direction)

    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame | None, None]:
        assert self._seat
        if context_id != self._reply:
            self._reply, self._samples = context_id, 0
        else:
            yield self._sound(bytes(2 * round(_PAUSE_SECONDS * self.sample_rate)))
        try:
            stream = await self._seat.new_stream()
            await stream.push(text)
            await stream.flush()
            async for frame in self._sound_and_words(stream):
                yield frame
        except HoplineError as error:
            yield ErrorFrame(str(error), exception=error)
        yield self._sound(b"")  # Pipecat ends a reply at once only if its last text gave a frame

    def _sound(self, pcm: bytes) -> TTSAudioRawFrame:
        self._samples += len(pcm) // 2
        return TTSAudioRawFrame(pcm, self.sample_rate, 1, context_id=self._reply)

    async def _sound_and_words(self, stream: AsyncStream) -> AsyncGenerator[Frame, None]:
        words, first = deque[Word](), self._samples
        async for piece in stream:
            words.extend(word for phrase in piece["words"] for word in phrase.words)
            pcm = pcm_of(piece["speech"])
            while words:
                middle = first + round((words[0].start + words[0].end) / 2 * self.sample_rate)
                if (size := 2 * max(middle - self._samples, 0)) > len(pcm):
                    break
                yield self._sound(pcm[:size])
                pcm, word = pcm[size:], words.popleft()
                start = first / self.sample_rate + word.start
                await self.add_word_timestamps([(x, start) for x in word.text.split()], self._reply)
            yield self._sound(pcm)
