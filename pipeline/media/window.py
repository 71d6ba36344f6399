"""A preview window."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

from hopline.errors import HoplineError
from hopline.extras import installed_builds, missing_extra, require_extra
from hopline.graph.spec import RGB, Spec
from hopline.media.pixels import Converter
from hopline.program.value import Array

_MOST_WAITING = 64


def _failure(cause: str) -> HoplineError:
    if any(build.endswith("headless") for build in installed_builds("opencv")):
        return missing_extra("opencv", "a window", "an OpenCV that is not headless")
    fix = "Write to a file instead."
    if "cannot open shared object" in cause:
        fix = "On Debian or Ubuntu:  apt install libgl1 libglib2.0-0 libsm6 libxext6"
    return HoplineError(f"cannot open a window: {cause}\n{fix}")


class Window:
    """`show` never waits. Of the frames whose time has come, only the newest is drawn."""

    def __init__(self, title: str, spec: Spec) -> None:
        if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            raise HoplineError("there is no screen to open a window on.\nWrite to a file instead.")
        require_extra("opencv", "a window", "cv2")
        self._spec, self._waiting = spec, deque[tuple[float, Array]](maxlen=_MOST_WAITING)
        self._changed, self._ending = threading.Condition(), False
        script = Path(__file__).with_name("window_process.py")
        with tempfile.TemporaryFile() as complaints:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, title, *map(str, spec.size)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=complaints,
                start_new_session=True,  # Ctrl-C is for the run, which then closes the window
            )  # fmt: skip
            assert self._process.stdout
            if b"ready" not in self._process.stdout.readline():
                self._process.communicate()
                complaints.seek(0)
                cause = " ".join(complaints.read().decode(errors="replace").split())[-300:]
                raise _failure(cause)
        self._thread = threading.Thread(target=self._draw, name="hopline-window", daemon=True)
        self._thread.start()

    @property
    def was_closed(self) -> bool:
        return self._process.poll() is not None

    def show(self, pixels: Array, in_seconds: float = 0) -> None:
        with self._changed:
            self._waiting.append((time.monotonic() + in_seconds, pixels))
            self._changed.notify()

    def _next(self) -> Array | None:
        with self._changed:
            pixels = None
            while pixels is None and not self._ending:
                while self._waiting and self._waiting[0][0] <= time.monotonic():
                    pixels = self._waiting.popleft()[1]
                if pixels is None:
                    self._changed.wait(
                        self._waiting[0][0] - time.monotonic() if self._waiting else None
                    )
            return pixels

    def _draw(self) -> None:
        converter, colour, pipe = Converter(), self._spec.colour or RGB, self._process.stdin
        assert pipe
        with contextlib.suppress(OSError), pipe:  # the user has closed it
            while (pixels := self._next()) is not None:
                pipe.write(converter.for_display(pixels, colour).tobytes())
                pipe.flush()

    def close(self) -> None:
        with self._changed:
            self._ending = True
            self._changed.notify()
        self._process.kill()
        self._thread.join()
        self._process.wait()
        if self._process.stdout:
            self._process.stdout.close()
