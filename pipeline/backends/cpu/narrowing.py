"""Stores large weights in fewer bits, since reading them is most of what a live hop costs."""

from __future__ import annotations

import numpy as np

from hopline.program.value import Array, Value

_LEAST_VALUES = 4096  # smaller ones stay in cache, and are often filters that must be exact


def narrowed(weight: Value, summed: tuple[int, ...], form: str) -> tuple[Value, Array | None]:
    """The weight to multiply by, and the factor for each output that restores its scale."""
    if form == "fp32" or not weight.is_constant or weight.size < _LEAST_VALUES:
        return weight, None
    array = weight.array
    peak = np.abs(array).max(summed, keepdims=True)
    if not np.isfinite(peak).all() or array.min() == array.max():
        return weight, None
    scale = np.where(peak > 0, peak / np.float32(127), np.float32(1))
    stored = (
        np.rint(array / scale).astype(np.int8)
        if form == "int8"
        else (array / scale).astype(np.float16)
    )
    return Value("constant", (), weight.shape, stored.dtype, {"array": stored}), scale
