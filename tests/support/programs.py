import atexit
import functools
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
HOPLINE = [sys.executable, "-m", "hopline.tools"]
_FORK_SERVER = Path(__file__).with_name("fork_server.py")
_FIRST_ENVIRONMENT = dict(os.environ)  # before any test has changed it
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


@functools.cache
def forked_python():
    """A command like `python`, for `-c`, `-m` or a script, that has torch and Hopline imported.

    Do not use it to test imports, signals, resource limits, teardown, a process's memory, or
    what is cached between processes: all forks share one hash seed and one starting time.
    """
    if sys.platform != "linux":  # elsewhere, a fork is missing or unsafe
        return (sys.executable,)
    folder = tempfile.mkdtemp()  # pytest's folders can be too deep for a socket's address
    address = f"{folder}/socket"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", _FORK_SERVER, "serve", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=_FIRST_ENVIRONMENT,
        )

    @atexit.register
    def stop():
        server.kill()
        server.communicate()
        shutil.rmtree(folder)

    return (sys.executable, "-I", "-S", str(_FORK_SERVER), "python", address)


def hopline_command(*arguments, status=0, fresh=False, **options):
    """Runs it in a process of its own. That is a fork, unless `fresh` asks for a new interpreter."""
    options.setdefault("text", True)
    if fresh or "preexec_fn" in options:
        command = HOPLINE
    else:
        command = [*forked_python(), "-m", "hopline.tools"]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, timeout=300, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in str(done.stderr)
    return done


def ffmpeg(*arguments, **options):
    require("ffmpeg")
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


_MOST_KEPT_BYTES = 2**20
_kept_files = {}


def ffmpeg_into(path, *arguments, input=b""):
    """Starting FFmpeg costs more than most tests, so a small file is made once and then copied.

    The arguments must not name another file, whose content may differ from one call to the next.
    """
    file = Path(path)
    recipe = (file.suffix, *map(str, arguments), input)
    if recipe in _kept_files:
        file.write_bytes(_kept_files[recipe])
        return path
    ffmpeg(*arguments, f"file:{path}", input=input)
    if file.is_file() and file.stat().st_size + len(input) < _MOST_KEPT_BYTES:
        _kept_files[recipe] = file.read_bytes()
    return path


def encode(path, x, rate, *arguments):
    x = np.atleast_2d(x).astype("f")
    samples = ("-f", "f32le", "-ar", rate, "-ac", len(x), "-i", "-")
    return ffmpeg_into(path, *samples, *arguments, input=x.T.tobytes())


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
