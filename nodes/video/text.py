"""Words over video."""

from __future__ import annotations

import functools
import math
import textwrap
import time
from collections import deque
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hopline.errors import HoplineError
from hopline.events import events_in
from hopline.graph import planes
from hopline.graph.node import HostNode, Mismatch, RelativePath, Specs, require
from hopline.graph.roles import BlocksTransparency
from hopline.graph.spec import RGB, Spec
from hopline.media.colours import black, white
from hopline.media.transcripts import LINE_LETTERS, cues, plain
from hopline.program.value import Array

_HELD_SECONDS, _SHOWN_SECONDS = 30, 4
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
    ImageDraw.Draw(box).text((margin, margin // 2), words, 255, font, align="center")
    return np.asarray(box, np.float32) / 255


class _Lettering(HostNode, BlocksTransparency):
    """A node that draws words onto frames."""

    takes_deep_video = True
    size: Annotated[int, Field(ge=6, le=512)] | None = None
    """The letters' height in pixels. By default, a twentieth of the frame's."""
    font: RelativePath | None = None
    """A TrueType or OpenType file. The built-in font has only basic Latin letters."""

    def takes_planes(self, inputs: Specs) -> bool:
        return True

    def _size(self, spec: Spec) -> int:
        return self.size or max(spec.size[1] // 20, 10)

    def _write(self, frame: Array, words: str, at: str, spec: Spec) -> None:
        width, height = spec.size
        size = self._size(spec)
        colour = spec.colour or RGB
        ink = _ink(words, self.font, size)[:height, :width]
        spare_y, spare_x = height - ink.shape[0], width - ink.shape[1]
        edge_y, edge_x = min(size // 2, spare_y), min(size // 2, spare_x)
        y = edge_y if at.startswith("top") else spare_y - edge_y
        x = {"left": edge_x, "right": spare_x - edge_x}.get(at.partition("-")[2], spare_x // 2)
        darks, lights = (np.split(each(colour, spec.dtype), [1]) for each in (black, white))
        parts = zip(planes.split(frame, spec), planes.scales(spec), darks, lights, strict=True)
        for part, scale, dark, light in parts:
            # A sample of chroma takes the ink of the first pixel that it spans.
            own = ink[-y % scale :: scale, -x % scale :: scale]
            top, left = -(-y // scale), -(-x // scale)
            box = part[:, top : top + own.shape[0], left : left + own.shape[1]]
            shaded = box * (1 - _SHADE) + dark * _SHADE
            lettered = shaded + (light - shaded) * own
            box[:] = lettered.round() if spec.dtype == "uint8" else lettered


class Text(_Lettering):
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

    def open(self, inputs: Specs) -> None:
        self._spec, self._count = next(iter(inputs.values())), 0

    def process(self, *chunks: Array) -> Array:
        frames = chunks[0].copy("K")
        for index, frame in enumerate(np.moveaxis(frames, -1, 0)):
            minutes, seconds = divmod(float(self._count / self._spec.rate), 60)
            words = self.text.replace("{time}", f"{minutes:.0f}:{seconds:05.2f}")
            words = words.replace("{frame}", str(self._count))
            for values in chunks[1:]:
                words = words.replace("{value}", f"{values[0, index]:.2f}")
            self._write(frame, words, self.at, self._spec)
            self._count += 1
        return frames

    def save(self) -> dict[str, Any]:
        return {"_count": self._count}


class Subtitles(_Lettering):
    """Writes the text of events along the bottom.

    Live, it shows the newest as it comes. On files it holds each frame back until the text for it
    is known, so the words stand where they are said: that keeps up to 30 s of frames in memory.
    """

    input_ports = ("in", "text")
    in_step = False

    def output_specs(self, inputs: Specs) -> Spec:
        require(inputs, "text", "events")
        spec = require(inputs, "in", "video")
        _font(self.font, self._size(spec))
        return spec

    def open(self, inputs: Specs) -> None:
        self._spec = inputs["in"]
        self._frames: deque[Array] = deque()  # those that wait for their text
        self._made = 0  # frames
        self._clock = 0  # the steps that have come on the port `text`
        self._clock_rate = inputs["text"].rate
        # On files: each cue's start, end and text, and the time up to which all cues have come.
        self._cues: deque[tuple[float, float, str]] = deque()
        self._known_until = 0.0
        # Live: the newest text, and when it came.
        self._newest = ""
        self._newest_at = 0.0
        # How many letters fit on a line. One is about half as wide as it is high.
        self._letters = max(int(1.9 * self._spec.size[0] / self._size(self._spec)) - 6, 8)

    def process(self, *chunks: Array) -> Array:
        self._frames.extend(frame.copy() for frame in np.moveaxis(chunks[0], -1, 0))
        self._clock += chunks[1].shape[-1]
        for event in events_in(chunks[1]):
            if self.runs_on_files:
                width = min(self._letters, LINE_LETTERS)
                self._cues.extend((a, b, "\n".join(lines)) for a, b, lines in cues(event, width))
                self._known_until = event.end
            else:
                lines = textwrap.wrap(plain(event.text), self._letters)
                self._newest, self._newest_at = "\n".join(lines[-2:]), time.monotonic()
        if not self.runs_on_files:
            return self._release(math.inf)
        clock = float(self._clock / self._clock_rate)
        return self._release(max(self._known_until, clock - _HELD_SECONDS))

    def flush(self) -> Array:
        return self._release(math.inf)

    def _words_at(self, seconds: float) -> str:
        if not self.runs_on_files:
            is_recent = time.monotonic() < self._newest_at + _SHOWN_SECONDS
            return self._newest if is_recent else ""
        while self._cues and self._cues[0][1] <= seconds:
            self._cues.popleft()
        return self._cues[0][2] if self._cues and self._cues[0][0] <= seconds else ""

    def _release(self, until: float) -> Array:
        ready = [np.empty((0, *self._spec.shape), self._spec.dtype)]
        while self._frames and (seconds := float(self._made / self._spec.rate)) < until:
            frame = self._frames.popleft()
            self._made += 1
            if words := self._words_at(seconds):
                self._write(frame, words, "bottom", self._spec)
            ready.append(frame[None])
        return np.moveaxis(np.concatenate(ready), 0, -1)
