"""One speech recogniser for every stream in the process, on a thread of its own."""

from __future__ import annotations

import atexit
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hopline import gpu
from hopline.backends import choice
from hopline.engine.worker import Worker
from hopline.errors import HoplineError, HoplineWarning
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.transcript import Transcript
from hopline.nodes.speech.whisper.running import RunningWhisper
from hopline.nodes.speech.whisper.transcriber import Whisper
from hopline.nodes.speech.whisper.vocabulary import vocabulary_of
from hopline.program.value import Array


class Model(Protocol):
    """What the recogniser needs of a model. `Whisper` describes both methods."""

    def configure(self, threads: int, whole_window: bool) -> None: ...

    def transcribe(
        self,
        samples: Array,
        language: str | LanguageFollower,
        prompt: str,
        between_steps: Callable[[], None],
    ) -> Transcript: ...


@dataclass
class Utterance:
    """A job for the recogniser. Whoever submitted it may still change its last two fields."""

    samples: Array
    language: str | LanguageFollower
    prompt: str = ""
    threads: int = 1
    whole_window: bool = False
    gives_way: bool = False
    """Whether work on it stops as soon as a required job waits."""
    is_wanted: bool = True


class _GivenUp(Exception):
    pass


class Recogniser(Worker[Utterance, Transcript]):
    """Transcribes utterances in turn. One whose work is stopped gets an empty text."""

    def __init__(self, model: Model) -> None:
        self._model = model
        super().__init__("recogniser", lambda batch: [self._transcribe(x) for x in batch])
        atexit.register(self.close)  # the interpreter must not free the code that it is running

    def _transcribe(self, utterance: Utterance) -> Transcript:
        def stop_if_unwanted() -> None:
            if not utterance.is_wanted or (utterance.gives_way and self.has_required_jobs):
                raise _GivenUp

        self._model.configure(utterance.threads, utterance.whole_window)
        try:
            return self._model.transcribe(
                utterance.samples, utterance.language, utterance.prompt, stop_if_unwanted
            )
        except _GivenUp:
            return Transcript()


_loaded: dict[tuple[Path, str], Recogniser] = {}
_loading = threading.Lock()


def recogniser_for(folder: Path, backend: str) -> Recogniser:
    """For `auto`, it runs on the GPU if that works."""
    if choice.parse(backend)[0] != "auto":
        return _recogniser_on(folder, backend.lower())
    if not gpu.identity():
        return _recogniser_on(folder, "native")
    if not (reason := gpu.why_unusable()):
        try:
            return _recogniser_on(folder, "cuda")
        except (HoplineError, RuntimeError) as error:  # as when its memory is full
            reason = gpu.first_line(error)
    recogniser = _recogniser_on(folder, "native")  # a fault of the checkpoint's is raised here
    warnings.warn(f"Whisper runs on the CPU, since the GPU cannot: {reason}", HoplineWarning, 2)
    return recogniser


def _recogniser_on(folder: Path, backend: str) -> Recogniser:
    with _loading:
        if (folder, backend) not in _loaded:
            whisper = Whisper(RunningWhisper(folder, backend), vocabulary_of(folder))
            _loaded[folder, backend] = Recogniser(whisper)
        return _loaded[folder, backend]
