import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
HOPLINE = [sys.executable, "-m", "hopline.tools"]
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the recordings in ../shared/data")


def require(*programs):
    """CI installs them all, so there a missing one is a failure."""
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


def require_opencl():
    pytest.importorskip("pyopencl")
    from hopline.backends.gpu import opencl

    if not opencl.devices():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs an OpenCL driver")


def hopline_command(*arguments, status=0, **options):
    options.setdefault("text", True)
    done = subprocess.run(
        [*HOPLINE, *map(str, arguments)], capture_output=True, timeout=300, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in str(done.stderr)
    return done


def ffmpeg(*arguments, **options):
    require("ffmpeg")
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def encode(path, x, rate, *arguments):
    x = np.atleast_2d(x).astype("f")
    ffmpeg(
        "-f",
        "f32le",
        "-ar",
        rate,
        "-ac",
        len(x),
        "-i",
        "-",
        *arguments,
        f"file:{path}",
        input=x.T.tobytes(),
    )
    return path


def decode(path, channels=1):
    return (
        np.frombuffer(ffmpeg("-i", f"file:{path}", "-f", "f32le", "-"), "f").reshape(-1, channels).T
    )


def meter(path):
    """Integrated loudness and true peak, by FFmpeg."""
    require("ffmpeg")
    command = ["ffmpeg", "-nostats", "-i", path, "-af", "ebur128=peak=true:framelog=verbose"]
    said = subprocess.run([*command, "-f", "null", "-"], capture_output=True, text=True, check=True)
    return tuple(float(re.findall(rf"{name}:\s+(\S+)", said.stderr)[-1]) for name in (" I", "Peak"))
