"""Word errors: what Whisper hears in a recording, against what was said."""

from __future__ import annotations

import re
from pathlib import Path

from hopline.errors import HoplineError
from hopline.files import read_text
from hopline.models import hub
from hopline.program.value import Array
from hopline.tools.recordings import resampled

FILE_NAME = "transcripts.tsv"
JUDGE = "openai/whisper-base"
_RATE, _WINDOW_SECONDS = 16000, 30


def read_transcripts(folder: Path) -> dict[Path, str]:
    """The words of each recording. A line holds a path inside the folder, a tab, and the words."""
    path, said = folder / FILE_NAME, {}
    for number, line in enumerate(read_text(path, 2**28).splitlines(), 1):
        name, tab, words = line.partition("\t")
        if tab:
            said[folder / name.strip()] = words
        elif line.strip():
            raise HoplineError(
                f"{path}:{number}: this line has no tab.\nPut one after the recording's name."
            )
    return said


def word_errors(wanted: str, heard: str) -> tuple[int, int]:
    """The edits that turn one into the other, in any case and punctuation, and the words wanted."""
    right, found = (re.findall(r"[\w']+", text.lower()) for text in (wanted, heard))
    row = list(range(len(found) + 1))
    for index, word in enumerate(right, 1):
        above, row = row, [index]
        for at, other in enumerate(found):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[-1] + 1))
    return row[-1], len(right)


class Transcriber:
    """Whisper on whole recordings, by transformers' own `generate` and none of our streaming."""

    def __init__(self, model: str = JUDGE, language: str = "auto") -> None:
        folder = hub.fetch(model)
        self._model = hub.load(folder, "WhisperForConditionalGeneration")
        self._processor = hub.transformers().WhisperProcessor.from_pretrained(folder)
        self._options = {} if language == "auto" else {"language": language}

    def __call__(self, signal: Array, rate: int) -> str:
        is_long = len(signal) > _WINDOW_SECONDS * rate
        features = self._processor(
            resampled(signal, rate, _RATE),
            sampling_rate=_RATE,
            truncation=not is_long,
            return_tensors="pt",
        ).input_features
        # Whisper finds its way through more than one window by the times that it writes.
        tokens = self._model.generate(features, return_timestamps=is_long, **self._options)
        return str(self._processor.batch_decode(tokens, skip_special_tokens=True)[0])
