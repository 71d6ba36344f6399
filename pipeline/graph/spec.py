"""What an edge carries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.units import hertz, sample_rate

MOST_CHANNELS = 64


@dataclass(frozen=True)
class Spec:
    """A chunk on the edge has shape `(*shape, steps)`. `shape[0]` counts channels."""

    kind: str
    """audio, spectrum or features."""
    rate: Fraction
    """Steps a second."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    delay: int = 0
    """Steps of look-ahead since the graph's input. The planner fills it in."""
    framing: tuple[int, int] | None = None
    """The window and hop, in samples, that made these frames."""

    @staticmethod
    def audio(rate: Any, channels: int) -> Spec:
        if not isinstance(channels, int | np.integer) or not 1 <= channels <= MOST_CHANNELS:
            raise HoplineError(f"cannot take {channels} channels.\nGive 1 to {MOST_CHANNELS}.")
        try:
            return Spec("audio", Fraction(sample_rate(rate)), (int(channels),))
        except ValueError as error:
            raise HoplineError(f"{error}.") from None

    @property
    def channels(self) -> int:
        return self.shape[0]

    def but(self, **changes: Any) -> Spec:
        """A copy with some fields changed."""
        return replace(self, **changes)

    def __str__(self) -> str:
        return f"{self.kind} {'×'.join(map(str, self.shape))} at {hertz(self.rate)}"


def unit_rate(specs: Sequence[Spec]) -> Fraction:
    """Units a second: the fastest rate of which every input's is a multiple."""
    numerators, denominators = zip(*(spec.rate.as_integer_ratio() for spec in specs), strict=True)
    return Fraction(math.gcd(*numerators), math.lcm(*denominators))
