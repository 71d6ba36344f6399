"""Live graphs beside a bare copy loop, which shows what the machine alone does to audio."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

import hopline
from hopline.engine.engine import Engine
from hopline.errors import RunError
from hopline.media import devices
from hopline.run.live import LiveRun
from hopline.tools.bench import Rows
from hopline.tools.bench.loopback import RATE, Loopback, lag
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

_BARE, _BUSY = "bare copy loop", ", busy thread"
_CASES = ("denoise", f"denoise{_BUSY}", "rephase-transformer")


def _bare_loop(seconds: float) -> dict[str, Any]:
    """One duplex stream whose callback copies its input to its output."""
    block, glitches, calls = devices.DEFAULT_BLOCK_SECONDS, 0, []

    def copy(given: Any, out: Any, _frames: int, _time: Any, status: Any) -> None:
        nonlocal glitches
        out[:] = given
        glitches += status.input_overflow + status.output_underflow
        calls.append(time.perf_counter())

    library = devices.portaudio()
    with library.Stream(RATE, round(block * RATE), "pulse", 1, "float32", 2 * block, callback=copy):
        time.sleep(1)
        glitches, calls[:] = 0, []
        time.sleep(seconds)
    return {
        "device glitches": glitches,
        "longest callback gap ms": float(np.diff(calls).max() * 1000),
    }


def _through_graph(name: str, seconds: float, busy: bool) -> dict[str, Any]:
    def churn() -> None:
        while True:
            cycle: list[Any] = [sum(range(100))]
            cycle.append(cycle)

    with warnings.catch_warnings(action="ignore"):  # that the microphone might hear the speaker
        run = LiveRun(hopline.load(name), "mic:pulse", "speaker:pulse", rate=RATE, duration=seconds)
    with run:
        if busy:
            threading.Thread(target=churn, daemon=True).start()
        run.wait()
    report = run.report()
    latency = report["latency_ms"]
    return {
        "device glitches": report["device_glitches"],
        "late hops": report["late_hops"],
        "overruns": report["overruns"],
        "hop p50 ms": report["hop_ms"]["p50"],
        "p99 ms": report["hop_ms"]["p99"],
        "max ms": report["hop_ms"]["max"],
        "printed added ms": latency["algorithmic"] + latency["buffering"] + latency["compute"],
    }


def _case(name: str, seconds: float) -> dict[str, Any]:
    """Each runs in a process of its own, with a server of its own."""
    speech = np.resize(read_mono(CLIP, RATE), int((seconds + 30) * RATE))
    with closing(Loopback()) as loop, loop.speaking(speech), loop.recording() as channels:
        arguments = [sys.executable, "-m", __name__, name, str(seconds)]
        done = subprocess.run(
            arguments, env=loop.environment, capture_output=True, text=True, check=False
        )
    if done.returncode:
        raise RunError(f"{name} failed: {done.stderr.strip()}")
    mic, speaker = channels
    sounding = np.flatnonzero(speaker[::480]) * 480
    starts = np.linspace(sounding[0] + RATE, sounding[-1] - 3 * RATE, 41).astype(int)
    starts = np.append(starts, sounding[0] + np.arange(1, 4) * RATE // 4)
    lags = [lag(mic[at : at + RATE], speaker[at : at + 2 * RATE]) for at in starts]
    return {
        "case": name,
        "round trip ms": float(np.median(lags) / RATE * 1000),
        "at first ms": float(np.median(lags[-3:]) / RATE * 1000),
        **json.loads(done.stdout),
    }


def run(seconds: float = 600) -> Rows:
    rows = []
    for name in _CASES:  # a bare loop runs at the same time as each, on the same machine
        engine = Engine(hopline.load(name.removesuffix(_BUSY)).plan_at(RATE, 1, "auto"))
        for region in engine.regions:
            region.prepare_all()  # compile now, while nothing is being timed
        with ThreadPoolExecutor() as both:
            bare, ours = both.map(_case, (_BARE, name), (seconds, seconds))
        # The bare loop's delay grows with each glitch, so its first is the one to compare with.
        rows += [bare, ours | {"added ms": ours["round trip ms"] - bare["at first ms"]}]
    return rows


if __name__ == "__main__":
    case, length = sys.argv[1], float(sys.argv[2])
    if case == _BARE:
        print(json.dumps(_bare_loop(length)))
    else:
        print(json.dumps(_through_graph(case.removesuffix(_BUSY), length, case.endswith(_BUSY))))
