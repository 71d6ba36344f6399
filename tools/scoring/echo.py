"""An echo canceller, on simulated calls or recorded ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.models.echo.config import RATE
from hopline.program.value import Array
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.case import Case
from hopline.tools.scoring.opinion import aecmos
from hopline.tools.scoring.peers import canceller
from hopline.tools.train.calls import Calls, Talk
from hopline.tools.train.corpus import audio_files, read_folder
from hopline.tools.train.excerpts import Recordings
from hopline.tools.train.rooms import rooms_to_score_in

_SIMULATED: dict[Talk, int] = {"far": 20, "double": 30, "near": 10}
_SIMULATED_SAMPLES = 10 * RATE
_SEED = 2  # training and validation use 0 and 1
_TALK_IN_NAME: dict[str, Talk] = {"doubletalk": "double", "farend": "far", "nearend": "near"}
# AECMOS's score for echo means nothing without an echo, nor its other score without a voice.
_METRICS: dict[Talk, dict[str, str]] = {
    "far": {"aecmos_echo": "far_echo"},
    "double": {"aecmos_echo": "double_echo", "aecmos_other": "double_voice"},
    "near": {"aecmos_other": "near_voice"},
}


class Recording(NamedTuple):
    """One call: what the microphone heard, and what the loudspeaker played."""

    name: str
    talk: Talk
    near: Array
    far: Array


def simulated_calls(speech: Path, rooms: Path | None) -> Iterator[Recording]:
    # Joined, so that the two ends of a call do not start on the same word of a short recording.
    voices = Recordings([[np.concatenate(read_folder(speech, RATE))]], RATE)
    responses = rooms_to_score_in(read_folder(rooms, RATE)) if rooms else []
    calls = Calls(voices, None, responses, _SIMULATED_SAMPLES)
    talks = [talk for talk, count in _SIMULATED.items() for _ in range(count)]
    for index, talk in enumerate(talks):
        call = calls.call(np.random.default_rng([_SEED, index]), talk)
        yield Recording(f"{index + 1}, {talk} talk", talk, call.near, call.far)


def recorded_calls(folder: Path) -> Iterator[Recording]:
    """Files are named as those of Microsoft's AEC Challenge are."""
    files = {path.with_suffix(""): path for path in audio_files(folder)}
    microphones = [path for path in files.values() if path.stem.endswith("_mic")]
    if not microphones:
        raise HoplineError(
            f"there are no calls in {folder}.\n"
            "Name each pair as in take_doubletalk_mic.wav and take_doubletalk_lpb.wav."
        )
    for path in microphones:
        name = path.stem.removesuffix("_mic")
        if not (loudspeaker := files.get(path.with_name(f"{name}_lpb"))):
            raise HoplineError(f"{path} has no partner.\nAdd what was played, as {name}_lpb.wav.")
        talks = [talk for word, talk in _TALK_IN_NAME.items() if word in name]
        if len(talks) != 1:
            raise HoplineError(
                f"the name of {path} does not say who talks.\n"
                f"Put one of these words in it: {', '.join(_TALK_IN_NAME)}."
            )
        near, far = read_mono(path, RATE), read_mono(loudspeaker, RATE)
        length = min(len(near), len(far))
        if length < RATE:
            raise HoplineError(f"{path} or its partner is under a second long.\nTake them out.")
        yield Recording(name, talks[0], near[:length], far[:length])


def _streamed(graph: Graph, backend: str, near: Array, far: Array) -> Array:
    with graph.open(RATE, backend=backend) as stream:
        return np.concatenate([stream.push({"near": near, "far": far}), stream.flush()], -1)


def cases(
    graph: Graph,
    clean: Path | None,
    rooms: Path | None,
    calls: Path | None,
    peers: Sequence[str],
    backend: str,
) -> Iterator[Case]:
    if calls and not (clean or rooms):
        recordings = recorded_calls(calls)
    elif clean and not calls:
        recordings = simulated_calls(clean, rooms)
    else:
        raise HoplineError(
            "calls are either recorded or simulated.\n"
            "Give --calls FOLDER, or else --clean FOLDER and perhaps --rooms FOLDER."
        )
    cancellers = {name: canceller(name) for name in peers}
    cancellers["output"] = functools.partial(_streamed, graph, backend)
    for name, talk, near, far in recordings:
        versions = {"input": near} | {key: cancel(near, far) for key, cancel in cancellers.items()}
        scores = {}
        for version, heard in versions.items():
            opinion = aecmos(far, near, heard, RATE, talk)
            scores[version] = {metric: opinion[key] for key, metric in _METRICS[talk].items()}
        yield Case(name, scores, {"far": far} | versions, RATE)
