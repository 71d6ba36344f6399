"""One speech recogniser for every stream in the process, on a thread of its own."""

from __future__ import annotations

import atexit
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from hopline import gpu
from hopline.backends import choice
from hopline.errors import HoplineWarning
from hopline.models.speech.languages import LanguageFollower
from hopline.program.value import Array

_MOST_IN_A_BATCH = 8


class Model(Protocol):
    def transcribe(
        self, utterances: Sequence[Array], languages: Sequence[str | LanguageFollower]
    ) -> list[str]: ...


@dataclass
class Job:
    samples: Array
    language: str | LanguageFollower
    is_final: bool
    result: Future[str] = field(default_factory=Future)


class Recogniser:
    """Whatever waits is taken as one batch. While a final text waits, partial ones are dropped."""

    def __init__(self, model: Model) -> None:
        self._model, self._waiting, self._changed = model, list[Job](), threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="hopline-recogniser", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # torch aborts if the interpreter ends under it

    def submit(self, job: Job) -> Future[str]:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.result

    def _next_batch(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            finals = [job for job in self._waiting if job.is_final]
            wanted = finals or self._waiting[:_MOST_IN_A_BATCH]
            for job in self._waiting:
                if self._closed or (not job.is_final and all(job is not each for each in wanted)):
                    job.result.cancel()
            self._waiting = wanted[_MOST_IN_A_BATCH:]
            return [
                job
                for job in wanted[:_MOST_IN_A_BATCH]
                if job.result.set_running_or_notify_cancel()
            ]

    def _work(self) -> None:
        while not self._closed:
            if not (batch := self._next_batch()):
                continue
            try:
                results = self._model.transcribe(
                    [j.samples for j in batch], [j.language for j in batch]
                )
            except BaseException as error:  # or whoever reads these results would wait for ever
                for job in batch:
                    job.result.set_exception(error)
            else:
                for job, result in zip(batch, results, strict=True):
                    job.result.set_result(result)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()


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
