"""Nodes that work on frames."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hopline.program.value import Array


def each_frame(change: Callable[[Array], Array], chunk: Array) -> Array:
    """Frames stay one after another in memory, though time is the last axis."""
    return np.moveaxis(np.stack([change(frame) for frame in np.moveaxis(chunk, -1, 0)]), 0, -1)
