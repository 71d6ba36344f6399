"""This machine's microphone and speaker, for an agent whose models keep the cores busy."""

from __future__ import annotations

from typing import Any

from hopline.extras import require_extra

require_extra("pipecat", "the local transport", "pyaudio")

import pyaudio  # noqa: E402
from pipecat.transports.base_transport import BaseTransport  # noqa: E402
from pipecat.transports.local.audio import (  # noqa: E402
    LocalAudioInputTransport,
    LocalAudioOutputTransport,
    LocalAudioTransportParams,
)

# PortAudio holds two blocks. Longer ones would keep an interrupted reply audible for too long.
_SPEAKER_BLOCK_SECONDS = 0.01


class BufferedAudio(pyaudio.PyAudio):  # type: ignore[misc]
    """PyAudio's own buffer may last only 8 ms, and the event loop can wait that long for a core."""

    def open(self, **options: Any) -> Any:
        if options.get("output"):
            options.setdefault("frames_per_buffer", round(options["rate"] * _SPEAKER_BLOCK_SECONDS))
        return super().open(**options)


class LocalTransport(BaseTransport):
    """Pipecat's `LocalAudioTransport`, with enough of a buffer that the speaker does not click."""

    def __init__(self, params: LocalAudioTransportParams) -> None:
        super().__init__()
        audio = BufferedAudio()
        self._microphone = LocalAudioInputTransport(audio, params)
        self._speaker = LocalAudioOutputTransport(audio, params)

    def input(self) -> LocalAudioInputTransport:
        return self._microphone

    def output(self) -> LocalAudioOutputTransport:
        return self._speaker
