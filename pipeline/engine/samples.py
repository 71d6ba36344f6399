"""Takes audio, features and frames as callers have it, and refuses what would be misread."""

from __future__ import annotations

from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.graph.spec import MOST_CHANNELS, Spec
from hopline.program.value import Array
from hopline.runtime.guard import peak_bound

LOUDEST = 64.0  # 36 dB over full scale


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
    if array.dtype.kind != "f" or peak_bound(array) <= LOUDEST:
        return array, 0
    finite = np.isfinite(array)
    array = np.where(finite, array, np.float32(0))
    if refuse_loud and (peak := np.abs(array).max()) > LOUDEST:
        raise HoplineError(
            f"samples reach {peak:.0f}, but full scale is 1.\n"
            "If they are on the 16-bit scale, divide them by 32768."
        )
    return array, int(finite.size - finite.sum())


def as_frames(frames: Any, spec: Spec | None) -> Array:
    """(3, height, width, n), from RGB of (n, height, width, 3) or a single (height, width, 3)."""
    array = np.asarray(frames)
    size = spec.shape[1:] if spec else array.shape[-3:-1]
    if array.dtype != np.uint8 or array.ndim not in (3, 4) or array.shape[-3:] != (*size, 3):
        sides = "{}, {}".format(*size) if spec else "height, width"
        raise HoplineError(
            f"frames are {array.dtype} of shape {array.shape}.\nPass uint8 RGB of (n, {sides}, 3)."
        )
    return array.reshape(-1, *size, 3).transpose(3, 1, 2, 0)


def as_features(features: Any, spec: Spec, check_only: bool = False) -> Array:
    """Features or tokens, as (channels, values, n). One channel may come as (values, n)."""
    array = np.asarray(features.detach().cpu() if hasattr(features, "detach") else features)
    shape, array = array.shape, array[None] if array.ndim == 2 else array
    sort = "integers" if spec.kind == "tokens" else "floats"
    if array.shape[:-1] != spec.shape or array.dtype.kind not in ("iu" if spec.codebooks else "f"):
        fix = "Swap its last two axes." if shape[-1:] == spec.shape[1:] else ""
        raise HoplineError(
            f"{spec.kind} are {array.dtype} of shape {shape}, not {sort} of "
            f"({spec.shape[0]}, {spec.shape[1]}, frames).\n{fix or 'Make them as the graph does.'}"
        )
    if (
        spec.codebooks
        and array.size
        and not -1 <= array.min() <= array.max() < 2**spec.codebooks.bits
    ):
        raise HoplineError(
            f"a token is out of range.\nKeep them from -1 to {2**spec.codebooks.bits - 1}."
        )
    return array if check_only else array.astype(spec.dtype, copy=False)


def is_flat(given: Any, spec: Spec) -> bool:
    """Whether it came without a channel axis. Frames always have one, and do not count."""
    return spec.kind == "video" or np.ndim(given) == len(spec.shape)


def as_steps(given: Any, spec: Spec) -> Array:
    if spec.kind == "audio":
        return as_channels_first(given, spec.channels)
    return as_frames(given, spec) if spec.kind == "video" else as_features(given, spec)
