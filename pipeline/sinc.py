"""The low-pass filter behind every change of rate."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from hopline.program.value import Array

_KAISER_BETA = 8.0  # about 80 dB of rejection


def polyphase_filters(phases: int, reach: int, quality: int, ratio: Fraction | float) -> Array:
    """Row p gives the signal `p / phases` after tap `reach - 1`, from `2 * reach` input steps.

    `ratio` is the new rate over the old, and `quality` the filter's half-width at the lower rate.
    """
    scale = float(min(ratio, 1))
    time = (np.arange(1 - reach, reach + 1) - np.arange(phases)[:, None] / phases) * scale
    inside = np.maximum(1 - (time / quality) ** 2, 0)
    # Most of the transition lies under the lower rate's limit, so that little folds back.
    filters = np.sinc((1 - 2 / quality) * time) * np.i0(_KAISER_BETA * inside**0.5) * (inside > 0)
    normalised: Array = (filters / filters.sum(1, keepdims=True)).astype(np.float32)
    return normalised
