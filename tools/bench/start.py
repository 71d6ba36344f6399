"""How long a start takes, with and without the compile cache."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from hopline.tools.bench import Rows
from hopline.tools.bench.material import command, write_speech


def run() -> Rows:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_speech(folder / "in.wav", 48000, 1, 1)
        arguments = ("run", "denoise", "-i", folder / "in.wav", "-o", folder / "out.wav", "--force")
        first, *later = (command(*arguments, cache=folder / "cache")[0] for _ in range(6))
    return [
        {"start": "first, compiling", "seconds": first},
        {"start": "later (median of 5)", "seconds": statistics.median(later)},
    ]
