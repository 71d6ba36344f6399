"""The processor time of an input filter in Pipecat, threads and event loop included."""

from __future__ import annotations

import asyncio
import importlib.util
import time
from typing import Any

import numpy as np

from hopline.adapters.sound import pcm_of
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

_FRAME_SECONDS, _SECONDS, _ROUNDS = 0.02, 1, 3


async def _cost(filters: list[Any], frames: list[bytes]) -> float:
    """Milliseconds for a second of one call. Between frames the caches go cold, as in a call."""
    began, due = time.process_time(), time.monotonic()
    for frame in frames:
        await asyncio.gather(*(each.filter(frame) for each in filters))
        await asyncio.sleep((due := due + _FRAME_SECONDS) - time.monotonic())
    return 1000 * (time.process_time() - began) / _SECONDS / len(filters)


async def _race(rate: int) -> Rows:
    from pipecat.audio.filters.rnnoise_filter import RNNoiseFilter

    from hopline.adapters.pipecat import HoplineFilter

    ways: dict[tuple[str, int], list[Any]] = {
        ("`denoise`", 1): [HoplineFilter()],
        ("`denoise`", 8): [HoplineFilter() for _ in range(8)],
        ("`denoise-fast`", 1): [HoplineFilter("denoise-fast")],
        ("Pipecat's RNNoise", 1): [RNNoiseFilter()],
    }
    speech = read_mono(CLIP, rate)[rate : (1 + _SECONDS) * rate]
    frames = [pcm_of(frame) for frame in speech.reshape(-1, round(rate * _FRAME_SECONDS))]
    everyone = [each for filters in ways.values() for each in filters]
    for each in everyone:
        await each.start(rate)
        cleaned = b"".join([await each.filter(frame) for frame in frames])
        assert cleaned and not b"".join(frames).startswith(cleaned), "it does not filter"
    costs = [[await _cost(filters, frames) for filters in ways.values()] for _ in range(_ROUNDS)]
    for each in everyone:
        await each.stop()
    return [
        {"filter": name, "kHz": rate // 1000, "calls": calls, "CPU ms a second, each": float(cost)}
        for (name, calls), cost in zip(ways, np.median(costs, 0), strict=True)
    ]


def run() -> Rows:
    if not all(map(importlib.util.find_spec, ("pipecat", "pyrnnoise", "audiolab"))):
        return [{"note": NOT_INSTALLED}]
    return [row for rate in (16000, 48000) for row in asyncio.run(_race(rate))]
