"""Warping within a frame"""

from __future__ import annotations

from typing import Any

import numpy as np

from hopline.compiler.operation import Operation
from hopline.compiler.refusal import Refusal
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal, align
from hopline.program import ops
from hopline.program.value import INT, Value, cast, constant, reshape

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2


def _in_pixels(grid: Value, size: int, padding_mode: int, align_corners: bool) -> Value:
    """From the grid's -1..1 to pixels."""
    extent, margin = (size - 1, 0.0) if align_corners else (size, 0.5)
    place = (grid + 1) * (extent / 2)
    if padding_mode == _REFLECTION and extent:
        place = place - (place * (0.5 / extent)).map("round") * (2 * extent)
        place = place.map("abs")
    return place - margin


@rule("grid_sampler", "grid_sampler_2d")
def grid_sample(
    op: Operation,
    x: Signal,
    grid: Signal,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Signal:
    if x.ndim != 4 or x.axis or grid.axis or interpolation_mode == _BICUBIC:
        raise Refusal(
            "samples across time, or bicubically",
            "Fold time into the batch axis, and use the bilinear or nearest mode.",
        )
    (image, places), time = align([x, grid])
    # A border of zeros, or of anything that has no weight, lets four corners be read unchecked.
    edge = int(padding_mode == _ZEROS)
    pixels = ops.transpose(image, [0, 2, 3, 1])
    for axis in (1, 2):
        pixels = ops.pad(pixels, axis, edge, edge or int(pixels.shape[axis] == 1))
    batch, height, width, channels = pixels.shape
    index: Any = constant(np.arange(batch).reshape(-1, 1, 1, 1) * (height * width))
    shares = []  # how far each place lies from its top left corner, across and then down
    for part, stride, room in ((0, 1, width), (1, width, height)):
        size = image.shape[3 - part]
        place = _in_pixels(ops.narrow(places, 3, part, 1), size, padding_mode, align_corners)
        place = place.map("round") if interpolation_mode == _NEAREST else place
        place = (place + edge).map("max", 0).map("min", size - 1 + 2 * edge)
        corner = place.map("floor").map("min", room - 2)
        shares.append(place - corner)
        index = cast(corner, INT) * stride + index
    table = reshape(pixels, (pixels.size // channels, channels))
    rows = batch * height * width - width - 1
    index = reshape(index, index.shape[:3])
    # All four corners are read with one index, each from a view of the table that starts later.
    top_left, top_right, bottom_left, bottom_right = (
        ops.take(ops.narrow(table, 0, start, rows), index) for start in (0, 1, width, width + 1)
    )
    top = top_left + (top_right - top_left) * shares[0]
    bottom = bottom_left + (bottom_right - bottom_left) * shares[0]
    return Signal(ops.transpose(top + (bottom - top) * shares[1], [0, 3, 1, 2]), time)
