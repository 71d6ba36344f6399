"""A checkpoint's tokens: those of text, and those that tell Whisper what to do."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.models import hub


class Vocabulary:
    """The numbers of a checkpoint's special tokens, and its tokenizer."""

    def __init__(self, folder: Path) -> None:
        config = hub.read_json(folder / "config.json")
        settings = hub.read_json(folder / "generation_config.json")
        if "no_timestamps_token_id" not in settings:
            raise HoplineError(
                f"{folder / 'generation_config.json'} does not name Whisper's tokens.\n"
                "Use that of the model which it was trained from."
            )
        either = config | {name: x for name, x in settings.items() if x is not None}
        self._folder = folder
        self.room: int = config.get("max_target_positions", 448)
        """How many tokens the decoder can take."""
        self.start: int = either["decoder_start_token_id"]
        self.end = int(np.min(either["eos_token_id"]))  # some models give a list
        """All later tokens are special."""
        self._no_timestamps: int = settings["no_timestamps_token_id"]
        self.no_speech, self._start_of_prompt = self._no_timestamps - 1, self._no_timestamps - 2
        self.suppressed = np.array(settings.get("suppress_tokens") or (), int)
        by_token = settings.get("lang_to_id") or {}
        self.languages: dict[str, int] = {name[2:-2]: token for name, token in by_token.items()}
        """Empty for a model that knows only English."""
        self._tasks: dict[str, int] = settings.get("task_to_id") or {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        require_extra("speech", "this model", "tokenizers")
        from tokenizers import Tokenizer

        try:
            if (path := self._folder / "tokenizer.json").is_file():
                tokenizer = Tokenizer.from_file(str(path))
            else:  # only transformers reads the older files, and it takes seconds to import
                kind = hub.transformers().WhisperTokenizer
                tokenizer = kind.from_pretrained(self._folder).backend_tokenizer
        except Exception as error:  # the library raises the base class
            raise HoplineError(
                f"cannot load the tokenizer in {self._folder}: {error}\n"
                "If a file is damaged, fetch or save the model again."
            ) from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def prompt(self, text: str) -> list[int]:
        """What comes before `start`, for Whisper to take `text` as said just before."""
        if not text.strip():
            return []
        # Going round the tokenizer's own `encode` keeps a text such as <|endoftext|> a text.
        words = self.tokenizer.pre_tokenizer.pre_tokenize_str(" " + " ".join(text.split()))
        tokens = [token.id for word, _ in words for token in self.tokenizer.model.tokenize(word)]
        if len(tokens) > (most := self.room // 2 - 1):
            raise HoplineError(
                f"its prompt has {len(tokens)} tokens, and the model takes {most}.\n"
                "Shorten it to the words that Whisper gets wrong."
            )
        return [self._start_of_prompt, *tokens]

    def task(self, language: str) -> list[int]:
        """What comes after `start`."""
        if not self.languages:
            return [self._no_timestamps]
        return [self.languages[language], self._tasks["transcribe"], self._no_timestamps]


@functools.cache
def vocabulary_of(folder: Path) -> Vocabulary:
    return Vocabulary(folder)
