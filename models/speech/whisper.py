"""Whisper, on a batch of short utterances, each in a language of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hopline import gpu
from hopline.models import hub
from hopline.models.speech.configs import RATE
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.repetition import first_loop, without_loops
from hopline.models.speech.utterances import Samples, at_speaking_level, quietest_sample

_SURE_OF_SILENCE, _DOUBTFUL_TEXT = 0.6, -1.0  # the thresholds that Whisper's paper gives
_TOKENS_BETWEEN_CHECKS = 16  # for a loop
_SHORTEST_TO_HALVE_SECONDS = 2
_FEWEST_TOKENS_A_SECOND, _SPARE_SECONDS = 2, 1  # read English has over 3


@dataclass
class _Attempt:
    """One pass of the decoder over one utterance."""

    language: str
    silence: float
    """The chance that nobody speaks."""
    tokens: list[int] = field(default_factory=list)
    log_chance: float = 0
    text: str = ""
    has_ended: bool = False
    loops: bool = False

    @property
    def is_silent(self) -> bool:
        is_doubtful = self.log_chance / len(self.tokens) < _DOUBTFUL_TEXT
        return self.silence > _SURE_OF_SILENCE and is_doubtful


class _Decoding:
    """Feeds tokens to the decoder, a row for each utterance."""

    def __init__(self, model: Any, features: torch.Tensor) -> None:
        self._model = model
        self._cache = None
        self._encoded = model.model.encoder(features.to(model.device))
        self.room: int = model.config.max_target_positions
        """How many more tokens the decoder can take."""

    def log_chances_after(self, tokens: list[list[int]]) -> torch.Tensor:
        result = self._model(
            encoder_outputs=self._encoded,
            decoder_input_ids=torch.tensor(tokens, device=self._model.device),
            cache=self._cache,
            use_cache=True,
        )
        self._cache = result.cache
        self.room -= len(tokens[0])
        return result.logits[:, -1].log_softmax(-1).cpu()  # type: ignore[no-any-return]


class Whisper:
    """Transcribes with greedy decoding, and guards against Whisper's loops and early stops."""

    def __init__(self, folder: Path, device: str) -> None:
        self._model = hub.load(folder, "WhisperForConditionalGeneration").to(device)
        self._precision = gpu.true_float32 if device == "cuda" else contextlib.nullcontext
        self._processor = hub.transformers().WhisperProcessor.from_pretrained(folder)
        self._settings = settings = self._model.generation_config
        self._languages = {
            token[2:-2]: index
            for token, index in (getattr(settings, "lang_to_id", None) or {}).items()
        }
        self._end = int(np.min(settings.eos_token_id))  # some models give a list
        special = range(self._end + 1, self._model.config.vocab_size)
        self._suppressed = torch.tensor([*(settings.suppress_tokens or ()), *special])

    @torch.inference_mode()
    def transcribe(
        self, utterances: Sequence[Samples], languages: Sequence[str | LanguageFollower]
    ) -> list[str]:
        with self._precision():
            attempts = self._attempt([at_speaking_level(x) for x in utterances], languages)
        return [self._whole_text(*each) for each in zip(utterances, attempts, strict=True)]

    def _whole_text(self, samples: Samples, attempt: _Attempt) -> str:
        """A text that loops, outgrows the decoder or stops early is made again, half by half.

        That keeps what someone really repeats, since each half holds fewer rounds of it.
        """
        if attempt.is_silent:
            return ""
        seconds = len(samples) / RATE
        is_clean = attempt.has_ended and not attempt.loops
        is_sparse = len(attempt.tokens) < _FEWEST_TOKENS_A_SECOND * (seconds - _SPARE_SECONDS)
        if (is_clean and not is_sparse) or seconds < _SHORTEST_TO_HALVE_SECONDS:
            return without_loops(attempt.text)
        third = len(samples) // 3
        halves = np.split(samples, [third + quietest_sample(samples[third:-third])])
        texts = self.transcribe(halves, [attempt.language] * 2)
        # Slow speech is sparse too, and noise can give the same few words for each half.
        if is_clean and sum(map(len, texts)) <= 2 * len(attempt.text):
            return attempt.text
        return " ".join(filter(None, texts))

    def _attempt(
        self, utterances: Sequence[Samples], languages: Sequence[str | LanguageFollower]
    ) -> list[_Attempt]:
        settings = self._settings
        features = self._processor.feature_extractor(
            list(utterances), sampling_rate=RATE, return_tensors="pt"
        ).input_features
        decoding = _Decoding(self._model, features)
        firsts = decoding.log_chances_after([[settings.decoder_start_token_id]] * len(utterances))
        no_speech = settings.no_timestamps_token_id - 1
        attempts = [
            _Attempt(self._language(asked, chances, len(samples)), float(chances[no_speech]))
            for samples, asked, chances in zip(utterances, languages, firsts.exp(), strict=True)
        ]
        tokens = [self._prompt(attempt.language) for attempt in attempts]
        while decoding.room and not all(each.has_ended or each.loops for each in attempts):
            log_chances = decoding.log_chances_after(tokens)
            log_chances[:, self._suppressed] = -torch.inf
            scores, best = (column.tolist() for column in log_chances.max(1))
            for attempt, token, score in zip(attempts, best, scores, strict=True):
                if not (attempt.has_ended or attempt.loops):
                    self._extend(attempt, token, score, is_last=not decoding.room)
            tokens = [[token] for token in best]
        return attempts

    def _language(self, asked: str | LanguageFollower, chances: torch.Tensor, samples: int) -> str:
        if not self._languages:
            return "en"
        if isinstance(asked, str):
            return asked
        by_name = {name: float(chances[token]) for name, token in self._languages.items()}
        return asked.choose(by_name, samples / RATE)

    def _prompt(self, language: str) -> list[int]:
        settings = self._settings
        if not self._languages:
            return [settings.no_timestamps_token_id]
        task = settings.task_to_id["transcribe"]
        return [self._languages[language], task, settings.no_timestamps_token_id]

    def _extend(self, attempt: _Attempt, token: int, log_chance: float, is_last: bool) -> None:
        attempt.tokens.append(token)
        attempt.log_chance += log_chance
        attempt.has_ended = token == self._end
        if attempt.has_ended or is_last or not len(attempt.tokens) % _TOKENS_BETWEEN_CHECKS:
            text = self._processor.tokenizer.decode([x for x in attempt.tokens if x != self._end])
            # A character can take several tokens, so a text that has not ended may stop inside one.
            attempt.text = " ".join(text.rstrip("\N{REPLACEMENT CHARACTER}").split())
            attempt.loops = first_loop(attempt.text) is not None
