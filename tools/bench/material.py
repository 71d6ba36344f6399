"""Audio for the benchmarks, and a way to run the command as a user would."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

from hopline.errors import RunError
from hopline.graph.spec import Spec
from hopline.media.timeline import Timed
from hopline.media.writer import MediaWriter, destination
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono


def write_speech(path: Path, rate: int, channels: int, seconds: int) -> None:
    """The demo clip, over and over."""
    clip = read_mono(CLIP, rate)
    block = np.stack([np.roll(clip, 7 * channel) for channel in range(channels)])
    specs = {"audio": Spec.audio(rate, channels)}
    writer = MediaWriter(destination(str(path), specs), specs, force=True)
    for start in range(0, seconds * rate, len(clip)):
        writer.write(Timed("audio", block[:, : seconds * rate - start], Fraction(start, rate)))
    writer.finish()


def peak_mebibytes() -> float:
    """Of this process, where the system tells."""
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def command(*arguments: str | Path, cache: Path | None = None) -> tuple[float, float]:
    """Returns its seconds, and its peak memory in MiB where the system tells."""
    # The child reads its own peak: the figure that a parent is given includes the parent's.
    peak = "[l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l][0]"
    script = (
        f"import atexit; atexit.register(lambda: print({peak if sys.platform == 'linux' else 0}))\n"
    )
    script += "from hopline.tools.cli import main; main()"
    environment = os.environ | ({"HOPLINE_CACHE": str(cache)} if cache else {})
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    if done.returncode:
        raise RunError(done.stderr.strip())
    return time.perf_counter() - began, int(done.stdout.split()[-1]) / 1024 or float("nan")
