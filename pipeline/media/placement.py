"""Turns, pads and centres a frame's pixels, whatever their colour and depth."""

from __future__ import annotations

from typing import Any

import numpy as np

from hopline.program.value import Array

UNTURNED = (1, 0, 0, 1)  # as `display_matrix` gives it


def display_matrix(frame: Any) -> tuple[int, ...]:
    """The signs of the four entries that turn and mirror the picture."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UNTURNED
    entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    return tuple(np.rint(entries / max(abs(entries).max(), 1)).astype(int).tolist())


def upright(pixels: Array, matrix: tuple[int, ...]) -> Array:
    """As a player would show it. `matrix` is what `display_matrix` gave."""
    a, b, c, d = matrix
    if a:
        return pixels[..., :: d or 1, ::a]
    return pixels.swapaxes(-2, -1)[..., :: b or 1, :: c or 1]


def padded_to_multiple(pixels: Array, across: int, down: int) -> Array:
    """With its last row and column repeated, until the sides divide by these."""
    spare = [(0, -pixels.shape[-2] % down), (0, -pixels.shape[-1] % across)]
    if spare == [(0, 0)] * 2:
        return pixels
    return np.pad(pixels, [(0, 0)] * (pixels.ndim - 2) + spare, "edge")


def centred(inner: Array, size: tuple[int, int], background: Any) -> Array:
    """In the middle of a frame of that size. Even margins keep subsampled chroma whole."""
    height, width = inner.shape[-2:]
    x, y = (size[0] - width) // 4 * 2, (size[1] - height) // 4 * 2
    whole = np.empty((*inner.shape[:-2], *size[::-1]), inner.dtype)
    whole[:] = background
    whole[..., y : y + height, x : x + width] = inner
    return whole
