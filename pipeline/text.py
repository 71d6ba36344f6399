"""Text on an edge of a graph: a step for each character, with no time of its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopline.errors import HoplineError

END_OF_TEXT = "\x03"
"""Says that no more follows for now, so the last phrase is whole. It is ASCII's own mark."""
MOST_WAITING_CHARACTERS = 100_000
"""The most that one stream may hold without having spoken them."""


def text_steps(text: Any) -> NDArray[Any]:
    if not isinstance(text, str):
        raise HoplineError(f"this graph takes text, not {type(text).__name__}.\nPass a str.")
    # NumPy takes a NUL for an empty string, so the words around it would run together.
    return np.array([list(text.replace("\0", " "))], "U1")


def text_in(steps: NDArray[Any]) -> str:
    return "".join(steps[0].tolist())
