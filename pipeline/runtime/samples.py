"""Takes audio as callers have it, and refuses what would be misread."""

from __future__ import annotations

from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.graph.spec import MOST_CHANNELS
from hopline.program.value import Array

_LOUDEST = 64.0  # 36 dB over full scale


def as_channels_first(samples: Any, channels: int | None) -> Array:
    """Float32 (channels, n). 16-bit and 32-bit integers are scaled to -1..1."""
    array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if array.dtype != np.float32:
        if array.dtype in (np.int16, np.int32):
            array = array / (np.iinfo(array.dtype).max + 1)
        elif array.dtype.kind != "f":
            raise HoplineError(
                f"cannot take samples of {array.dtype}.\nPass floats in -1..1, or int16."
            )
        array = array.astype(np.float32)
    shape = array.shape
    array = array[None] if array.ndim == 1 else array
    if array.ndim == 2:
        if channels is None:  # few rows are channels, but not if the columns are fewer still
            transposed = len(array) > MOST_CHANNELS or (len(array) > 8 and shape[-1] <= 2)
            if not transposed:
                return array
        elif len(array) == channels:
            return array
        else:
            transposed = len(shape) == 2 and shape[1] == channels
        if transposed:
            raise HoplineError(
                f"samples of shape {shape} look like (n, channels).\nPass samples.T."
            )
    raise HoplineError(f"samples have shape {shape}.\nPass ({channels or 'channels'}, n).")


def screened(array: Array, refuse_loud: bool) -> tuple[Array, int]:
    """With NaN and infinity as zeros, and how many there were."""
    if not array.size or np.abs(array).max() <= _LOUDEST:
        return array, 0
    finite = np.isfinite(array)
    array = np.where(finite, array, np.float32(0))
    if refuse_loud and (peak := np.abs(array).max()) > _LOUDEST:
        raise HoplineError(
            f"samples reach {peak:.0f}, but full scale is 1.\n"
            "If they are on the 16-bit scale, divide them by 32768."
        )
    return array, int(finite.size - finite.sum())
