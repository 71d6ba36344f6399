"""Picks a token from each row of logits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hopline.errors import HoplineError, RunError
from hopline.program.value import Array


def require_whole(name: str, number: Any, least: int, most: float = math.inf) -> None:
    is_whole = isinstance(number, int | np.integer) and not isinstance(number, bool)
    if not is_whole or not least <= number <= most:
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise HoplineError(f"{name} cannot be {number!r}.\nGive a whole number {allowed}.")


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.integer | np.floating)


class Sampler:
    """Applies the temperature, then top-k, then top-p, in the order that transformers does."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise HoplineError(f"temperature cannot be {temperature!r}.\nGive 0, or more.")
        if top_p is not None and (not _is_number(top_p) or not 0 < top_p <= 1):
            raise HoplineError(f"top_p cannot be {top_p!r}.\nGive more than 0, and at most 1.")
        if top_k is not None:
            require_whole("top_k", top_k, 1)
        if seed is not None:
            require_whole("seed", seed, 0)
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._rng = np.random.default_rng(seed)

    def pick(self, logits: Array) -> Array:
        """From (codebooks, vocabulary) to (codebooks,)."""
        best: Array = logits.argmax(-1)  # which finds a NaN too
        if not np.isfinite(logits[np.arange(len(logits)), best]).all():
            raise RunError(
                "the logits hold NaN or infinity, or rule out every token.\n"
                "Check the model's weights, its context, and what `edit` does."
            )
        return np.array([self._draw(row) for row in logits]) if self._temperature else best

    def _draw(self, logits: Array) -> int:
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(float) - logits.max()) / self._temperature)
        if self._top_p and self._top_p < 1:
            falling = np.sort(weights)[::-1]
            sums = falling.cumsum()
            weights[weights < falling[sums.searchsorted(self._top_p * sums[-1])]] = 0
        return int(self._rng.choice(tokens, p=weights / weights.sum()))
