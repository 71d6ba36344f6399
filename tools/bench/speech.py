"""Captions, as they keep up with a speaker."""

from __future__ import annotations

import time

import numpy as np

import hopline
from hopline.models.speech.configs import HOP, RATE
from hopline.tools.bench import Rows
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

_PACED_TURNS = 4


def _paced_captions(model: str) -> dict[str, object]:
    """`denoise-captions`, fed at real time, with partial texts on."""
    clip = np.pad(read_mono(CLIP, RATE), (0, 2 * RATE))
    hops = np.tile(clip, _PACED_TURNS)[: len(clip) * _PACED_TURNS // HOP * HOP].reshape(-1, HOP)
    waits, pushes, partials = [], [], 0
    with hopline.load("denoise-captions", model=model).open(RATE) as stream:
        began = time.perf_counter()
        for index, hop in enumerate(hops, 1):
            time.sleep(max(began + index * HOP / RATE - time.perf_counter(), 0))
            before = time.perf_counter()
            events = stream.push(hop)["text"]
            pushes.append((now := time.perf_counter()) - before)
            waits += [now - began - event.end for event in events if event.type == "final"]
            partials += sum(event.type == "partial" for event in events)
    return {
        "case": f"captions, {model}",
        "partial texts": partials,
        "final after, s": float(np.median(waits)),
        "at worst": max(waits),
        "audio p99 ms": float(np.percentile(pushes, 99) * 1000),
    }


def run() -> Rows:
    return [_paced_captions(f"openai/whisper-{size}") for size in ("tiny", "base")]
