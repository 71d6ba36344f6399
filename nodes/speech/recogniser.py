"""One speech recogniser for every stream in the process, on a thread of its own."""

from __future__ import annotations

import atexit
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from hopline import gpu
from hopline.backends import choice
from hopline.engine.worker import Worker
from hopline.errors import HoplineWarning
from hopline.models.speech.languages import LanguageFollower
from hopline.program.value import Array

_MOST_IN_A_BATCH = 8


class Model(Protocol):
    def transcribe(
        self, utterances: Sequence[Array], languages: Sequence[str | LanguageFollower]
    ) -> list[str]: ...


class Utterance(NamedTuple):
    samples: Array
    language: str | LanguageFollower


class Recogniser(Worker[Utterance, str]):
    """Transcribes whatever waits as one batch. Submit a partial text as an optional job."""

    def __init__(self, model: Model) -> None:
        def transcribe(batch: list[Utterance]) -> list[str]:
            return model.transcribe([x.samples for x in batch], [x.language for x in batch])

        super().__init__("recogniser", transcribe, _MOST_IN_A_BATCH)
        atexit.register(self.close)  # torch aborts if the interpreter ends under it


_loaded: dict[tuple[Path, str], Recogniser] = {}
_loading = threading.Lock()


def recogniser_for(folder: Path, backend: str) -> Recogniser:
    """It runs on the GPU for the CUDA backends, and for `auto` if the GPU works."""
    name = choice.parse(backend)[0]
    if name != "auto":
        return _recogniser_on(folder, "cuda" if name.endswith("cuda") else "cpu")
    if not gpu.identity():
        return _recogniser_on(folder, "cpu")
    if not (reason := gpu.why_unusable()):
        try:
            return _recogniser_on(folder, "cuda")
        except RuntimeError as error:  # as when its memory is full
            reason = gpu.first_line(error)
    warnings.warn(f"Whisper runs on the CPU, since the GPU cannot: {reason}", HoplineWarning, 2)
    return _recogniser_on(folder, "cpu")


def _recogniser_on(folder: Path, device: str) -> Recogniser:
    with _loading:
        if (folder, device) not in _loaded:
            from hopline.models.speech.whisper import Whisper

            _loaded[folder, device] = Recogniser(Whisper(folder, device))
        return _loaded[folder, device]
