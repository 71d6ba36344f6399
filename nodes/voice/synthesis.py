"""Runs a compiled voice: phonemes in, and their sound out, a piece at a time."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hopline import cache, files, progress
from hopline.backends import choice, onnx_session, precision, verified
from hopline.engine.keeping_up import bare_seconds
from hopline.errors import HoplineError, HoplineWarning
from hopline.nodes.voice.compiled import CompiledVoice, Delivery, StreamedPart, phrase_inputs
from hopline.program import store
from hopline.program.value import Array
from hopline.runtime import replay
from hopline.runtime.guard import Guard
from hopline.runtime.runner import Runner
from hopline.threads import allowed_cores

_KEPT_VOICES = 4  # in memory, for the streams that open later
_LOADING = threading.Lock()
_MOST_LOAD = 0.6  # of real time, for the decoder. The rest is for the encoder and the flow


@dataclass(frozen=True)
class Voice:
    """What all streams of one voice share."""

    compiled: CompiledVoice
    session: Any
    """Of the encoder. Threads may run it at once."""


def load_voice(path: Path) -> Voice:
    status = path.stat()
    with _LOADING:  # streams that open together compile it once
        return _loaded(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(_KEPT_VOICES)
def _loaded(path: Path, *_version: int) -> Voice:
    def build() -> CompiledVoice:
        from hopline.nodes.voice.compiling import compile_voice

        return compile_voice(path)

    onnx_session.runtime()
    with progress.compiling("the voice"):
        compiled, _ = store.cached(f"voice {files.digest(path)} {cache.code_digest()}", build)
        return Voice(compiled, onnx_session.open_session(compiled.encoder.model.tobytes()))


class _RunningPart:
    """The flow or the decoder, with the state of one phrase."""

    def __init__(self, part: StreamedPart, backend: str) -> None:
        self._part, chosen = part, choice.choose(backend, part.streaming)
        if chosen.is_fallback:
            warnings.warn(f"a part of the voice: {chosen.fallback_note}", HoplineWarning, 2)
        chosen, self.executor = choice.start_chosen(chosen, part.streaming.program)
        self.backend = chosen.name
        self._runner = Runner(part.streaming, self.executor, Guard("the voice", [True]))

    def stream(self, chunks: Iterator[Array], encoded: Mapping[str, Array]) -> Iterator[Array]:
        """Its output for a phrase whose frames come in chunks. Each item costs one hop."""
        runner, streaming = self._runner, self._part.streaming
        state = runner.start(0)
        for index, name in enumerate(self._part.conditions, 1):
            if streaming.inputs[index].axis is None:
                runner.set_static(0, index, encoded[name])
            else:
                state.inputs[index].put(encoded[name])
        for chunk in chunks:
            for start in range(0, chunk.shape[-1], streaming.hop):
                state.inputs[0].put(chunk[..., start : start + streaming.hop])
                runner.run()
                yield state.outputs[0].take()
        runner.finish(0)
        runner.run()
        yield state.outputs[0].take()


class Synthesiser:
    """One stream's way through a voice. It speaks one phrase at a time."""

    def __init__(self, voice: Voice, delivery: Delivery, backend: str) -> None:
        self._voice, compiled = voice, voice.compiled
        self._settings = compiled.encoder.settings(delivery)
        self._flow = _RunningPart(compiled.flow, backend)
        self._decoder = _RunningPart(compiled.decoder, backend)
        self.backends = self._flow.backend, self._decoder.backend
        streaming = compiled.decoder.streaming
        self._hop_samples = streaming.outputs[0].steps
        self._frame_samples = self._hop_samples // streaming.hop

    def use_threads(self, count: int) -> None:
        self._flow.executor.threads = self._decoder.executor.threads = count

    def threads_to_keep_up(self, rate: int) -> int:
        """One, or more where one would fall behind. No phrase may be under way."""
        executor, count = self._decoder.executor, 1
        most = min(executor.useful_threads, allowed_cores())
        while count < most:
            self.use_threads(count)
            if bare_seconds(executor) <= _MOST_LOAD * self._hop_samples / rate:
                break
            count = min(2 * count, most)
        return count

    def begin(self, ids: Sequence[int]) -> tuple[Array, Iterator[Array]]:
        """The sample at which each id starts, and last the phrase's length; and then its sound.

        Each piece is computed when it is asked for.
        """
        session, encoder = self._voice.session, self._voice.compiled.encoder
        names = [each.name for each in session.get_outputs()]
        found = session.run(names, self._settings | phrase_inputs(ids))
        encoded = dict(zip(names, found, strict=True))
        frames = np.cumsum([0, *encoded[encoder.durations].reshape(-1)]).astype(int)
        flowed = self._flow.stream(iter([encoded[encoder.latent]]), encoded)
        pieces = (x.flatten() for x in self._decoder.stream(flowed, encoded) if x.size)
        return frames * self._frame_samples, pieces


def start_verified(voice: Voice, delivery: Delivery, backend: str) -> Synthesiser:
    """On a backend that has given ONNX Runtime's sound for this voice, on this machine."""
    compiled, full = voice.compiled, precision.without_low_precision(backend)

    def verify() -> None:
        progress.report("checking it against ONNX Runtime")
        _, pieces = Synthesiser(voice, compiled.trial.delivery, full).begin(compiled.trial.ids)
        found = np.concatenate(list(pieces))
        if problem := replay.mismatch([found[:, None]], [compiled.trial.sound[:, None]]):
            raise HoplineError(
                f"on the {full} backend, the voice {problem}.\n"
                "Use another backend. This is a fault in Hopline: please report it."
            )

    with progress.compiling("the voice"):
        started = Synthesiser(voice, delivery, backend)
        # The check covers both Programs, so the flow's key goes into its record too.
        what = f"{started.backends}, after {compiled.flow.streaming.program.key}"
        verified.once(compiled.decoder.streaming.program, what, 1, verify)
    return started
