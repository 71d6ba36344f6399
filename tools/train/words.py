"""Recordings of single words, split by speaker."""

from __future__ import annotations

import csv
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hopline.errors import HoplineError
from hopline.files import read_text
from hopline.program.value import Array
from hopline.tools.recordings import read_mono
from hopline.tools.train.corpus import audio_files
from hopline.tools.train.voices import RATE

OTHER = "unknown"
_LAYOUT = (
    "Give a folder for each word, with a second of it in each file, named SPEAKER_anything. "
    f"Words that it should ignore go in `{OTHER}`."
)


@dataclass(frozen=True)
class Utterance:
    """One second of sound, with one word in it."""

    word: str
    speaker: str
    samples: Array

    @property
    def is_kept_back(self) -> bool:
        """One speaker in five is left for scoring."""
        return zlib.crc32(self.speaker.encode()) % 5 == 0


def _loudest_second(signal: Array) -> Array:
    """A shorter signal is put in the middle of a second of silence."""
    if len(signal) <= RATE:
        return np.pad(signal, ((RATE - len(signal)) // 2, (RATE - len(signal) + 1) // 2))
    energy = np.convolve(np.square(signal[::16]), np.hanning(RATE // 16), "valid")
    return _loudest_second(signal[16 * int(energy.argmax()) :][:RATE])


def _indexed(folder: Path) -> list[Utterance]:
    """One file for each word, with a clip in each second, and a table of who said which."""
    joined = {path.stem: read_mono(path, RATE) for path in audio_files(folder)}
    rows = csv.DictReader(read_text(folder / "index.tsv", 2**28).splitlines(), delimiter="\t")

    def utterance(row: dict[str, str]) -> Utterance:
        word, start = Path(row["file"]).stem, int(row["second"]) * RATE
        return Utterance(word, row["speaker"], _loudest_second(joined[word][start : start + RATE]))

    try:
        return [utterance(row) for row in rows]
    except (KeyError, ValueError, TypeError) as error:
        raise HoplineError(
            f"{folder / 'index.tsv'} cannot be followed at {error}.\n"
            "Give it the columns file, second and speaker."
        ) from None


def read_words(folder: Path) -> list[Utterance]:
    if (folder / "index.tsv").exists():
        return _indexed(folder)
    files = [path for path in audio_files(folder) if path.parent != folder]
    if not {path.parent.name for path in files} - {OTHER}:
        raise HoplineError(f"there are no words in {folder}.\n{_LAYOUT}")
    return [
        Utterance(
            path.parent.name, path.stem.partition("_")[0], _loudest_second(read_mono(path, RATE))
        )
        for path in files
    ]


def vocabulary(utterances: list[Utterance]) -> tuple[str, ...]:
    return tuple(sorted({each.word for each in utterances} - {OTHER}))
