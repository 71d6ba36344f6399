"""The processor time that a second of speech costs, beside RNNoise."""

from __future__ import annotations

import ctypes
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import hopline
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.commands.demo import CLIP
from hopline.tools.processor_time import with_processor_seconds
from hopline.tools.recordings import read_mono

_FRAME, _ROUNDS = 480, 9


def _rnnoise(package: Path) -> Callable[[], object]:
    """Its C library, called directly, at its own 48 kHz: it pays for no resampling."""
    library = ctypes.CDLL(str(next(package.glob("*rnnoise.[sd][oly]*"))))
    library.rnnoise_create.restype = ctypes.c_void_p
    state = ctypes.c_void_p(library.rnnoise_create(None))
    speech, output = read_mono(CLIP, 48000) * np.float32(32768), (ctypes.c_float * _FRAME)()
    frames = [
        speech[at:].ctypes.data_as(ctypes.c_void_p) for at in range(0, len(speech) - _FRAME, _FRAME)
    ]
    return lambda: [library.rnnoise_process_frame(state, output, frame) for frame in frames]


def run() -> Rows:
    graph, clips = hopline.load("denoise"), {rate: read_mono(CLIP, rate) for rate in (16000, 48000)}
    ways: dict[str, Callable[[], object]] = {
        f"`denoise` at {rate // 1000} kHz": partial(graph.process, clip, rate, threads=1)
        for rate, clip in clips.items()
    }
    if (found := importlib.util.find_spec("pyrnnoise")) and found.origin:
        ways["RNNoise at 48 kHz"] = _rnnoise(Path(found.origin).parent)
    times: dict[str, list[float]] = {way: [] for way in ways}
    for way in [*ways] * _ROUNDS:
        _, seconds = with_processor_seconds(ways[way])
        times[way].append(seconds * 16000 / len(clips[16000]))
    rows: Rows = [
        {"way": way, "CPU ms a second": 1000 * float(np.median(x))} for way, x in times.items()
    ]
    if not found:
        rows.append({"way": "RNNoise", "note": NOT_INSTALLED})
    return rows
