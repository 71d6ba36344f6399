"""The size, colour and layout of frames."""

from __future__ import annotations

from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph import planes
from hopline.graph.node import HostNode, Mismatch, Specs, require
from hopline.graph.roles import MovesPixels
from hopline.graph.spec import LONGEST_SIDE, RGB, Spec
from hopline.media.colours import black
from hopline.media.pixels import Converter
from hopline.nodes.video import each_frame
from hopline.program.value import Array

Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Offset = Annotated[int, Field(ge=0)]


class _Converting(HostNode):
    """A node that has FFmpeg convert each frame, and keeps no state."""

    takes_deep_video = True

    def open(self, inputs: Specs) -> None:
        self._converter, self._given = Converter(), inputs["in"]
        self._made = self.output_specs(inputs)

    def output_specs(self, inputs: Specs) -> Spec:
        raise NotImplementedError

    def changes_nothing(self, inputs: Specs) -> bool:
        return self.output_specs(inputs) == inputs["in"]

    def save(self) -> dict[str, Any]:
        return {}


class Resize(_Converting, MovesPixels):
    """Scales frames. With only a width or only a height, the other follows.

    Given both, the pixels change shape, so that a player still shows the picture undistorted.
    """

    references = ("like",)
    width: Side | None = None
    """The new width."""
    height: Side | None = None
    """The new height."""
    scale: Annotated[float, Field(gt=0, le=64)] | None = None
    """A factor for both sides, in place of a width or a height."""
    like: str | None = None
    """Take the size that this node gives."""
    method: Literal["lanczos", "bicubic", "bilinear", "area", "nearest"] = "bicubic"
    """How to interpolate."""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.width or self.height, self.scale, self.like))) != 1:
            raise ValueError("give `width` or `height`, or `scale`, or `like`")

    def output_specs(self, inputs: Specs) -> Spec:
        spec = require(inputs, "in", "video")
        old_width, old_height = spec.size
        asked = (self.width, self.height)
        if self.like:
            if inputs["like"].kind != "video":
                raise HoplineError(f"'{self.like}' gives no video.\nName a node that does.")
            asked = inputs["like"].size
        scale = self.scale or (asked[0] or 0) / old_width or (asked[1] or 0) / old_height
        width = asked[0] or max(round(old_width * scale), 1)
        height = asked[1] or max(round(old_height * scale), 1)
        # Where the sides only round differently, the pixels stay as they were, or become square.
        aspect = spec.pixel_aspect * Fraction(old_width * height, old_height * width)
        rounding = Fraction(1, width) + Fraction(1, height)
        near = (x for x in (spec.pixel_aspect, Fraction(1)) if abs(aspect / x - 1) < rounding)
        return spec.resized(width, height).but(pixel_aspect=next(near, aspect))

    def takes_planes(self, inputs: Specs) -> bool:
        return self.method != "nearest"  # which is for moving pixels whole, with their colour

    def process(self, *chunks: Array) -> Array:
        return each_frame(self._resized, *chunks)

    def _resized(self, frame: Array) -> Array:
        if self._given.in_planes:
            return self._converter.resized_planes(frame, self._given, self._made.size, self.method)
        return self._converter.resized(frame, self._made.size, self.method)

    def moved_matte(self, mattes: list[Array], output: Spec) -> Array:
        return Converter().resized_matte(mattes[0], output.size, self.method)


class Colour(_Converting):
    """Converts between RGB and the kinds of YCbCr. Primaries and transfer stay as they are."""

    to: Literal[
        "rgb", "bt601", "bt709", "bt2020", "smpte240m", "fcc",
        "bt601-full", "bt709-full", "bt2020-full",
    ] = "rgb"  # fmt: skip
    """YCbCr has limited range, unless it says `-full`."""

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "video").but(colour=self.to)

    def process(self, *chunks: Array) -> Array:
        given = self._given.colour or RGB
        return each_frame(lambda x: self._converter.recoloured(x, given, self.to), *chunks)


