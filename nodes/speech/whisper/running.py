"""A checkpoint's compiled encoder and decoder, from the cache, running on one backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hopline import cache, files, progress
from hopline.backends import choice
from hopline.errors import HoplineWarning
from hopline.models import hub
from hopline.models.speech.utterances import Samples
from hopline.nodes.speech.whisper.encoder import CompiledEncoder, Encoder
from hopline.nodes.speech.whisper.features import MelSpectrogram
from hopline.program import store
from hopline.program.decoding import DecoderPrograms
from hopline.program.value import Array
from hopline.runtime.decoder import Decoder

# Frames. Each step on a GPU costs a transfer and a wait, so there they are fewer and larger.
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 64, 256


@dataclass(frozen=True)
class CompiledWhisper:
    mel: MelSpectrogram
    encoder: CompiledEncoder
    decoder: DecoderPrograms


def _compiled(folder: Path, block_frames: int) -> CompiledWhisper:
    def build() -> CompiledWhisper:
        from hopline.nodes.speech.whisper.compiling import compile_whisper

        return CompiledWhisper(*compile_whisper(folder, block_frames))

    read = [*hub.weight_files(folder), *sorted(folder.glob("*config.json"))]
    digests = [files.digest(path) for path in read]
    made_by = cache.code_digest(), hub.transformers_version()
    return store.cached(f"whisper {digests} {block_frames} {made_by}", build)[0]


class RunningWhisper:
    """`listen` to an utterance, and then `read` its tokens."""

    def __init__(self, folder: Path, backend: str) -> None:
        is_gpu = choice.parse(backend)[0] in choice.GPU_BACKENDS
        with progress.compiling("Whisper"):
            compiled = _compiled(folder, _BLOCK_ON_GPU if is_gpu else _BLOCK_ON_CPU)
            self._encoder = Encoder(compiled.encoder, backend)
            self._decoder = Decoder.start(compiled.decoder, backend)
        self.mel = compiled.mel
        self._heard_frames, self._whole_window = 0, False
        if notes := self._decoder.notes:
            warnings.warn(f"Whisper's decoder: {'; '.join(notes)}", HoplineWarning, stacklevel=2)

    def configure(self, threads: int, whole_window: bool) -> None:
        """With `whole_window`, it encodes all of the padding instead of a sample."""
        self._whole_window = whole_window
        self._decoder.use_threads(threads)
        for executor in self._encoder.executors:
            executor.threads = threads

    def listen(self, samples: Samples, between_steps: Callable[[], None]) -> None:
        self._heard_frames = max(len(samples) // self.mel.frame_samples, 1)
        keys, values = context = self._decoder.context
        into = [x for layer in zip(keys, values, strict=True) for x in layer]
        exact = self.mel.frames if self._whole_window else self._heard_frames
        self._encoder(self.mel(samples), exact, into, between_steps)
        self._decoder.set_context(context)

    def forget_tokens(self) -> None:
        self._decoder.rewind(0)

    def read(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        """The logits after the last of them, and its attention, of (heads, frames of speech)."""
        *_, (logits, attention) = self._decoder.read(np.array(tokens)[:, None])
        return logits[-1, 0].copy(), attention[-1, 0, :, : self._heard_frames].copy()
