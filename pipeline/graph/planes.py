"""A frame's luma and chroma, in either of the two forms that video takes.

A frame is (3, height, width), unless its spec is `in_planes`. Then it is (1, height * 3 / 2, width)
and holds 4:2:0 as codecs and cameras do: all of Y, then Cb and Cr at half the width and height.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hopline.graph.spec import Spec
from hopline.program.value import Array


def split(frames: Any, spec: Spec) -> tuple[Any, Any]:
    """Views of (1, height, width, ...) and (2, rows, columns, ...), of an array or a tensor.

    It takes a chunk or a single frame. Of RGB, the parts are red, and green with blue.
    """
    if not spec.in_planes:
        return frames[:1], frames[1:]
    width, height = spec.size
    chroma = frames[0, height:].reshape(2, height // 2, width // 2, *frames.shape[3:])
    return frames[:, :height], chroma


def joined(luma: Any, chroma: Any, spec: Spec) -> Any:
    """The inverse of `split`."""
    axis = 1 if spec.in_planes else 0
    if spec.in_planes:
        chroma = chroma.reshape(1, luma.shape[1] // 2, *luma.shape[2:])
    if isinstance(luma, np.ndarray):
        return np.concatenate([luma, chroma], axis)
    import torch

    return torch.cat([luma, chroma], axis)


def empty(spec: Spec, steps: int) -> Array:
    """A chunk to write into through `split`. Its frames lie one after another in memory."""
    return np.moveaxis(np.empty((steps, *spec.shape), spec.dtype), 0, -1)


def filled(spec: Spec, steps: int, pixel: Array) -> Array:
    """A chunk of one colour, which is given as (3, 1, 1)."""
    luma, chroma = split(frames := empty(spec, steps), spec)
    luma[...], chroma[...] = pixel[:1, ..., None], pixel[1:, ..., None]
    return frames


def scales(spec: Spec) -> tuple[int, int]:
    """For luma and for chroma, how many pixels across and down share a sample."""
    return 1, 2 if spec.in_planes else 1
