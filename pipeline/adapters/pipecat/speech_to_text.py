"""Pipecat's speech to text, on `captions`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from pipecat.frames.frames import (
    DataFrame,
    EndFrame,
    Frame,
    InterimTranscriptionFrame,
    SpeechControlParamsFrame,
    TranscriptionFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessorSetup
from pipecat.services.settings import STTSettings
from pipecat.services.stt_service import STTService
from pipecat.transcriptions.language import Language
from pipecat.utils.time import time_now_iso8601

from hopline.adapters.pipecat.pools import CALLS_IN_A_POOL, Seat
from hopline.adapters.sound import samples_of
from hopline.api.graph import load
from hopline.engine.async_pool import AsyncPool
from hopline.events import Event

Utterance = asyncio.Queue[bytes | None]  # its sound, and None at its end
_LEAD_SECONDS = 1  # of sound before a detector's start, which always comes late
# Pipecat waits this long for a text, and then ends the turn with the texts that it has.
_MOST_WAIT_SECONDS = 2.0


class NoWordsFrame(DataFrame):
    """What the voice detector took for speech held no words."""


class HoplineSTTService(STTService):
    """Whisper, as `captions` runs it. `settings` are that graph's, such as `prompt` or `partials`.

    If the pipeline has a voice detector, only what that takes for speech is transcribed, as soon
    as it ends. Otherwise `captions` finds the speech by itself.
    """

    def __init__(
        self,
        model: str = "openai/whisper-base",
        language: str = "auto",
        *,
        backend: str = "auto",
        **settings: Any,
    ) -> None:
        super().__init__(
            settings=STTSettings(model=model, language=None if language == "auto" else language),
            ttfs_p99_latency=_MOST_WAIT_SECONDS,
        )
        self._graph_settings, self._backend = {"model": model, **settings}, backend
        self._seat: Seat | None = None
        self._listening: asyncio.Task[None] | None = None
        self._utterances = asyncio.Queue[Utterance]()
        self._utterance: Utterance | None = None
        self._lead, self._follows_detector = bytearray(), False

    def language_to_service_language(self, language: Language) -> str:
        return language.value.partition("-")[0]  # Whisper knows no regions

    async def setup(self, setup: FrameProcessorSetup) -> None:  # type: ignore[override]
        await super().setup(setup)
        settings = self._graph_settings | {"language": self._language}

        def make_pool() -> AsyncPool:
            return load("captions", **settings).open_pool_async(
                CALLS_IN_A_POOL, self.sample_rate, backend=self._backend, realtime=False
            )

        key = "captions", repr(settings), self.sample_rate, self._backend
        self._seat = Seat(key, make_pool, CALLS_IN_A_POOL)
        await self._seat.set_up()
        self._listening = self.create_task(self._listen(self._seat))

    @property
    def _language(self) -> str:
        return str(self._settings.language or "auto")

    async def loaded(self) -> None:
        """Waits for a first compilation. Until then, what is said waits."""
        if self._seat:
            await self._seat.pool()

    async def stop(self, frame: EndFrame) -> None:
        self._end_utterance()
        await self._utterances.join()
        await super().stop(frame)

    async def cleanup(self) -> None:
        await super().cleanup()  # type: ignore[no-untyped-call]
        if self._listening:
            await self.cancel_task(self._listening)
        if self._seat:
            await self._seat.leave()

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, SpeechControlParamsFrame) and frame.vad_params:
            if not self._follows_detector:
                self._end_utterance()
            self._follows_detector = True
        elif isinstance(frame, VADUserStartedSpeakingFrame):
            self._follows_detector = True
            self._add_to_utterance(b"")
        elif isinstance(frame, VADUserStoppedSpeakingFrame):
            self._end_utterance()
        await super().process_frame(frame, direction)

    async def run_stt(self, audio: bytes) -> AsyncGenerator[Frame | None, None]:
        """It only queues the sound, which must go on to the detector without waiting."""
        if self._utterance or not self._follows_detector:
            self._add_to_utterance(audio)
        else:
            self._lead += audio
            del self._lead[: -2 * _LEAD_SECONDS * self.sample_rate]
        yield None

    def _add_to_utterance(self, audio: bytes) -> None:
        """If none is going on, one begins, with the sound that led up to it."""
        if not self._listening:  # the setup has failed, and nothing would ever read it
            return
        if not self._utterance:
            self._utterance = Utterance()
            self._utterances.put_nowait(self._utterance)
        self._utterance.put_nowait(bytes(self._lead) + audio)
        self._lead.clear()

    def _end_utterance(self) -> None:
        if self._utterance:
            self._utterance.put_nowait(None)
        self._utterance = None

    async def _listen(self, seat: Seat) -> None:
        while True:
            utterance = await self._utterances.get()
            try:
                await self._transcribe(seat, utterance)
            except Exception as error:  # if this task ended, `stop` would wait for ever
                if self._utterance is utterance:
                    self._utterance = None
                await self.push_error(str(error), error)
            finally:
                self._utterances.task_done()

    async def _transcribe(self, seat: Seat, utterance: Utterance) -> None:
        stream, language, has_words = await seat.new_stream(), "", False
        while (audio := await utterance.get()) is not None:
            if language != self._language:  # Pipecat's settings may change at any time
                await stream.set("language", language := self._language)
            await stream.push(samples_of(audio, 1))
            for event in stream.take():
                has_words |= await self._push_text(event, is_last=not self._follows_detector)
        await stream.flush()
        events = stream.take()
        for event in events:
            is_last = event is events[-1] and self._utterances.empty()
            has_words |= await self._push_text(event, is_last)
        if not has_words:
            await self.push_frame(NoWordsFrame())

    async def _push_text(self, event: Event, is_last: bool) -> bool:
        """Returns whether it was a final text. Pipecat may end the turn on the last one."""
        if not any(map(str.isalnum, event.text)):
            return False
        text, now = event.text, time_now_iso8601()
        if event.type == "partial":
            await self.push_frame(InterimTranscriptionFrame(text, self._user_id, now, result=event))
            return False
        frame = TranscriptionFrame(text, self._user_id, now, result=event, finalized=is_last)
        await self.push_frame(frame)
        return True
