"""Whisper, on a batch of short utterances, each in a language of its own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from hopline.models import hub
from hopline.models.speech.configs import RATE

_TOKENS_A_SECOND, _SPARE_TOKENS = 12, 10  # more than speech holds, and an end to any loop
_SURE_OF_SILENCE, _DOUBTFUL_TEXT = 0.6, -1.0  # the thresholds that Whisper's paper gives


class Whisper:
    def __init__(self, folder: Path) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = hub.load(folder, "WhisperForConditionalGeneration").to(self._device)
        self._processor = hub.transformers().WhisperProcessor.from_pretrained(folder)
        self._settings = settings = self._model.generation_config
        self._languages = {
            token[2:-2]: index
            for token, index in (getattr(settings, "lang_to_id", None) or {}).items()
        }

    @torch.inference_mode()
    def transcribe(
        self, utterances: Sequence[NDArray[np.float32]], languages: Sequence[str]
    ) -> list[tuple[str, str]]:
        """Each one's text, and its language, which is found where it is given as `auto`."""
        settings, count = self._settings, len(utterances)
        features = self._processor.feature_extractor(
            list(utterances), sampling_rate=RATE, return_tensors="pt"
        ).input_features
        heard, cache = self._model.model.encoder(features.to(self._device)), None

        def next_logits(tokens: list[list[int]]) -> torch.Tensor:
            nonlocal cache
            given = torch.tensor(tokens, device=self._device)
            result = self._model(
                encoder_outputs=heard,
                decoder_input_ids=given,
                cache=cache,
                use_cache=True,
            )
            cache = result.cache
            return result.logits[:, -1].log_softmax(-1).cpu()  # type: ignore[no-any-return]

        first = next_logits([[settings.decoder_start_token_id]] * count)
        silence = first[:, settings.no_timestamps_token_id - 1].exp()
        prompts = [[settings.no_timestamps_token_id]] * count
        if names := list(self._languages):
            likeliest = first[:, list(self._languages.values())].argmax(1).tolist()
            languages = [
                names[i] if x == "auto" else x for x, i in zip(languages, likeliest, strict=True)
            ]
            task = settings.task_to_id["transcribe"]
            prompts = [[self._languages[name], task, *prompts[0]] for name in languages]
        end, logits = settings.eos_token_id, next_logits(prompts)
        room = [min(len(x) * _TOKENS_A_SECOND // RATE + _SPARE_TOKENS, 440) for x in utterances]
        texts, sureness, unfinished = [list[int]() for _ in room], [0.0] * count, set(range(count))
        while unfinished:
            logits[:, [*settings.suppress_tokens, *range(end + 1, logits.shape[1])]] = -torch.inf
            scores, tokens = (column.tolist() for column in logits.max(1))
            for row in list(unfinished):
                texts[row].append(tokens[row])
                sureness[row] += scores[row]
                if tokens[row] == end or len(texts[row]) == room[row]:
                    unfinished.remove(row)
            if unfinished:
                logits = next_logits([[token] for token in tokens])
        words = self._processor.tokenizer.batch_decode(texts, skip_special_tokens=True)
        return [
            (
                ""
                if quiet > _SURE_OF_SILENCE and sure / len(text) < _DOUBTFUL_TEXT
                else " ".join(said.split()),
                name,
            )
            for said, text, sure, quiet, name in zip(
                words, texts, sureness, silence, languages, strict=True
            )
        ]