class Crop(HostNode, MovesPixels):
    """Keeps a rectangle."""

    takes_deep_video = True
    width: Side
    """The rectangle's width."""
    height: Side
    """The rectangle's height."""
    x: Offset | None = None
    """The rectangle's left edge. By default it is centred."""
    y: Offset | None = None
    """The rectangle's top edge. By default it is centred."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = require(inputs, "in", "video")
        if (self.x or 0) + self.width > spec.size[0] or (self.y or 0) + self.height > spec.size[1]:
            raise HoplineError(
                "it reaches outside the {}×{} frame.\nMake it smaller.".format(*spec.size)
            )
        return spec.resized(self.width, self.height)

    def takes_planes(self, inputs: Specs) -> bool:
        return not any(corner % 2 for corner in (self.x or 0, self.y or 0))

    def open(self, inputs: Specs) -> None:
        self._given, self._made = inputs["in"], self.output_specs(inputs)

    def process(self, *chunks: Array) -> Array:
        frames = planes.empty(self._made, chunks[0].shape[-1])
        parts = planes.split(frames, self._made), planes.split(chunks[0], self._given)
        for made, given, scale in zip(*parts, planes.scales(self._made), strict=True):
            made[...] = self._cut(given, scale)
        return frames

    def moved_matte(self, mattes: list[Array], output: Spec) -> Array:
        return np.asarray(self._cut(mattes[0][None], 1)[0])

    def _cut(self, part: Array, scale: int) -> Array:
        """From (planes, rows, columns, ...), whose samples each span `scale` pixels."""
        # Even corners keep subsampled chroma whole.
        x = (part.shape[2] * scale - self.width) // 4 * 2 if self.x is None else self.x
        y = (part.shape[1] * scale - self.height) // 4 * 2 if self.y is None else self.y
        rows = slice(y // scale, (y + self.height) // scale)
        return part[:, rows, x // scale : (x + self.width) // scale]

    def save(self) -> dict[str, Any]:
        return {}


class SideBySide(HostNode, MovesPixels):
    """Puts its inputs next to each other, aligned in time, and centred on black."""

    input_ports = None
    takes_deep_video = True
    vertical: bool = False
    """Put them one above another."""

    def output_specs(self, inputs: Specs) -> Spec:
        first = next(iter(inputs.values()))
        for port in inputs:
            spec = require(inputs, port, "video")
            if spec.rate != first.rate:
                fix = f"Add before it:  pace: {{type: frame_rate, rate: {first.rate}}}"
                raise Mismatch(port, f"{first.rate} frames a second", str(spec.rate), fix)
            if spec.colour != first.colour:
                fix = f"Add before it:  colour: {{type: colour, to: {first.colour}}}"
                raise Mismatch(port, str(first.colour), str(spec.colour), fix)
        widths, heights = zip(*(spec.size for spec in inputs.values()), strict=True)
        width = max(widths) if self.vertical else sum(widths)
        height = sum(heights) if self.vertical else max(heights)
        is_deep = any(spec.dtype != "uint8" for spec in inputs.values())
        return first.resized(width, height).but(dtype="float32" if is_deep else "uint8")

    def takes_planes(self, inputs: Specs) -> bool:
        return len({spec.in_planes for spec in inputs.values()}) == 1

    def open(self, inputs: Specs) -> None:
        self._given, self._made = [*inputs.values()], self.output_specs(inputs)

    def process(self, *chunks: Array) -> Array:
        spec = self._made
        frames = planes.filled(spec, chunks[0].shape[-1], black(spec.colour or RGB, spec.dtype))
        given = [
            planes.split(x if x.dtype == frames.dtype else x / 255, own)
            for x, own in zip(chunks, self._given, strict=True)
        ]
        for index, scale in enumerate(planes.scales(spec)):
            self._placed([x[index] for x in given], planes.split(frames, spec)[index], scale)
        return frames

    def moved_matte(self, mattes: list[Array], output: Spec) -> Array:
        transparent = np.zeros((1, *output.size[::-1]), np.uint16)
        return np.asarray(self._placed([matte[None] for matte in mattes], transparent, 1)[0])

    def _placed(self, chunks: list[Array], frames: Array, scale: int) -> Array:
        """Writes the chunks into the frames. Their samples each span `scale` pixels."""
        # Side by side is one above another, with height and width swapped.
        rows = frames if self.vertical else frames.swapaxes(1, 2)
        at = 0
        for chunk in chunks:
            part = chunk if self.vertical else chunk.swapaxes(1, 2)
            margin = (rows.shape[2] - part.shape[2]) * scale // 4 * 2 // scale
            rows[:, at : at + part.shape[1], margin : margin + part.shape[2]] = part
            at += part.shape[1]
        return frames

    def save(self) -> dict[str, Any]:
        return {}
