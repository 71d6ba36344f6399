"""Short runs of frames from a folder of videos, held in memory, and random crops of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hopline.errors import HoplineError
from hopline.media.clips import decoded_frames, shrunk
from hopline.program.value import Array
from hopline.tools import console
from hopline.tools.train.corpus import video_files

_RUN, _MOST_RUNS, _RUNS_IN_A_FILE = 10, 300, 12
_SMALLEST_SIDE = 160


def _runs(path: Path, count: int, rng: np.random.Generator) -> list[Array]:
    """Spread over the file. Most are shrunk, which hides what its codec did to them."""
    frames, runs, stride = decoded_frames(path), list[Array](), 1
    for index in itertools.count():
        if len(run := list(itertools.islice(frames, _RUN))) < _RUN:
            break
        if index % stride == 0:
            factor = rng.choice([1, 1.5, 2, 2, 2, 2.5, 3])
            runs.append(np.stack([shrunk(frame, factor, _SMALLEST_SIDE) for frame in run]))
        if len(runs) == 2 * count:
            runs, stride = runs[::2], 2 * stride
    return runs


def read_runs(folder: Path, runs_in_a_file: int = _RUNS_IN_A_FILE) -> list[Array]:
    """A few hundred at most, however much video there is."""
    files, rng = video_files(folder), np.random.default_rng(0)
    each = max(min(runs_in_a_file, _MOST_RUNS // len(files)), 2)
    with console.tracking(files, f"Reading {folder}") as tracked:
        runs = [run for path in tracked for run in _runs(path, each, rng)]
    if not runs:
        raise HoplineError(f"no video in {folder} has {_RUN} frames.\nGive longer ones.")
    return runs


class Footage:
    def __init__(self, runs: Sequence[Array]) -> None:
        self._runs = runs

    def _crop(self, rng: np.random.Generator, frames: int, side: int, pans: bool) -> Array:
        run = self._runs[int(rng.integers(len(self._runs)))]
        pace = rng.choice([0, 1, 1, 1, 1, -1])
        turn = (rng.integers(2 * _RUN) + pace * np.arange(frames)) % (2 * _RUN - 2)
        times = np.minimum(turn, 2 * _RUN - 2 - turn)  # to and fro, for as long as is wanted
        pan = rng.normal(0, 1.5, 2) * (rng.random() < (0.4 if pace else 0.85)) * pans
        room = np.array(run.shape[2:]) - side
        corners = rng.random(2) * room + pan * (np.arange(frames)[:, None] - frames + 3)
        places = corners.round().clip(0, room).astype(int)
        return np.stack(
            [run[t, :, y : y + side, x : x + side] for t, (y, x) in zip(times, places, strict=True)]
        )

    def clip(self, rng: np.random.Generator, frames: int, side: int, pans: bool = True) -> Array:
        """(frames, 3, side, side) in 0..1, with a leaning to crops that hold some detail."""
        crops = [self._crop(rng, frames, side, pans) for _ in range(rng.integers(1, 5))]
        crop = max(crops, key=lambda x: abs(np.diff(x[-1, 0].astype(np.int16))).mean())
        crop = crop[..., :: rng.choice([-1, 1]), :: rng.choice([-1, 1])]
        crop = crop.swapaxes(2, 3) if rng.random() < 0.5 else crop
        gains = rng.uniform(0.7, 1.2, (3, 1, 1)) * rng.choice([1, 1, -1], (3, 1, 1))
        clip: Array = (0.5 + (crop / 255 - 0.5) * gains).clip(0, 1).astype(np.float32)
        return clip
