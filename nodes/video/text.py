"""Words over video."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import HostNode, Mismatch, RelativePath, Specs, require
from hopline.graph.spec import RGB, Spec
from hopline.nodes.media.pixels import black, white
from hopline.program.value import Array

_SHADE = 0.6  # how dark the box behind the words is


@functools.lru_cache(8)
def _font(path: Path | None, size: int) -> Any:
    from PIL import ImageFont

    try:
        return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
    except OSError as error:
        raise HoplineError(f"cannot read the font {path}.\nGive a .ttf or .otf file.") from error


@functools.lru_cache(16)
def _ink(words: str, path: Path | None, size: int) -> Array:
    """How much of each pixel of the box is covered, from 0 to 1."""
    from PIL import Image, ImageDraw

    font, margin = _font(path, size), size // 3
    _, _, width, height = ImageDraw.Draw(Image.new("L", (1, 1))).textbbox((0, 0), words, font)
    box = Image.new("L", (int(width) + 2 * margin, max(int(height), size) + margin))
    ImageDraw.Draw(box).text((margin, margin // 2), words, 255, font)
    return np.asarray(box, np.float32) / 255


class Text(HostNode):
    """Writes white words on a dark box.

    `{time}` and `{frame}` in them are filled in. So is `{value}`, from a second input that has
    one number a frame, such as `latest.age`.
    """

    input_ports = None
    text: Annotated[str, Field(max_length=2000, coerce_numbers_to_str=True)]
    """The words."""
    at: Literal["top-left", "top", "top-right", "bottom-left", "bottom", "bottom-right"] = (
        "top-left"
    )
    """Where they stand."""
    size: Annotated[int, Field(ge=6, le=512)] | None = None
    """Their height in pixels. By default, a twentieth of the frame's."""
    font: RelativePath | None = None
    """A TrueType or OpenType file. The built-in font has only basic Latin letters."""

    def output_specs(self, inputs: Specs) -> Spec:
        first, *others = inputs
        spec = require(inputs, first, "video")
        for port in others:
            if (inputs[port].shape, inputs[port].rate) != ((1,), spec.rate) or others[1:]:
                fix = "Connect one port such as `latest.age`."
                raise Mismatch(port, "one number a frame", str(inputs[port]), fix)
        if "{value}" in self.text and not others:
            raise HoplineError("nothing gives its {value}.\nWrite `from: [VIDEO, NUMBERS]`.")
        _font(self.font, self._size(spec))
        return spec

    def _size(self, spec: Spec) -> int:
        return self.size or max(spec.size[1] // 20, 10)

    def open(self, inputs: Specs) -> None:
        self._spec, self._count = next(iter(inputs.values())), 0

    def process(self, *chunks: Array) -> Array:
        frames = chunks[0].copy("K")
        for index, frame in enumerate(np.moveaxis(frames, -1, 0)):
            minutes, seconds = divmod(float(self._count / self._spec.rate), 60)
            fields = {"time": f"{minutes:.0f}:{seconds:05.2f}", "frame": str(self._count)}
            fields |= {"value": f"{values[0, index]:.2f}" for values in chunks[1:]}
            self._write(
                frame, re.sub(r"\{(\w+)\}", lambda m, f=fields: f.get(m[1], m[0]), self.text)
            )  # type: ignore[misc]
            self._count += 1
        return frames

    def _write(self, frame: Array, words: str) -> None:
        (width, height), size = self._spec.size, self._size(self._spec)
        ink, colour = _ink(words, self.font, size)[:height, :width], self._spec.colour or RGB
        spare_y, spare_x = height - ink.shape[0], width - ink.shape[1]
        edge_y, edge_x = min(size // 2, spare_y), min(size // 2, spare_x)
        y = edge_y if self.at.startswith("top") else spare_y - edge_y
        x = {"left": edge_x, "right": spare_x - edge_x}.get(self.at.partition("-")[2], spare_x // 2)
        box = frame[:, y : y + ink.shape[0], x : x + ink.shape[1]]
        shaded = box * (1 - _SHADE) + black(colour) * _SHADE
        box[:] = (shaded + (white(colour) - shaded) * ink).round()

    def save(self) -> dict[str, Any]:
        return {"_count": self._count}
