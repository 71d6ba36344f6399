"""A clip's frames as they are stored, for training and scoring."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import Interpolation

from hopline.errors import HoplineError
from hopline.graph.spec import RGB
from hopline.media.colours import colour_of
from hopline.media.containers import open_container
from hopline.media.pixels import Converter
from hopline.program.value import Array


def decoded_frames(path: Path) -> Iterator[Any]:
    """FFmpeg's own frames, of the first video track."""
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
