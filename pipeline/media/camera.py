"""A camera, through OpenCV."""

from __future__ import annotations

import contextlib
import logging
import os
import time
import warnings
from typing import Any

import av
from av.video.reformatter import Interpolation

from hopline.errors import HoplineError, HoplineWarning
from hopline.extras import install_command, require_extra
from hopline.graph.spec import Spec
from hopline.media import targets
from hopline.media.camera_modes import (
    MOTION_JPEG,
    WANTED_RATE,
    YUYV,
    Mode,
    ask_for_best_mode,
    ask_for_size,
)
from hopline.media.colours import tags_of
from hopline.media.network import Network
from hopline.media.pixels import Converter
from hopline.media.receiver import interruptibly
from hopline.program.value import Array

log = logging.getLogger("hopline")
_COLOUR = "bt601"  # of YUYV, and of what calling programs take
_MOST_BROKEN_FRAMES = 30  # in a row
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
    """`camera`, `camera:N`, or `camera:` and anything else that OpenCV opens.

    It gives RGB, unless `spec` is set to `spec_in_planes`. Motion JPEG and YUYV are taken as they
    come where OpenCV can pass them on, so that they reach their planes without going through RGB.
    """

    _capture: Any = None
    mode: Mode
    """What it granted."""
    arrived: float
    """When its newest frame came, before any decoding, by `time.monotonic`."""

    def __init__(
        self,
        target: str,
        size: tuple[int, int] | None = None,
        network: Network | None = None,
        insists: bool = True,
    ) -> None:
        """Unless it `insists` on the size, it takes the nearest that the camera has."""
        self.name, self._wanted = targets.shown(target), target.partition(":")[2] or "0"
        self._size, self._network, self._cv2 = size, network or Network(), opencv()
        self._is_device = self._wanted.isdecimal() or self._wanted.startswith("/dev/")
        self.is_live = self._is_device or "://" in self._wanted
        """Whether frames pile up while nobody reads them. OpenCV also plays files as cameras."""
        self._converter = Converter()
        if not self.open():
            self.close()
            raise HoplineError(
                f"{self.name} gives no picture.\nCheck that it is connected, that no other program "
                "holds it, and that this terminal may use it."
            )
        width, height, rate, _ = self.mode
        if insists and size not in (None, (width, height)):
            self.close()
            raise HoplineError(
                f"{self.name} gives {width}×{height}, not the size that was asked for.\n"
                "Ask for another, or add a `resize` node."
            )
        self.spec = Spec.video(rate or WANTED_RATE, width, height)

    @property
    def spec_in_planes(self) -> Spec | None:
        """Its chroma is then a call's, though a camera often has twice as many rows of it."""
        if any(side % 2 for side in self.spec.size):
            return None
        return self.spec.but(colour=_COLOUR).as_planes("left" if self._raw == YUYV else "center")

    def announce(self) -> None:
        log.info("%s gives %s.", self.name, self.mode)
        if self._is_device and self.mode.is_slow:
            slow = (
                f"{self.name} has no format that holds {WANTED_RATE} frames a second at this size"
            )
            warnings.warn(f"{slow}. A smaller size may", HoplineWarning, stacklevel=2)

    def open(self) -> bool:
        """Returns whether it gave a frame."""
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

    def _open(self) -> bool:
        cv2, wanted = self._cv2, self._wanted
        if "://" in wanted:
            self._capture = self._connect()
        else:
            self._capture = cv2.VideoCapture(int(wanted) if wanted.isdecimal() else wanted)
        if not self._capture.isOpened():
            return False
        if self._is_device:
            ask_for_best_mode(self._capture, cv2, self._size)
        elif self._size:
            ask_for_size(self._capture, cv2, self._size)
        self.mode = Mode.of(self._capture, cv2)
        self._raw = self.mode.format if self._stop_converting() else None
        self._jpeg_decoder: Any = av.CodecContext.create("mjpeg", "r")
        if (frame := self._next_frame()) is None:
            return False
        self.mode = self.mode._replace(width=frame.width, height=frame.height)
        return True

    def _stop_converting(self) -> bool:
        """Returns whether OpenCV now passes frames on as they come."""
        cv2, source = self._cv2, (self._capture.getBackendName(), self.mode.format)
        if source in (("V4L2", MOTION_JPEG), ("V4L2", YUYV)):
            return bool(self._capture.set(cv2.CAP_PROP_CONVERT_RGB, 0))
        is_sent_as_jpeg = source == ("FFMPEG", MOTION_JPEG) and "://" in self._wanted
        return is_sent_as_jpeg and bool(self._capture.set(cv2.CAP_PROP_FORMAT, -1))

    def _next_frame(self) -> Any:
        """As FFmpeg's. A camera sends a few broken ones when it starts, or if its cable is poor."""
        for _ in range(_MOST_BROKEN_FRAMES):
            if (data := self._capture.read()[1]) is None:
                break
            self.arrived = time.monotonic()
            if (frame := self._decoded(data)) is not None:
                return frame
        return None

    def _decoded(self, data: Array) -> Any:
        if self._raw == MOTION_JPEG:
            with contextlib.suppress(av.FFmpegError):
                return next(iter(self._jpeg_decoder.decode(av.Packet(data.tobytes()))), None)
            return None
        if self._raw == YUYV:
            width, height = self.mode[:2]
            if data.size < 2 * width * height:
                return None
            rows = data.ravel()[: data.size // height * height].reshape(height, -1)  # maybe padded
            frame = av.VideoFrame.from_ndarray(
                rows[:, : 2 * width].reshape(height, -1, 2), "yuyv422"
            )
            frame.colorspace, frame.color_range = tags_of(_COLOUR)
            return frame
        return av.VideoFrame.from_ndarray(data, "bgr24")

    def skip(self) -> bool:
        """Waits for the next frame, and drops it. Returns whether there was one."""
        return bool(self._capture.grab())

    def read(self) -> Array | None:
        """Waits for the next frame. None means that the camera has gone."""
        if (frame := self._next_frame()) is None:
            return None
        if self.spec.in_planes:
            return self._converter.to_planes(frame, _COLOUR, self.spec.size, Interpolation.BILINEAR)
        return self._converter.to_rgb(frame, self.spec.size).transpose(2, 0, 1)

    def close(self) -> None:
        if self._capture:
            self._capture.release()
