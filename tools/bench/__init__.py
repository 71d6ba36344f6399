"""`hopline bench`. Each suite is a module whose `run` returns rows of figures."""

from __future__ import annotations

import importlib
import platform
from pathlib import Path
from typing import Any, TypeAlias

Rows: TypeAlias = list[dict[str, Any]]

NOT_INSTALLED = "not installed: run `make bench`"
SUITES = {
    "hop": "six models on one thread, beside their peers, interleaved, with outputs checked equal",
    "published": "the same race for DCCRN, Vocos, BigVGAN and Mimi, at full size",
    "threads": "the six models and BigVGAN, on one thread and on every core, beside ONNX Runtime",
    "engine": "`push` of 10 ms at 48 kHz, beside peers, with outputs checked equal",
    "export": "the C export beside `native`: median `push` of 16 ms, with outputs checked equal",
    "rnnoise": "whole arrays on one thread",
    "file": "`hopline run denoise`, decoding and encoding included",
    "start": "`hopline run denoise` on one second of audio, from launch to exit",
    "compile": "large models on one core, from an empty cache and then from a full one",
    "pool": "pooled 16 kHz `denoise` streams, paced at real time; and a model that no cache holds",
    "generate": "SmolLM2-135M's tokens on one thread, beside transformers and CTranslate2",
    "serve": "live `denoise` clients over the loopback, while others send garbage and drop",
    "studio": "a long file through the studio, beside `hopline run`, and beside live clients",
    "tasks": "each shipped audio graph on one thread, a hop at a time, paced at real time",
    "nodes": "the times that `hopline plan` gives for the nodes, beside that of an untimed hop",
    "video": "H.264 files to H.264 files, on every core",
    "webcam": "720p at 30 frames a second, from a paced camera to a stream, and from file to file",
    "speech": "captions paced at real time, on a file beside CTranslate2, and their start",
    "speak": "the first sound of a sentence on one thread, beside ONNX Runtime, checked equal",
    "agent": "the local voice agent's turns and interruptions, on a PulseAudio loopback with echo",
    "pipecat": "Pipecat's input filters on frames of 20 ms, paced at real time",
    "captions_hour": "the memory of `captions` over an hour of audio",
    "gpu": "the cuda backend, beside eager torch on the same card",
    "endurance": "a million frames through the causal transformer",
    "scale": "from launch to exit, at 16 kHz",
    "day": "24 hours of a live STFT and its inverse, on a simulated clock",
    "live": "graphs at 48 kHz through PortAudio, on a private PulseAudio loopback",
}
DEFAULT_SUITES = ("hop", "engine", "rnnoise", "file", "start", "serve")
TIMED_SUITES = ("agent", "live", "serve", "studio", "webcam")  # these take the seconds to run for
_READ_THEIR_OWN_MEMORY = ("captions_hour", "day", "endurance")


def machine() -> str:
    from importlib.metadata import version

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = f"{names[0]} ({len(names)} cores)" if names else platform.processor()
    return (
        f"{cpu}, {platform.system()}, Python {platform.python_version()}, torch {version('torch')}"
    )


def run_suite(name: str, seconds: float | None) -> Rows:
    if name not in _READ_THEIR_OWN_MEMORY:
        return _run_here(name, seconds)
    from hopline.engine.processes import WorkerProcess

    with WorkerProcess() as process:  # this one still holds what earlier suites took
        return process.submit(_run_here, name, seconds).result()


def _run_here(name: str, seconds: float | None) -> Rows:
    suite = importlib.import_module(f"{__name__}.{name}")
    rows: Rows = suite.run(seconds) if name in TIMED_SUITES and seconds else suite.run()
    return rows
