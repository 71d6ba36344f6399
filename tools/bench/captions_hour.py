"""The memory of captions over an hour."""

from __future__ import annotations

import time

import numpy as np

import hopline
from hopline.models.speech.configs import HOP, RATE
from hopline.tools.bench import Rows
from hopline.tools.bench.material import resident_mebibytes
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono


def run() -> Rows:
    """The demo clip every 20 s, as fast as `openai/whisper-tiny` takes it."""
    clip, rows, finals = read_mono(CLIP, RATE), [], 0
    turn = np.pad(clip, (0, 20 * RATE - len(clip)))
    with hopline.load("captions", model="openai/whisper-tiny", language="en", partials=0).open(
        RATE
    ) as stream:
        for count in range(1, 181):
            heard = [event for block in np.split(turn, 20) for event in stream.push(block)]
            while not heard:
                time.sleep(0.05)
                heard = stream.push(np.zeros(HOP, np.float32))
            finals += len(heard)
            if count % 30 == 0:
                memory = resident_mebibytes()
                rows.append({"minutes": count // 3, "final texts": finals, "MiB": memory})
    return rows
