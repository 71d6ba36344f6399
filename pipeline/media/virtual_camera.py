"""`camera` as an output: a v4l2loopback device, which other programs take for a webcam."""

from __future__ import annotations

import errno
import logging
import os
import stat
import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import av
from av.video.reformatter import Interpolation

from hopline.errors import HoplineError, RunError
from hopline.graph.spec import Spec
from hopline.media import targets, v4l2
from hopline.media.pixels import Converter
from hopline.media.screen import Screen, size_in_square_pixels
from hopline.program.value import Array

log = logging.getLogger("hopline")
DEVICE_FOLDER = Path("/dev")
_DRIVER = b"v4l2 loopback"
_COLOUR = "bt601"  # calling programs assume it, whatever a device says
_LOAD_THE_DRIVER = (
    "Install the v4l2loopback driver (on Debian or Ubuntu, v4l2loopback-dkms), and load it:\n"
    "  sudo modprobe v4l2loopback exclusive_caps=1 video_nr=10 card_label=Hopline"
)


class Loopback(NamedTuple):
    path: Path
    label: str
    """Its name in the lists of other programs."""
    is_free: bool


def _path_of(name: str) -> Path:
    return DEVICE_FOLDER / f"video{name}" if name.isdecimal() else Path(name)


def _open(path: Path) -> int:
    """It never creates or truncates, and opens nothing but a video device."""
    assert sys.platform == "linux"
    status = path.stat()
    if not stat.S_ISCHR(status.st_mode) or os.major(status.st_rdev) != v4l2.MAJOR:
        raise OSError(errno.ENODEV, "it is not a video device")
    return os.open(path, os.O_RDWR | os.O_NOCTTY)


def _examined(path: Path) -> Loopback:
    descriptor = _open(path)
    try:
        found = v4l2.capability_of(descriptor)
    finally:
        os.close(descriptor)
    label = found.card.decode(errors="replace")
    if found.driver != _DRIVER:
        raise OSError(errno.ENODEV, f"it is '{label}', and not a v4l2loopback device")
    return Loopback(path, label, bool(found.capabilities & v4l2.CAP_VIDEO_OUTPUT))


def _cannot_use(path: Path, error: OSError) -> HoplineError:
    fix = f"Write to plain `camera`, which finds a v4l2loopback device. {_LOAD_THE_DRIVER}"
    if isinstance(error, PermissionError):
        fix = "Add your user to the group `video`, and log in again."
    elif error.errno == errno.EBUSY:
        fix = "Stop the program that writes to it, or name another device."
    return HoplineError(f"cannot write to {path}: {error.strerror}.\n{fix}")


def find(target: str, inputs: Collection[str] = ()) -> Loopback:
    """The device that the target names, or the first free one. `inputs` are the run's cameras."""
    if sys.platform != "linux":
        raise HoplineError(
            "writing to a camera needs Linux, and its v4l2loopback driver.\n"
            "Write to `window`, capture that in OBS, and start OBS's virtual camera."
        )
    name = target.partition(":")[2]
    if targets.is_url(name):
        raise HoplineError(f"cannot write to {targets.shown(target)}.\nLeave out `camera:`.")
    read = {_path_of(each.partition(":")[2] or "0").resolve() for each in inputs}
    paths = sorted(DEVICE_FOLDER.glob("video*"), key=lambda path: (len(path.name), path))
    found: list[Loopback] = []
    refusal = HoplineError(f"there is no virtual camera to write to.\n{_LOAD_THE_DRIVER}")
    for path in [_path_of(name)] if name else paths:
        try:
            found.append(_examined(path))
        except OSError as error:
            if name or isinstance(error, PermissionError):
                refusal = _cannot_use(path, error)
    for device in found:
        if device.path.resolve() in read:
            refusal = HoplineError(
                f"{device.path} is an input too.\nName the real camera as the input, as camera:1."
            )
        elif not device.is_free:
            refusal = _cannot_use(device.path, OSError(errno.EBUSY, "another program writes to it"))
        else:
            return device
    raise refusal


class VirtualCamera(Screen):
    """It writes 4:2:0 in bytes, with square pixels and even sides, as a webcam gives."""

    def __init__(self, device: Loopback, spec: Spec) -> None:
        self._path, self._given = device.path, spec
        self._to_rgb, self._to_planes = Converter(), Converter()
        width, height = size_in_square_pixels(spec)
        self._size = (width + width % 2, height + height % 2)
        try:
            with ExitStack() as undo:
                self._descriptor = _open(device.path)
                undo.callback(os.close, self._descriptor)
                self._set_format()
                undo.pop_all()
        except OSError as error:
            raise _cannot_use(device.path, error) from None
        log.info("Choose '%s' (%s) as the camera in your call.", device.label, device.path)
        super().__init__("camera")

    def _set_format(self) -> None:
        granted, (width, height) = v4l2.set_format(self._descriptor, *self._size), self._size
        if (granted.width, granted.height, granted.pixelformat) != (width, height, v4l2.YUV420):
            raise HoplineError(
                f"{self._path} keeps its format of {granted.width}×{granted.height}, and does not "
                f"take 4:2:0 of {width}×{height}.\n"
                "Close the programs that show it, and start Hopline before them."
            )
        v4l2.set_rate(self._descriptor, self._given.rate)

    def _draw(self, pixels: Array) -> None:
        given = self._given
        if not (given.in_planes and (given.colour, given.size) == (_COLOUR, self._size)):
            # The scaler changes a matrix by way of RGB too, but takes three times as long.
            rgb = av.VideoFrame.from_ndarray(
                self._to_rgb.as_rgb(pixels, given, self._size), "rgb24"
            )
            pixels = self._to_planes.to_planes(rgb, _COLOUR, self._size, Interpolation.BILINEAR)
        try:
            # The driver takes each write as one frame, so the rest of a short one cannot follow.
            if os.write(self._descriptor, pixels.ravel().data) < pixels.size:
                raise OSError(errno.EIO, "it took only part of a frame")
        except OSError as error:
            raise RunError(f"cannot write to {self._path}: {error.strerror}.") from None

    def close(self) -> None:
        try:
            super().close()
        finally:
            os.close(self._descriptor)
