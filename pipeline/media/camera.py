"""A camera, through OpenCV."""

from __future__ import annotations

import os
from typing import Any

from hopline.errors import HoplineError
from hopline.extras import install_command, require_extra
from hopline.graph.spec import Spec
from hopline.media import targets
from hopline.media.network import Network
from hopline.media.receiver import interruptibly
from hopline.program.value import Array

_USUAL_RATE = 30
_OPTIONS_VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"
_USERS_OPTIONS = os.environ.get(_OPTIONS_VARIABLE)


def opencv() -> Any:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    require_extra("opencv", "a camera", "cv2")
    try:
        import cv2
    except ImportError as error:
        raise HoplineError(
            f"a camera needs OpenCV, which does not load: {error}.\n"
            f"Take the build that needs no system library:  {install_command('opencv-headless')}"
        ) from None
    return cv2


class Camera:
    """`camera`, `camera:N`, or `camera:` and anything else that OpenCV opens."""

    _capture: Any = None

    def __init__(
        self,
        target: str,
        size: tuple[int, int] | None = None,
        network: Network | None = None,
    ) -> None:
        self.name, self._wanted = targets.shown(target), target.partition(":")[2] or "0"
        self._size, self._network, self._cv2 = size, network or Network(), opencv()
        if (frame := self.open()) is None:
            raise HoplineError(
                f"{self.name} gives no picture.\nCheck that it is connected, that no other program "
                "holds it, and that this terminal may use it."
            )
        height, width = frame.shape[:2]
        if size not in (None, (width, height)):
            self.close()
            raise HoplineError(
                f"{self.name} gives {width}×{height}, not the size that was asked for.\n"
                "Ask for another, or add a `resize` node."
            )
        rate = self._capture.get(self._cv2.CAP_PROP_FPS)
        self.spec = Spec.video(round(rate, 3) if 1 <= rate <= 240 else _USUAL_RATE, width, height)

    def open(self) -> Array | None:
        """Returns its first frame, if it has one."""
        self.close()
        return interruptibly(self._open) if "://" in self._wanted else self._open()

    def _connect(self) -> Any:
        cv2, network = self._cv2, self._network
        # OpenCV takes FFmpeg's options only from this variable. The user's own come last, and win.
        options = network.tls_options() | {"rtsp_flags": "prefer_tcp"}
        pairs = [f"{name};'{value}'" for name, value in options.items()]
        os.environ[_OPTIONS_VARIABLE] = "|".join(filter(None, [*pairs, _USERS_OPTIONS]))
        limits = (cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, cv2.CAP_PROP_READ_TIMEOUT_MSEC)
        patience = [x for limit in limits for x in (limit, round(network.timeout * 1000))]
        return cv2.VideoCapture(self._wanted, cv2.CAP_FFMPEG, patience)

    def _open(self) -> Array | None:
        cv2, wanted = self._cv2, self._wanted
        if "://" in wanted:
            self._capture = self._connect()
        else:
            self._capture = cv2.VideoCapture(int(wanted) if wanted.isdecimal() else wanted)
        if self._size:
            self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, self._size[0])
            self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, self._size[1])
        return self._capture.read()[1]  # type: ignore[no-any-return]

    def read(self) -> Array | None:
        """Waits for the next frame. None means that the camera has gone."""
        if (frame := self._capture.read()[1]) is None:
            return None
        if frame.shape[:2] != self.spec.shape[1:]:
            frame = self._cv2.resize(frame, self.spec.size)
        return frame.transpose(2, 0, 1)[::-1]  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._capture:
            self._capture.release()
