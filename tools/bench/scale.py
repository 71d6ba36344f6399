"""Whether time stays linear and memory flat: a ten-hour file, and a graph of a thousand nodes."""

from __future__ import annotations

import tempfile
from pathlib import Path

from hopline.tools.bench import Rows
from hopline.tools.bench.material import command, write_speech


def _chain(path: Path, count: int) -> Path:
    kinds = ("{type: gain, db: 0.001}", "{type: delay, steps: 1}")
    nodes = ["{type: audio_in}", *(kinds[n % 2] for n in range(count)), "{type: audio_out}"]
    path.write_text("version: 1\nnodes:\n" + "".join(f"  n{n}: {x}\n" for n, x in enumerate(nodes)))
    return path


def run() -> Rows:
    rows: Rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = ("-i", source := folder / "in.wav", "-o", folder / "out.wav", "--force")

        def add(case: str, graph: str | Path, cache: Path | None = None) -> None:
            seconds, memory = command("run", graph, *files, cache=cache)
            rows.append({"case": case, "seconds": seconds, "peak MiB": memory})

        write_speech(source, 16000, 1, 600)
        for count in (250, 1000):
            for start in ("compiling", "cached"):
                graph = _chain(folder / "chain.yaml", count)
                add(f"{count} nodes on 10 minutes, {start}", graph, folder / f"cache{count}")
        command("run", "denoise", *files, "--duration", "1")  # compiles
        for minutes in (30, 600):
            write_speech(source, 16000, 1, 60 * minutes)
            add(f"`denoise` on {minutes} minutes", "denoise")
    return rows
