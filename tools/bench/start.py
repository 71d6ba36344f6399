"""How long a start takes, with and without the compile cache."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from hopline.tools.bench import Rows
from hopline.tools.bench.material import command, write_speech

_REPEATS = 7


def run() -> Rows:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_speech(folder / "in.wav", 48000, 1, 1)
        arguments = ("run", "denoise", "-i", folder / "in.wav", "-o", folder / "out.wav", "--force")
        first, *later = (
            command(*arguments, cache=folder / "cache")[0] for _ in range(_REPEATS + 1)
        )
    helping = (command("--help")[0] for _ in range(_REPEATS))
    return [
        {"start": "--help", "seconds": statistics.median(helping)},
        {"start": "run, the first time, compiling", "seconds": first},
        {"start": "run, later", "seconds": statistics.median(later)},
    ]
