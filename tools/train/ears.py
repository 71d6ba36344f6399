"""Mono, what two ears hear of it, and the poses: rendered from a SOFA file, or recorded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hopline.errors import HoplineError
from hopline.models.flow.tasks import config_for
from hopline.models.spatial.sofa import HeadResponses
from hopline.models.spatial.trajectory import Trajectory, pose_at
from hopline.nodes.spatial.propagation import Propagation, distance_of
from hopline.tools.recordings import read_channels, read_mono
from hopline.tools.train.data import Data
from hopline.tools.train.excerpts import Recordings, Signal
from hopline.tools.train.voices import RATE as SPEECH_RATE
from hopline.tools.train.voices import from_db, rms, stacked

RATE, _HOP = config_for("binaural").rate, config_for("binaural").hop
_ROOM_SECONDS, _ROOM_DB, _ECHOES = 0.16, -18, 160  # the level is that at one metre
_LAYOUT = "Each subfolder holds mono.*, binaural.* and poses.csv or poses.json, on one timeline."

Take = tuple[Signal, Signal, Signal]
"""The mono sound as it arrives, the two ears' sound, and a pose for each frame."""


def split_directions(heads: HeadResponses) -> tuple[HeadResponses, HeadResponses]:
    """Those to train on, and every seventh one, which is kept back for scoring."""
    kept_back = np.arange(len(heads.directions)) % 7 == 3
    return heads.only(~kept_back), heads.only(kept_back)


class Room:
    """A small, dry room around a head. The direct sound comes with no delay, at about unit gain."""

    def __init__(self, heads: HeadResponses, length: int) -> None:
        self._length, rng = length, np.random.default_rng(0)
        self._advance = np.exp(2j * np.pi * np.fft.rfftfreq(length) * heads.onsets.mean())
        self._advance /= np.sqrt(np.square(heads.responses).sum(-1).mean())
        tail = np.zeros((2, int(_ROOM_SECONDS * RATE) + heads.responses.shape[-1]))
        for seconds in rng.uniform(0.004, _ROOM_SECONDS, _ECHOES):
            echo = heads.responses[rng.integers(len(heads.responses))] * rng.choice([-1, 1])
            tail[:, int(seconds * RATE) :][:, : echo.shape[1]] += echo * from_db(-300 * seconds)
        self._tail = np.fft.rfft(tail, length) * from_db(_ROOM_DB) / np.linalg.norm(tail[0])

    def heard(self, mono: Signal, response: Signal, distance: float) -> Signal:
        ears = np.fft.rfft(response, self._length) * self._advance + self._tail * distance
        return np.fft.irfft(np.fft.rfft(mono) * ears, self._length)


class RenderedPairs:
    """Examples of sources that stand still, rendered through a head's measured responses."""

    def __init__(self, speech: Recordings, sofa: Path, length: int) -> None:
        self._speech, self._length = speech, length
        self._heads = split_directions(HeadResponses.read(sofa, RATE))[0]
        self._room = Room(self._heads, length)
        self._octaves = np.log2(np.maximum(np.fft.rfftfreq(length, 1 / RATE), 40) / 1000)

    def _source(self, rng: np.random.Generator) -> Signal:
        """Speech, or bursts of coloured noise, which cover the band that the speech lacks."""
        bumps = np.interp(self._octaves, np.linspace(-5, 5, 9), rng.normal(0, 4, 9))
        colour = from_db(bumps + rng.uniform(-4, 1) * self._octaves)
        noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(self._length)) * colour)
        noise *= from_db(np.interp(np.linspace(0, 7, self._length), range(8), rng.normal(0, 9, 8)))
        if rng.random() < 0.55:
            return noise / rms(noise)
        slow = self._speech.excerpt(rng, self._length * SPEECH_RATE // RATE)
        voice = np.fft.irfft(np.fft.rfft(slow), self._length)
        return voice / rms(voice) + noise / rms(noise) * from_db(rng.uniform(-50, -20))

    def _clip(self, rng: np.random.Generator) -> tuple[Signal, Signal, Signal]:
        direction = self._heads.directions[rng.integers(len(self._heads.directions))]
        direction = direction + rng.normal(0, 0.04, 3)
        direction /= np.linalg.norm(direction)
        mono, distance = 0.05 * self._source(rng), float(np.exp(rng.uniform(-0.9, 1.1)))
        pose, facing = pose_at(direction * distance), rng.standard_normal(4)
        pose[3:7] = facing / np.linalg.norm(facing)  # a rendered source sounds the same all round
        poses = np.tile(pose, (self._length // _HOP + 1, 1))
        return mono, self._room.heard(mono, self._heads.toward(direction), distance), poses

    def batch(self, rng: np.random.Generator, size: int) -> list[Signal]:
        return stacked(self._clip(rng) for _ in range(size))


def _take(folder: Path, length: int) -> Take:
    mono_file, ears_file, poses_file = (
        next(folder.glob(f"{name}.*"), None) for name in ("mono", "binaural", "poses")
    )
    if not (mono_file and ears_file and poses_file):
        raise HoplineError(f"{folder} is not complete.\n{_LAYOUT}")
    mono, ears = read_mono(mono_file, RATE), read_channels(ears_file, RATE)
    count = min(len(mono), ears.shape[1])
    if len(ears) != 2 or count < length + _HOP:
        raise HoplineError(f"{ears_file} is too short, or not stereo.\nGive a second of it.")
    path, travel, arrived = Trajectory.read(poses_file), Propagation(RATE, 1.0), []
    for start in range(0, count, RATE):
        times = np.arange(start, min(start + RATE, count))
        arrived.append(travel(mono[times], distance_of(path.at(times / RATE))))
    return np.concatenate(arrived), ears, path.at(np.arange(0, count + _HOP, _HOP) / RATE).T


def _read_takes(folder: Path, length: int) -> list[Take]:
    takes = [_take(mono.parent, length) for mono in sorted(folder.rglob("mono.*"))]
    if not takes:
        raise HoplineError(f"there are no recordings in {folder}.\n{_LAYOUT}")
    return takes


class RecordedPairs:
    """Examples that are cut from real binaural recordings."""

    def __init__(self, takes: Sequence[Take], length: int) -> None:
        self._takes, self._length = takes, length

    def _clip(self, rng: np.random.Generator) -> Take:
        mono, ears, poses = self._takes[int(rng.integers(len(self._takes)))]
        frame = rng.integers((len(mono) - self._length) // _HOP)
        span = slice(frame * _HOP, frame * _HOP + self._length)
        return mono[span], ears[:, span], poses[frame:][: self._length // _HOP + 1]

    def batch(self, rng: np.random.Generator, size: int) -> list[Signal]:
        return stacked(self._clip(rng) for _ in range(size))


def binaural_pairs(data: Data, length: int) -> RecordedPairs | RenderedPairs:
    if "pairs" in data.paths:
        return RecordedPairs(data.share_of(data.load(_read_takes, "pairs", length)), length)
    return RenderedPairs(data.recordings("speech"), data.paths["sofa"], length)
