"""A day of live audio on a simulated clock: position, memory and hop time, as the hours pass."""

from __future__ import annotations

import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hopline
from hopline.tools.bench import Rows
from hopline.tools.bench.material import resident_mebibytes
from hopline.tools.bench.room import Room

_RATE, _PPM = 1000, 200
_GRAPH = """version: 1
nodes:
  input:  {{type: audio_in}}
  stft:   {{type: stft, window: {window}, hop: {hop}}}
  istft:  {{type: istft}}
  output: {{type: audio_out}}
"""


def live_through(hours: int, parts: int, hop: int, hertz: float) -> Rows:
    """At 1 kHz, the speaker's clock 200 ppm fast. The sine's period must exceed the latency."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "day.yaml")).write_text(_GRAPH.format(window=2 * hop, hop=hop))
        graph = hopline.load(path)

    def sine(times: np.ndarray) -> np.ndarray:
        return 0.5 * np.sin(2 * np.pi * hertz * times)  # type: ignore[no-any-return]

    room, rows = Room(graph, sine, _RATE, block=hop / _RATE, ppm=_PPM, jitter=0.001), []
    for part in range(1, parts + 1):
        before, began = room.session.figures.hops, time.thread_time()
        room.run(3600 * hours / parts)
        gc.collect()
        report = room.session.report()
        rows.append(
            {
                "hours": part * hours // parts,
                "µs a hop": 1e6 * (time.thread_time() - began) / (report["hops"] - before),
                "ms off the planned latency": 1000 * (room.measured(hertz) - room.planned()),
                "dropouts": report["dropouts"],
                "live blocks": sys.getallocatedblocks(),
                "MiB": resident_mebibytes(),
            }
        )
    return rows


def run() -> Rows:
    return live_through(hours=24, parts=6, hop=256, hertz=0.5)
