"""The few calls of Video4Linux that feed a v4l2loopback device, as linux/videodev2.h has them."""

from __future__ import annotations

import sys
from ctypes import Structure, Union, c_char, c_uint8, c_uint32, c_void_p, sizeof
from fractions import Fraction
from typing import Any

MAJOR = 81  # the device number that all of Video4Linux shares
CAP_VIDEO_OUTPUT = 2
YUV420 = int.from_bytes(b"YU12", "little")
_BUFFER_FOR_OUTPUT, _PROGRESSIVE = 2, 1
_SRGB = 8  # for YCbCr, it implies the matrix of BT.601 and limited range


def _integers(names: str) -> list[Any]:
    return [(name, c_uint32) for name in names.split()]


class Capability(Structure):
    _fields_ = (
        ("driver", c_char * 16),
        ("card", c_char * 32),
        ("bus_info", c_char * 32),
        *_integers("version capabilities device_caps"),
        ("reserved", c_uint32 * 3),
    )


class PixelFormat(Structure):
    _fields_ = _integers("width height pixelformat field bytesperline sizeimage colorspace")


class _AnyFormat(Union):
    # Another of the kernel's members holds a pointer, which sets where the union begins.
    _fields_ = (("pix", PixelFormat), ("raw_data", c_uint8 * 200), ("pointer", c_void_p))


class Format(Structure):
    _fields_ = (("type", c_uint32), ("fmt", _AnyFormat))


class StreamParameters(Structure):
    _fields_ = (
        *_integers("type capability outputmode numerator denominator"),
        ("rest", c_uint8 * 184),
    )


def _call(descriptor: int, number: int, argument: Structure, gives: bool = True) -> None:
    """The kernel writes its answer into the argument."""
    assert sys.platform == "linux"
    import fcntl

    direction = 3 if gives else 2
    request = direction << 30 | sizeof(argument) << 16 | ord("V") << 8 | number
    fcntl.ioctl(descriptor, request, argument)


def capability_of(descriptor: int) -> Capability:
    _call(descriptor, 0, answer := Capability(), gives=False)  # VIDIOC_QUERYCAP
    return answer


def set_format(descriptor: int, width: int, height: int) -> PixelFormat:
    """Asks to write 4:2:0 of this size, and returns what was granted."""
    asked, length = Format(_BUFFER_FOR_OUTPUT), width * height * 3 // 2
    asked.fmt.pix = PixelFormat(width, height, YUV420, _PROGRESSIVE, width, length, _SRGB)
    _call(descriptor, 5, asked)  # VIDIOC_S_FMT
    granted: PixelFormat = asked.fmt.pix
    return granted


def set_rate(descriptor: int, rate: Fraction) -> None:
    period = 1 / rate.limit_denominator(10_000)
    asked = StreamParameters(_BUFFER_FOR_OUTPUT, 0, 0, period.numerator, period.denominator)
    _call(descriptor, 22, asked)  # VIDIOC_S_PARM
