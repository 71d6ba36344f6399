"""A preview window."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hopline.errors import HoplineError
from hopline.extras import installed_builds, missing_extra, require_extra
from hopline.graph.spec import Spec
from hopline.media.pixels import Converter
from hopline.media.screen import Screen, size_in_square_pixels
from hopline.program.value import Array

_PIPE_BYTES = 2**20  # the most that Linux gives any user. A frame then takes few turns


def _failure(cause: str) -> HoplineError:
    if any(build.endswith("headless") for build in installed_builds("opencv")):
        return missing_extra("opencv", "a window", "an OpenCV that is not headless")
    fix = "Write to a file instead."
    if "cannot open shared object" in cause:
        fix = "On Debian or Ubuntu:  apt install libgl1 libglib2.0-0 libsm6 libxext6"
    return HoplineError(f"cannot open a window: {cause}\n{fix}")


def require_screen() -> None:
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        raise HoplineError("there is no screen to open a window on.\nWrite to a file instead.")
    require_extra("opencv", "a window", "cv2")


class Window(Screen):
    """It sends its frames to the process that shows them."""

    def __init__(self, title: str, spec: Spec) -> None:
        require_screen()
        self._spec, self._converter = spec, Converter()
        self._size = size_in_square_pixels(spec)
        script = Path(__file__).with_name("window_process.py")
        with tempfile.TemporaryFile() as complaints:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, title, *map(str, self._size)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=complaints,
                start_new_session=True,  # Ctrl-C is for the run, which then closes the window
            )  # fmt: skip
            assert self._process.stdout
            if b"ready" not in self._process.stdout.readline():
                self._process.communicate()
                complaints.seek(0)
                cause = " ".join(complaints.read().decode(errors="replace").split())[-300:]
                raise _failure(cause)
        if sys.platform == "linux" and self._process.stdin:
            import fcntl

            with contextlib.suppress(OSError):  # a smaller pipe is only slower
                fcntl.fcntl(self._process.stdin, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        super().__init__("window")

    @property
    def was_closed(self) -> bool:
        return self._process.poll() is not None

    def _draw(self, pixels: Array) -> None:
        assert self._process.stdin
        rgb = self._converter.as_rgb(pixels, self._spec, self._size)
        with contextlib.suppress(OSError):  # the user has closed it
            self._process.stdin.write(rgb.ravel().data)
            self._process.stdin.flush()

    def close(self) -> None:
        self._process.kill()
        try:
            super().close()
        finally:
            self._process.communicate()  # which closes its pipes, and waits for it
