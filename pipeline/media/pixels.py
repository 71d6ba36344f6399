"""Between FFmpeg's frames and a graph's, which are (3, height, width) or in planes."""

from __future__ import annotations

import functools
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from hopline.graph.planes import joined, split
from hopline.graph.spec import RGB, Spec
from hopline.media.colours import (
    MATRIX_TAGS,
    as_floats,
    as_stored,
    colour_of,
    recoloured_floats,
    tags_of,
)
from hopline.media.pixel_formats import GREY, Storage
from hopline.media.placement import padded_to_multiple
from hopline.program.value import Array

_SCALER_NAMES = {name: name.upper() for name in MATRIX_TAGS} | {
    "bt709": "ITU709",
    "bt601": "ITU601",
}
_CAREFUL = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
OPAQUE = 2**16 - 1
"""A matte says how opaque each pixel is. It is uint16 of (height, width)."""


def _planes(frame: Any) -> list[Array]:
    """Of a planar frame, with red first and alpha last."""
    storage = Storage.of(frame.format.name)
    views = [
        np.frombuffer(plane, storage.dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]
    return [views[2], *views[:2], *views[3:]] if storage.chroma == RGB else views


def _scaling(method: str) -> Any:
    return Interpolation[method.upper().replace("NEAREST", "POINT")] | Interpolation.ACCURATE_RND


def _is_planar_as(layout: str, storage: Storage) -> bool:
    """The names with a j differ only in implying full range."""
    return layout.replace("yuvj", "yuv") == storage.name


def _repeated(planes: list[Array], storage: Storage) -> Array:
    """All three planes at full size, with each chroma sample repeated."""
    (height, width), (across, down) = planes[0].shape, storage.chroma_step
    rows, columns = planes[1].shape
    pixels = np.empty((3, rows * down, columns * across), storage.dtype)
    pixels[0, :height, :width] = planes[0]
    # One multiplication writes a whole run of equal samples, which is faster than `repeat`.
    run = np.ones(across, storage.dtype).view(f"u{across * pixels.itemsize}")
    for runs, plane in zip(pixels[1:].view(run.dtype), planes[1:3], strict=True):
        runs.reshape(rows, down, columns)[:] = (plane * run[0])[:, None]
    return pixels[:, :height, :width]


def _subsampled(plane: Array, storage: Storage, was_repeated: bool) -> Array:
    """Repeated samples return to where they were. New ones are sited left, as codecs assume."""
    across, down = storage.chroma_step
    if (across, down) == (1, 1):
        return plane
    plane = padded_to_multiple(plane, across, down)
    rows: Array = plane[::down].astype(np.uint16 if storage.bits <= 12 else np.uint32)
    for row in range(1, down):
        rows += plane[row::down]
    parts = [rows[:, column::across] for column in range(across)]
    if across == 2 and not was_repeated:
        here, right = parts
        parts = [np.concatenate([here[:, :1], right[:, :-1]], 1), here, here, right]
    count = len(parts) * down
    return np.asarray((functools.reduce(np.add, parts) + count // 2) // count)


def packed(frame: Any) -> Array:
    """A frame of 4:2:0 in bytes, as a graph has it in planes: without FFmpeg's padding."""
    pixels = np.empty((1, frame.height * 3 // 2, frame.width), np.uint8)
    (luma,), chroma = split(pixels, Spec.video(1, frame.width, frame.height, "bt601").as_planes())
    luma[...], chroma[0], chroma[1] = _planes(frame)[:3]
    return pixels


def unpacked(pixels: Array, spec: Spec) -> Any:
    """The inverse of `packed`. The scaler reads past a row's end, so it gets padded rows too."""
    frame, (luma, chroma) = av.VideoFrame(*spec.size, "yuv420p"), split(pixels, spec)
    for plane, values in zip(_planes(frame), (*luma, *chroma), strict=True):
        plane[...] = values
    frame.colorspace, frame.color_range = tags_of(spec.colour or RGB)
    return frame


def averaged_to_planes(pixels: Array, spec: Spec) -> Array:
    """From (3, height, width). Chroma that was only repeated comes back as it was."""
    chroma = [_subsampled(plane, Storage(), was_repeated=True) for plane in pixels[1:]]
    frame: Array = joined(pixels[:1], np.array(chroma, np.uint8), spec)
    return frame


def repeated_from_planes(pixels: Array, spec: Spec) -> Array:
    """To (3, height, width)."""
    luma, chroma = split(pixels, spec)
    return _repeated([*luma, *chroma], Storage())


class Converter:
    """Converts frames between forms, colours and sizes.

    It keeps FFmpeg's scaler from frame to frame, so use it from one thread.
    """

    def __init__(self) -> None:
        self._scaler = VideoReformatter()

    def _converted(
        self, frame: Any, given: str, layout: str, colour: str, size: tuple[int, int], how: Any
    ) -> Any:
        if (frame.format.name, given, frame.width, frame.height) == (layout, colour, *size):
            return frame
        matrices: list[Any] = [
            _SCALER_NAMES.get(each.partition("-")[0]) for each in (given, colour)
        ]
        return self._scaler.reformat(
            frame, *size, layout, matrices[0] or matrices[1], matrices[1] or matrices[0], how,
            tags_of(given)[1], tags_of(colour)[1], threads=1,
        )  # fmt: skip

    def to_array(
        self,
        frame: Any,
        colour: str,
        size: tuple[int, int],
        how: Any = _CAREFUL,
        is_deep: bool = False,
    ) -> Array:
        """Subsampled chroma is repeated, so that `to_frame` gives the very same numbers back."""
        given, storage = colour_of(frame), Storage.of(frame.format.name)
        is_as_stored = given == colour and size == (frame.width, frame.height)
        # The scaler converts the colour of bytes. Deep frames are converted later, in floats.
        scaled_colour = given if is_deep else colour
        if not is_as_stored or storage.chroma == GREY:
            storage = storage._replace(chroma=RGB if scaled_colour == RGB else "444")
        storage = Storage(storage.bits if is_deep else 8, storage.chroma).planar()
        if not (is_as_stored and _is_planar_as(frame.format.name, storage)):
            frame = self._converted(frame, given, storage.name, scaled_colour, size, how)
        pixels = _repeated(_planes(frame), storage)
        if not is_deep:
            return pixels
        pixels = as_floats(pixels, given, storage.bits)
        return pixels if given == colour else recoloured_floats(pixels, given, colour)

    def to_frame(
        self,
        pixels: Array,
        given: str,
        layout: str,
        colour: str,
        matte: Array | None = None,
        was_repeated: bool = True,
    ) -> Any:
        """`layout` is FFmpeg's name for a pixel format."""
        (height, width), storage = pixels.shape[1:], Storage.of(layout).planar()
        if given != colour:
            if storage.bits > 8 and pixels.dtype == np.uint8:
                pixels = as_floats(pixels, given, 8)
            pixels = self.recoloured(pixels, given, colour)
        planar = layout if _is_planar_as(layout, storage) else storage.name
        frame = av.VideoFrame(width, height, planar)
        planes, stored = _planes(frame), as_stored(pixels, colour, storage.bits)
        planes[0][...] = stored[0]
        for plane, values in zip(planes[1:3], stored[1:], strict=True):
            plane[...] = _subsampled(values, storage, was_repeated)
        if storage.has_alpha:
            top = 2**storage.bits - 1
            planes[3][...] = top if matte is None else np.rint(matte * (top / OPAQUE))
        frame.colorspace, frame.color_range = tags_of(colour)
        return self._converted(frame, colour, layout, colour, (width, height), _CAREFUL)

    def to_planes(
        self, frame: Any, colour: str, size: tuple[int, int], how: Any = _CAREFUL
    ) -> Array:
        """A frame that is 4:2:0 in this colour and size keeps its very bytes."""
        given, layout = colour_of(frame), frame.format.name
        layout = layout if layout in ("yuvj420p", "yuva420p") and given == colour else "yuv420p"
        return packed(self._converted(frame, given, layout, colour, size, how))

    def frame_of(self, pixels: Array, spec: Spec) -> Any:
        """A graph's frame as FFmpeg's, in bytes, with its own colour and all its chroma."""
        if spec.in_planes:
            return unpacked(pixels, spec)
        colour = spec.colour or RGB
        return self.to_frame(pixels, colour, "gbrp" if colour == RGB else "yuv444p", colour)

    def recoloured(self, pixels: Array, given: str, colour: str) -> Array:
        if pixels.dtype != np.uint8:
            return recoloured_floats(pixels, given, colour)
        frame = self.to_frame(pixels, given, "gbrp" if given == RGB else "yuv444p", given)
        return self.to_array(frame, colour, (frame.width, frame.height))

    def as_rgb(self, pixels: Array, spec: Spec, size: tuple[int, int] | None = None) -> Array:
        """Bytes of (height, width, 3), from a frame in either form. It scales by area."""
        return self.to_rgb(self.frame_of(pixels, spec), size or spec.size)

    def to_rgb(self, frame: Any, size: tuple[int, int]) -> Array:
        """The same from one of FFmpeg's frames. It takes the scaler's quick way."""
        frame = self._converted(frame, colour_of(frame), "rgb24", RGB, size, Interpolation.AREA)
        pixels: Array = frame.to_ndarray()
        return pixels

    def resized(self, pixels: Array, size: tuple[int, int], method: str) -> Array:
        """Each plane by itself, whatever its colour."""
        is_deep = pixels.dtype != np.uint8
        frame = self.to_frame(pixels, "bt601", "yuv444p16le" if is_deep else "yuv444p", "bt601")
        return self.to_array(frame, "bt601", size, _scaling(method), is_deep)

    def resized_planes(
        self, pixels: Array, spec: Spec, size: tuple[int, int], method: str
    ) -> Array:
        return self.to_planes(unpacked(pixels, spec), spec.colour or RGB, size, _scaling(method))

    def matte_of(self, frame: Any, size: tuple[int, int]) -> Array:
        storage = Storage.of(frame.format.name)
        if not storage.has_alpha:
            return np.full(size[::-1], OPAQUE, np.uint16)
        colour, storage, own_size = colour_of(frame), storage.planar(), (frame.width, frame.height)
        alpha = _planes(self._converted(frame, colour, storage.name, colour, own_size, _CAREFUL))[3]
        matte = np.rint(alpha * (OPAQUE / (2**storage.bits - 1))).astype(np.uint16)
        return self.resized_matte(matte, size)

    def resized_matte(self, matte: Array, size: tuple[int, int], method: str = "bicubic") -> Array:
        if matte.shape == size[::-1]:
            return matte
        planes = np.broadcast_to(matte / np.float32(OPAQUE), (3, *matte.shape))
        levels = self.resized(planes, size, method)[0].clip(0, 1)
        return np.asarray(np.rint(levels * OPAQUE), np.uint16)


def chroma_siting(frame: Any) -> str:
    """Where a frame's chroma samples stand, by FFmpeg's name.

    PyAV 18 does not tell, but its scaler knows. So we let it enlarge a ramp that carries this
    frame's properties, and see whether the ramp comes out shifted.
    """
    side = 32 if frame.width == 16 else 16  # another size, so that it is a new frame
    probe = frame.reformat(side, side, "yuv420p")
    _, blue, red = _planes(probe)
    blue[:] = 8 * np.arange(side // 2)
    red[:] = blue.T
    _, blue, red = _planes(probe.reformat(format="yuv444p", interpolation="BILINEAR"))
    is_left, is_top = blue[8, 8] > 31, red[8, 8] > 31
    return "topleft" if is_left and is_top else "left" if is_left else "center"
