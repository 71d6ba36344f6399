"""Lets the user speak over a reply, while a cough or an echo does not end it."""

from __future__ import annotations

import asyncio
import contextlib

from pipecat.frames.frames import (
    Frame,
    InterimTranscriptionFrame,
    InterruptionFrame,
    TranscriptionFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.turns.user_start import (
    BaseUserTurnStartStrategy,
    TranscriptionUserTurnStartStrategy,
    VADUserTurnStartStrategy,
)

from hopline.adapters.pipecat.playback import Playback
from hopline.adapters.pipecat.speech_to_text import NoWordsFrame
from hopline.errors import HoplineError

# After the voice has stopped, a reply waits this long for words, unless told that there are none.
_WORDS_SECONDS = 2.0
# The longest wait for an interruption to reach the output. A processor might keep it back.
_INTERRUPTION_SECONDS = 1.0


class BargeIn(FrameProcessor):
    """Goes between the speech recogniser and the user's aggregator.

    A tenth of a second of sound is too little to tell a word from a cough. So a voice only pauses
    the reply. Words then end it, and without any it goes on from where it was.
    """

    def __init__(self, playback: Playback, output: FrameProcessor) -> None:
        super().__init__()
        if not isinstance(output, BaseOutputTransport):
            raise HoplineError(f"{output} is no transport's output.\nPass transport.output().")
        self._playback, self._output = playback, output
        self._is_user_speaking = self._has_interrupted = False
        self._resuming: asyncio.TimerHandle | None = None
        self._output_is_cleared = asyncio.Event()
        output.add_event_handler("on_after_process_frame", self._after_output)

    @staticmethod
    def start_strategies() -> list[BaseUserTurnStartStrategy]:
        """Pipecat's usual ones, except that they leave interrupting to this processor."""
        kinds = VADUserTurnStartStrategy, TranscriptionUserTurnStartStrategy
        return [kind(enable_interruptions=False) for kind in kinds]

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, VADUserStartedSpeakingFrame):
            self._is_user_speaking, self._has_interrupted = True, False
            self._cancel_resuming()
            self._playback.pause(self._output)
        elif isinstance(frame, VADUserStoppedSpeakingFrame):
            self._is_user_speaking = False
            self._resume_in(_WORDS_SECONDS)
        elif isinstance(frame, NoWordsFrame) and not self._is_user_speaking:
            self._resume_in(0)
        elif isinstance(frame, TranscriptionFrame | InterimTranscriptionFrame):
            is_final = isinstance(frame, TranscriptionFrame)
            if frame.text.strip() and (is_final or not self._has_interrupted):
                await self._interrupt()
        await self.push_frame(frame, direction)

    async def _interrupt(self) -> None:
        """It waits, so that the words that were heard enter the history before the user's do."""
        self._has_interrupted = True
        self._output_is_cleared.clear()
        await self.broadcast_frame(InterruptionFrame)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._output_is_cleared.wait(), _INTERRUPTION_SECONDS)

    async def _after_output(self, _: FrameProcessor, frame: Frame) -> None:
        if isinstance(frame, InterruptionFrame):
            self._playback.resume(was_interrupted=True)
            self._output_is_cleared.set()

    def _resume_in(self, seconds: float) -> None:
        self._cancel_resuming()
        self._resuming = asyncio.get_running_loop().call_later(seconds, self._playback.resume)

    def _cancel_resuming(self) -> None:
        if self._resuming:
            self._resuming.cancel()

    async def cleanup(self) -> None:
        await super().cleanup()  # type: ignore[no-untyped-call]
        self._cancel_resuming()
