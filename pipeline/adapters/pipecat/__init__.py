"""Hopline inside Pipecat: a filter, speech to text, text to speech, and interruptions."""

import os

from hopline.extras import require_extra

require_extra("pipecat", "the Pipecat adapter", "pipecat")
# Pipecat's detectors run on ONNX Runtime, which otherwise reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from hopline.adapters.pipecat.audio_filter import FilterProcessor, HoplineFilter  # noqa: E402
from hopline.adapters.pipecat.barge_in import BargeIn  # noqa: E402
from hopline.adapters.pipecat.language_model import HoplineLLMService, LocalModel  # noqa: E402
from hopline.adapters.pipecat.playback import Playback  # noqa: E402
from hopline.adapters.pipecat.speech_to_text import HoplineSTTService  # noqa: E402
from hopline.adapters.pipecat.text_to_speech import HoplineTTSService  # noqa: E402

__all__ = [
    "BargeIn",
    "FilterProcessor",
    "HoplineFilter",
    "HoplineLLMService",
    "HoplineSTTService",
    "HoplineTTSService",
    "LocalModel",
    "Playback",
]
