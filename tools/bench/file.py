"""Files: speed, and memory as they get longer."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from hopline.tools.bench import Rows
from hopline.tools.bench.material import command, write_speech

_CASES = (("wav", 16000, 1, 1), ("wav", 16000, 1, 60), ("wav", 48000, 1, 3), ("mp3", 44100, 2, 3))


def run() -> Rows:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for suffix, rate, channels, minutes in _CASES:
            source, report = folder / f"in.{suffix}", folder / "report.json"
            write_speech(source, rate, channels, 60 * minutes)
            arguments = ("run", "denoise", "-i", source, "-o", folder / "out.wav", "--force")
            command(*arguments, "--duration", "0.1")  # compiles
            _, memory = command(*arguments, "--report", report)
            rows.append(
                {
                    "input": f"{minutes} min, {rate} Hz, {channels} ch, {suffix}",
                    "× real time": json.loads(report.read_text())["speed"],
                    "peak MiB": memory,
                }
            )
    return rows
