"""Captions: how soon they follow a speaker, and how fast they are on files, beside CTranslate2."""

from __future__ import annotations

import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hopline
from hopline.errors import RunError
from hopline.models import hub
from hopline.models.speech.configs import HOP, RATE
from hopline.program.value import Array
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.bench.material import command, converted_for_ctranslate2
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.transcripts import word_errors

MODELS = ("openai/whisper-tiny", "openai/whisper-base")
_ROUNDS = 3
_WINDOW = 30 * RATE
_MOST_DIFFERENT = 0.25  # of the words, between two that are said to do the same work

Transcribe = Callable[[Array], str]


def turns(count: int) -> Array:
    """The demo clip every ten seconds, so that three turns fill Whisper's window."""
    clip = read_mono(CLIP, RATE)
    return np.tile(np.pad(clip, (0, 10 * RATE - len(clip))), count)


def paced(model: str, signal: Array) -> dict[str, object]:
    """`denoise-captions`, fed at real time, with partial texts on."""
    hops = signal[: len(signal) // HOP * HOP].reshape(-1, HOP)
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
        late = stream.flush()["text"]
        waits += [time.perf_counter() - began - event.end for event in late]
    return {
        "case": f"live, {model}",
        "partial texts": partials,
        "final after, s": float(np.median(waits)),
        "at worst": max(waits),
        "audio p99 ms": float(np.percentile(pushes, 99) * 1000),
    }


def _ours(model: str, threads: int) -> Transcribe:
    graph = hopline.load("captions", model=model, language="en")
    return lambda signal: " ".join(
        event.text for event in graph.process(signal, RATE, backend="native", threads=threads)
    )


def _ctranslate2(model: str, threads: int) -> Transcribe:
    """Greedy, on full windows in turn. It is spared our voice detection and word times."""
    ctranslate2, folder = importlib.import_module("ctranslate2"), hub.fetch(model)
    converted = converted_for_ctranslate2(model)
    peer = ctranslate2.models.Whisper(converted.name, compute_type="float32", intra_threads=threads)
    processor = hub.transformers().WhisperProcessor.from_pretrained(folder)
    task = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def window(samples: Array) -> str:
        features = processor(samples, sampling_rate=RATE, return_tensors="np").input_features
        given = ctranslate2.StorageView.from_array(np.ascontiguousarray(features))
        (result,) = peer.generate(given, [task], beam_size=1)
        return str(processor.decode(result.sequences_ids[0]))

    return lambda x: " ".join(window(x[at : at + _WINDOW]) for at in range(0, len(x), _WINDOW))


def on_file(model: str, signal: Array, threads: int, rounds: int = _ROUNDS) -> dict[str, object]:
    """The two take turns. The first round, which loads the models, is not timed."""
    ways = {"Hopline": _ours(model, threads)}
    row: dict[str, object] = {"case": f"file, {model}, {threads} thread(s)"}
    if importlib.util.find_spec("ctranslate2"):
        ways["CTranslate2"] = _ctranslate2(model, threads)
    else:
        row["CTranslate2, × real time"] = NOT_INSTALLED
    ours, *others = (way(signal) for way in ways.values())
    for theirs in others:
        errors, words = word_errors(ours, theirs)
        if errors > _MOST_DIFFERENT * words:
            raise RunError(
                f"CTranslate2 differs in {errors} of {words} words, so times mean nothing."
            )
        row["words that differ"] = f"{errors} of {words}"
    times: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * rounds:
        began = time.perf_counter()
        ways[name](signal)
        times[name].append(time.perf_counter() - began)
    seconds = len(signal) / RATE
    speeds = {name: seconds / float(np.median(each)) for name, each in times.items()}
    return row | {f"{name}, × real time": speed for name, speed in speeds.items()}


def starts(model: str) -> dict[str, object]:
    """`hopline run captions` on the demo clip, from launch to exit. The model is on the disk."""
    with tempfile.TemporaryDirectory() as name:
        arguments = ("run", "captions", "-i", CLIP, "-o", Path(name, "out.txt"), "--force")
        (first, first_peak), (later, later_peak) = (
            command(*arguments, "--set", f"model={model}", cache=Path(name, "cache"))
            for _ in range(2)
        )
    return {
        "case": f"start, {model}",
        "first, s": first,
        "later, s": later,
        "first, peak MiB": first_peak,
        "later, peak MiB": later_peak,
    }


def run() -> Rows:
    signal = turns(3)
    return [
        *(paced(model, signal) for model in MODELS),
        *(on_file(model, signal, threads) for model in MODELS for threads in (1, 2)),
        *map(starts, MODELS),
    ]
