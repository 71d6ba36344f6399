"""What the numbers in a frame mean: RGB and the kinds of YCbCr, at any depth.

A graph's frames are bytes, or float32 where they are deep. A float is a byte's level over 255,
whatever the depth that it came from, so black, white and grey are the same in both.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hopline.graph.spec import RGB
from hopline.media.pixel_formats import GREY, Storage
from hopline.program.value import Array

# FFmpeg's numbers for the matrices, as tags.
MATRIX_TAGS = {"bt709": 1, "fcc": 4, "bt601": 6, "smpte240m": 7, "bt2020": 9}
_MATRICES = {tag: name for name, tag in MATRIX_TAGS.items()} | {5: "bt601", 10: "bt2020"}
_RED_AND_BLUE_IN_LUMA = {
    "bt709": (0.2126, 0.0722),
    "fcc": (0.30, 0.11),
    "bt601": (0.299, 0.114),
    "smpte240m": (0.212, 0.087),
    "bt2020": (0.2627, 0.0593),
}
_LIMITED, _FULL = 1, 2


def usual_colour(width: int, height: int) -> str:
    """What players take an untagged picture of this size to be."""
    return "bt709" if width >= 1280 or height > 576 else "bt601"


def colour_of(frame: Any) -> str:
    chroma = Storage.of(frame.format.name).chroma
    if chroma == RGB:
        return RGB
    matrix = _MATRICES.get(frame.colorspace) or usual_colour(frame.width, frame.height)
    is_full = frame.color_range == _FULL or frame.format.name.startswith("yuvj")
    is_full |= chroma == GREY and frame.color_range != _LIMITED
    return f"{matrix}-full" if is_full else matrix


def tags_of(colour: str) -> tuple[int, int]:
    """The matrix and the range."""
    matrix, _, full = colour.partition("-")
    return (0, _FULL) if colour == RGB else (MATRIX_TAGS[matrix], _FULL if full else _LIMITED)


def _as_pixel(levels: tuple[int, ...], dtype: Any) -> Array:
    pixel = np.array(levels).reshape(3, 1, 1)
    return pixel if np.dtype(dtype) == np.uint8 else (pixel / 255).astype(np.float32)


def black(colour: str, dtype: Any = np.uint8) -> Array:
    levels = (0, 0, 0) if colour == RGB else (0 if colour.endswith("full") else 16, 128, 128)
    return _as_pixel(levels, dtype)


def white(colour: str, dtype: Any = np.uint8) -> Array:
    levels = (255,) * 3 if colour == RGB else (255 if colour.endswith("full") else 235, 128, 128)
    return _as_pixel(levels, dtype)


def _scale_and_offset(colour: str, bits: int) -> tuple[int, Array]:
    """A stored number is a float times the scale, plus its plane's offset."""
    offset = np.zeros((3, 1, 1), np.float32)
    if tags_of(colour)[1] == _LIMITED:
        return 255 << (bits - 8), offset
    scale = 2**bits - 1
    if colour != RGB:
        offset[1:] = 2 ** (bits - 1) - 128 / 255 * scale
    return scale, offset


def as_floats(stored: Array, colour: str, bits: int) -> Array:
    scale, offset = _scale_and_offset(colour, bits)
    return np.asarray((stored - offset) / np.float32(scale))


def as_stored(pixels: Array, colour: str, bits: int) -> Array:
    if pixels.dtype == np.uint8:
        if bits == 8:
            return pixels
        pixels = as_floats(pixels, colour, 8)
    scale, offset = _scale_and_offset(colour, bits)
    levels = np.nan_to_num(pixels * scale + offset, copy=False).clip(0, 2**bits - 1)
    return np.asarray(np.rint(levels), np.uint8 if bits == 8 else np.uint16)


@functools.cache
def _from_rgb(colour: str) -> Array:
    """The matrix that takes RGB to this colour's distance from black."""
    if colour == RGB:
        return np.eye(3)
    matrix, _, full = colour.partition("-")
    red, blue = _RED_AND_BLUE_IN_LUMA[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    rows = [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    return np.asarray(np.stack(rows) * (1 if full else np.array([[219], [224], [224]]) / 255))


def recoloured_floats(pixels: Array, given: str, colour: str) -> Array:
    matrix = (_from_rgb(colour) @ np.linalg.inv(_from_rgb(given))).astype(np.float32)
    mixed = np.einsum("ij,jyx->iyx", matrix, pixels - black(given, np.float32))
    return np.asarray(mixed + black(colour, np.float32))
