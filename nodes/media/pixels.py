"""Between FFmpeg's frames and a graph's, which are bytes of (3, height, width)."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from hopline.errors import HoplineError
from hopline.graph.spec import RGB
from hopline.nodes.media.containers import open_container
from hopline.program.value import Array

SUBSAMPLED = ("yuv420p", "yuvj420p")
# FFmpeg's numbers for the matrices, as tags. Its scaler knows them by name.
MATRIX_TAGS = {"bt709": 1, "bt601": 6, "bt2020": 9}
_MATRICES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020", 10: "bt2020"}
_SCALER_NAMES = {"bt709": "ITU709", "bt601": "ITU601", "bt2020": "BT2020"}
_LIMITED, _FULL = 1, 2
_CAREFUL = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def usual_colour(width: int, height: int) -> str:
    """What players take an untagged picture of this size to be."""
    return "bt709" if width >= 1280 or height > 576 else "bt601"


def colour_of(frame: Any) -> str:
    if frame.format.is_rgb or frame.format.has_palette:
        return RGB
    matrix = _MATRICES.get(frame.colorspace) or usual_colour(frame.width, frame.height)
    is_full = frame.color_range == _FULL or frame.format.name.startswith(("yuvj", "gray"))
    return matrix + "-full" * is_full  # type: ignore[no-any-return]


def tags_of(colour: str) -> tuple[int, int]:
    """The matrix and the range."""
    matrix, _, full = colour.partition("-")
    return (0, _FULL) if colour == RGB else (MATRIX_TAGS[matrix], _FULL if full else _LIMITED)


def black(colour: str) -> Array:
    levels = (0, 0, 0) if colour == RGB else (0 if colour.endswith("full") else 16, 128, 128)
    return np.array(levels).reshape(3, 1, 1)


def white(colour: str) -> Array:
    levels = (255,) * 3 if colour == RGB else (255 if colour.endswith("full") else 235, 128, 128)
    return np.array(levels).reshape(3, 1, 1)


def _planes(frame: Any) -> list[Array]:
    views = [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]
    return [views[2], *views[:2]] if frame.format.name == "gbrp" else views


class Converter:
    """It keeps FFmpeg's scaler from frame to frame. Use it from one thread."""

    def __init__(self) -> None:
        self._scaler = VideoReformatter()

    def _converted(
        self, frame: Any, given: str, layout: str, colour: str, size: tuple[int, int], how: Any
    ) -> Any:
        matrices: list[Any] = [
            _SCALER_NAMES.get(each.partition("-")[0]) for each in (given, colour)
        ]
        return self._scaler.reformat(
            frame, *size, layout, matrices[0] or matrices[1], matrices[1] or matrices[0], how,
            tags_of(given)[1], tags_of(colour)[1], threads=1,
        )  # fmt: skip

    def to_array(
        self, frame: Any, colour: str, size: tuple[int, int], how: Any = _CAREFUL
    ) -> Array:
        """Subsampled chroma is repeated, so that `to_frame` gives the very same bytes back."""
        (width, height), given = size, colour_of(frame)
        pixels = np.empty((3, height + height % 2, width + width % 2), np.uint8)
        as_it_is = given == colour and size == (frame.width, frame.height)
        if as_it_is and frame.format.name in SUBSAMPLED:
            pixels[0, :height, :width], *chroma = _planes(frame)
            for pairs, plane in zip(pixels[1:].view(np.uint16), chroma, strict=True):
                pairs[::2] = pairs[1::2] = plane * np.uint16(257)
        else:
            layout = "gbrp" if colour == RGB else "yuv444p"
            pixels[:, :height, :width] = _planes(
                self._converted(frame, given, layout, colour, size, how)
            )
        return pixels[:, :height, :width]

    def to_frame(self, pixels: Array, given: str, layout: str, colour: str) -> Any:
        height, width = pixels.shape[1:]
        averages = given == colour and layout == "yuv420p"
        frame = av.VideoFrame(
            width, height, "gbrp" if given == RGB else "yuv420p" if averages else "yuv444p"
        )
        for index, (plane, values) in enumerate(zip(_planes(frame), pixels, strict=True)):
            plane[...] = _halved(values) if index and averages else values
        if (frame.format.name, given) != (layout, colour):
            how = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
            frame = self._converted(frame, given, layout, colour, (width, height), how)
        frame.colorspace, frame.color_range = tags_of(colour)
        return frame

    def recoloured(self, pixels: Array, given: str, colour: str) -> Array:
        frame = self.to_frame(pixels, given, "gbrp" if given == RGB else "yuv444p", given)
        return self.to_array(frame, colour, (frame.width, frame.height))

    def resized(self, pixels: Array, size: tuple[int, int], method: str) -> Array:
        """Each plane by itself, whatever its colour."""
        frame = self.to_frame(pixels, "bt601", "yuv444p", "bt601")
        how = Interpolation[method.upper().replace("NEAREST", "POINT")] | Interpolation.ACCURATE_RND
        return self.to_array(frame, "bt601", size, how)


def made_even(pixels: Array) -> Array:
    """With its last row and column repeated, where their count is odd."""
    spare = [(0, size % 2) for size in pixels.shape[-2:]]
    is_even = spare == [(0, 0)] * 2
    return pixels if is_even else np.pad(pixels, [(0, 0)] * (pixels.ndim - 2) + spare, "edge")


def _halved(plane: Array) -> Array:
    plane = made_even(plane)
    rows = np.add(plane[::2], plane[1::2], dtype=np.uint16)
    return np.asarray((rows[:, ::2] + rows[:, 1::2] + 2) >> 2)


def display_matrix(frame: Any) -> tuple[int, ...]:
    """The signs of the four entries that turn and mirror the picture."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return (1, 0, 0, 1)
    entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    return tuple(np.rint(entries / max(abs(entries).max(), 1)).astype(int).tolist())


def upright(pixels: Array, matrix: tuple[int, ...]) -> Array:
    a, b, c, d = matrix
    if a:
        return pixels[:, :: d or 1, ::a]
    return pixels.swapaxes(1, 2)[:, :: b or 1, :: c or 1]


def decoded_frames(path: Path) -> Iterator[Any]:
    """For training and scoring, with `shrunk`."""
    try:
        with open_container(f"file:{path}", options={"protocol_whitelist": "file"}) as file:
            yield from file.decode(video=0)
    except (av.FFmpegError, IndexError) as error:
        raise HoplineError(f"cannot decode video from {path}: {error}.\nRemove it.") from None


def shrunk(frame: Any, factor: float, least_side: int = 0) -> Array:
    """As YCbCr, by area, to sides that are multiples of four."""
    factor = min(factor, min(frame.width, frame.height) / max(least_side, 1))
    width, height = (round(side / factor / 4) * 4 for side in (frame.width, frame.height))
    colour = colour_of(frame).replace(RGB, "bt601")
    return Converter().to_array(frame, colour, (width, height), Interpolation.AREA)
