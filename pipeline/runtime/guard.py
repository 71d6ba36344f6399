"""Finds the NaN and infinity that a model makes, before they reach anything after it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hopline.errors import HoplineWarning
from hopline.program.value import Array

LOUDEST = 64.0  # 36 dB over full scale. Louder input is surely on another scale
_SMALL = 8192  # values: BLAS would share out more over threads
_RUNAWAY = 1e18  # its square overflows


def peak_bound(values: Array) -> float:
    """At least the largest magnitude, and NaN if any is. It is cheap for a hop."""
    if values.size <= _SMALL:
        return math.sqrt(np.vdot(values, values).real)
    if values.dtype.kind == "f":  # `abs` would make a copy
        return max(float(values.max()), -float(values.min()))
    return float(np.abs(values).max())


def non_finite_rows(block: Array) -> list[int]:
    """The rows that hold NaN or infinity. It is cheap if none does."""
    if block.dtype.kind not in "fc" or peak_bound(block) < math.inf:
        return []
    return [row for row, steps in enumerate(block) if not np.isfinite(steps).all()]


def has_run_away(state: Iterable[Array]) -> bool:
    """Whether any value is non-finite, or so large that it soon will be."""
    return any(x.dtype.kind in "fc" and x.size and not abs(x).max() < _RUNAWAY for x in state)


@dataclass(frozen=True)
class Guard:
    """Screens the outputs of one stage."""

    subject: str
    """What the warning blames, such as "node 'flow'"."""
    is_audio: Sequence[bool]
    """For each output. Others may be infinite, as the logarithm of silence is."""

    def sanitised(self, output: int, steps: Array, warn: bool) -> tuple[Array, int]:
        """With zeros for the bad values, and how many there were."""
        if steps.dtype.kind not in "fc" or peak_bound(steps) < math.inf:
            return steps, 0
        bad = ~np.isfinite(steps) if self.is_audio[output] else np.isnan(steps)
        if (count := int(bad.sum())) and warn:
            self.warn()
        return np.where(bad, steps.dtype.type(0), steps), count

    def warn(self) -> None:
        message = f"{self.subject} gave NaN or infinity, taken as zeros. Non-finite state is reset"
        warnings.warn(message, HoplineWarning, stacklevel=2)
