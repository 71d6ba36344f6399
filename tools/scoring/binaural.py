"""Interaural differences, against a rendered reference, in directions that training kept back."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hopline.api.graph import Graph
from hopline.models.spatial.sofa import HeadResponses
from hopline.program.value import Array
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.case import Case
from hopline.tools.train.corpus import audio_files
from hopline.tools.train.ears import RATE, Room, split_directions

_SOUNDING, _LENGTH, _LEAD_IN = RATE, 3 * RATE // 2, RATE // 10
_FINER = 8


def time_difference(ears: Array) -> float:
    """Microseconds by which the left ear leads, from the correlation under 1.5 kHz."""
    size = ears.shape[1]
    left, right = np.fft.rfft(ears) * (np.fft.rfftfreq(size, 1 / RATE) < 1500)
    reach = _FINER * RATE // 1000
    correlation = np.roll(np.fft.irfft(right * left.conj(), _FINER * size), reach)[: 2 * reach]
    return float((correlation.argmax() - reach) / _FINER / RATE * 1e6)


def level_difference(ears: Array) -> float:
    return float(20 * np.log10(ears[0].std() / ears[1].std()))


def cases(graph: Graph, clean: Path, sofa: Path, backend: str) -> Iterator[Case]:
    """The graph needs the live parameters `azimuth` and `elevation`."""
    trained, unseen = split_directions(HeadResponses.read(sofa, RATE))
    room = Room(trained, _LENGTH)
    voices = itertools.cycle(read_mono(path, RATE) for path in audio_files(clean))
    for (x, y, z), response, voice in zip(
        unseen.directions, unseen.responses, voices, strict=False
    ):
        azimuth, elevation = np.degrees([np.arctan2(y, x), np.arcsin(z)]).tolist()
        mono = np.zeros(_LENGTH, np.float32)
        mono[_LEAD_IN:][:_SOUNDING] = np.resize(voice[len(voice) // 3 :], _SOUNDING)
        with graph.open(RATE, backend=backend) as stream:
            stream.set("azimuth", azimuth)
            stream.set("elevation", elevation)
            heard = np.concatenate([stream.push(mono), stream.flush()], -1)
        reference = room.heard(mono, response, 1)
        versions = {"input": np.stack([mono, mono]), "output": heard}
        scores = {
            name: {
                "itd_error": abs(time_difference(ears) - time_difference(reference)),
                "ild_error": abs(level_difference(ears) - level_difference(reference)),
            }
            for name, ears in versions.items()
        }
        name = f"azimuth {azimuth:.0f}°, elevation {elevation:.0f}°"
        yield Case(name, scores, {"reference": reference} | versions, RATE)
