"""Keywords beside recomputing their window, and captions as they keep up with a speaker."""

from __future__ import annotations

import time

import numpy as np
import torch

import hopline
from hopline.models import storage
from hopline.models.header import shipped_models
from hopline.models.speech.configs import HOP, RATE
from hopline.models.speech.detectors import KEYWORD_FRAMES
from hopline.nodes.media.reader import read_mono
from hopline.program.value import Array
from hopline.threads import one_thread
from hopline.tools.bench import Rows
from hopline.tools.bench.timing import race, require_agreement, stepping
from hopline.tools.commands.demo import CLIP

_PACED_TURNS = 4


def _keywords() -> Rows:
    model, plan = (
        storage.load(shipped_models()["keywords"]),
        hopline.load("keywords")._plan(RATE, 1, "native"),
    )
    frames, samples = torch.full((1, 40, KEYWORD_FRAMES), -11.5), torch.zeros(1, 2 * HOP)

    @torch.inference_mode()
    def recomputing(hop: Array) -> Array:
        """It keeps its Mel frames, and runs only the classifier again."""
        samples[:] = torch.cat([samples[:, HOP:], torch.from_numpy(hop)], 1)
        newest = model.mel.of_spectrum(torch.fft.rfft(samples * model.mel.stft.taper, norm="ortho"))
        frames[:] = torch.cat([frames[..., 1:], newest[..., None]], 2)
        return np.asarray(model.classify(frames).softmax(1)[:, 1:])

    streaming = plan.regions[0].lowered(plan.hop)
    contenders = {"streamed": stepping(streaming, "native"), "recomputed": recomputing}
    for _ in range(streaming.preroll):
        contenders["streamed"](np.zeros((1, HOP), np.float32))
    hops = read_mono(CLIP, RATE)[: 200 * HOP].reshape(-1, 1, HOP)
    with one_thread():
        require_agreement(contenders, hops, 1e-3)
        times = {name: float(np.median(each)) for name, each in race(contenders, hops, 5).items()}
    return [
        {"case": f"keywords, {name}", "p50 µs": each, "× streamed": each / times["streamed"]}
        for name, each in times.items()
    ]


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
    return [*_keywords(), *(_paced_captions(f"openai/whisper-{size}") for size in ("tiny", "base"))]
