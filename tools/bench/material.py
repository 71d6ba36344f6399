"""Audio and models for the benchmarks, and a way to run the command as a user would."""

from __future__ import annotations

import functools
import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

from hopline.errors import RunError
from hopline.graph.spec import Spec
from hopline.media.timeline import Timed
from hopline.media.writer import MediaWriter, destination
from hopline.models import hub
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

# The command prints its own status, since the peak that a parent is given includes the parent's.
_HOPLINE_THEN_STATUS = """
import atexit, sys
if sys.platform == "linux":
    atexit.register(lambda: print(open("/proc/self/status").read()))
from hopline.tools.cli import main
main()
"""


def write_speech(path: Path, rate: int, channels: int, seconds: int) -> None:
    """The demo clip, over and over."""
    clip = read_mono(CLIP, rate)
    block = np.stack([np.roll(clip, 7 * channel) for channel in range(channels)])
    specs = {"audio": Spec.audio(rate, channels)}
    writer = MediaWriter(destination(str(path), specs), specs, force=True)
    for start in range(0, seconds * rate, len(clip)):
        writer.write(Timed("audio", block[:, : seconds * rate - start], Fraction(start, rate)))
    writer.finish()


def resident_mebibytes() -> float:
    """Of this process, now. Its peak comes while it compiles, and so would hide later growth."""
    import psutil  # here, since `make gpu` runs in images that may lack it

    return float(psutil.Process().memory_info().rss / 2**20)


def peak_mebibytes() -> float:
    """Of this process, where the system tells."""
    if sys.platform == "win32":
        return float("nan")
    if sys.platform == "linux":  # there, the figure below would begin at the parent's peak
        return _peak_in_status(Path("/proc/self/status").read_text())
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _peak_in_status(text: str) -> float:
    """In MiB, from the text of Linux's /proc/self/status."""
    found = re.search(r"^VmHWM:\s+(\d+) kB", text, re.MULTILINE)
    return int(found[1]) / 1024 if found else float("nan")


def command(*arguments: str | Path, cache: Path | None = None) -> tuple[float, float]:
    """Returns its seconds, and its peak memory in MiB where the system tells."""
    environment = os.environ | ({"HOPLINE_CACHE": str(cache)} if cache else {})
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _HOPLINE_THEN_STATUS, *arguments],
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    if done.returncode:
        raise RunError(done.stderr.strip())
    return time.perf_counter() - began, _peak_in_status(done.stdout)


@functools.cache
def converted_for_ctranslate2(model: str) -> tempfile.TemporaryDirectory[str]:
    """The folder lasts until this process ends."""
    converters = importlib.import_module("ctranslate2.converters")
    folder = tempfile.TemporaryDirectory()
    converters.TransformersConverter(str(hub.fetch(model))).convert(folder.name, force=True)
    return folder
