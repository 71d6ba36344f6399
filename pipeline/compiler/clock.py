"""Where each signal stands in time while one Program is being built."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from hopline.compiler.refusal import NeedsLargerHop
from hopline.program import ops
from hopline.program.length import Length
from hopline.program.program import COUNTER
from hopline.program.value import INT, DType, Shape, Value, constant


class Clock:
    """`window` is the length of a sliding-window model's input."""

    def __init__(self, hop: int, preroll: int, window: int | None = None) -> None:
        self.hop, self.preroll, self.window = hop, preroll, window
        self.counter = ops.placeholder("state", COUNTER, (), INT)
        self.end = ops.placeholder("input", "end", (), INT)
        self.seed = ops.placeholder("input", "seed", (), INT)
        self.updates: dict[Value, Value] = {self.counter: self.counter + 1}
        self.head_start = Fraction(0)  # how many units before the input the earliest signal starts
        self.scope = ""
        self._names = Counter[str]()

    def state_name(self, part: str = "") -> str:
        """The module's path and a count: the same in a step with more or fewer solver calls.

        A `part` is counted by itself, so that adding one renames no state that was saved before.
        """
        scope = f"{self.scope}.{part}" if part else self.scope
        self._names[scope] += 1
        return f"{scope}#{self._names[scope] - 1}"

    def state(self, shape: Shape, dtype: DType) -> Value:
        return ops.placeholder("state", self.state_name(), shape, dtype)


@dataclass(frozen=True)
class Time:
    """Hop k of a signal holds its positions from `k * steps - delay`, `steps` of them.

    Positions outside 0 to `length` may hold anything, NaN included.
    """

    clock: Clock
    axis: int
    rate: Fraction  # steps per unit
    delay: int
    length: Length
    outer: int = 1  # the axis holds this many signals end to end, as in (batch * time)
    blank: int = 0  # leading positions known to be zero: a new history holds them already
    replicated: int = 0  # leading positions still to be filled with the one after them
    mirrored: int = 0  # leading positions still to be filled with the reflection of those after

    def __post_init__(self) -> None:
        if (denominator := (self.rate * self.clock.hop).denominator) > 1:
            raise NeedsLargerHop(denominator)
        early = (-self.delay - self.blank) / self.rate
        self.clock.head_start = max(self.clock.head_start, early)

    def but(self, **changes: Any) -> Time:
        return replace(self, **changes)

    @property
    def steps(self) -> int:
        return int(self.rate * self.clock.hop)

    def require_multiple_of(self, steps: int) -> None:
        if self.steps % steps:
            raise NeedsLargerHop(steps // math.gcd(self.steps, steps))

    def positions(self, back: int = 0) -> Value:
        """Of this hop's steps, and of `back` steps before them."""
        first = -self.clock.preroll * self.steps - self.delay
        return self.clock.counter * self.steps + constant(np.arange(-back, self.steps) + first)

    @property
    def end(self) -> Value:
        end: Value = self.length(self.clock.end)
        return end

    @property
    def least_delay_to_see_end(self) -> int:
        """A trimmed signal ends before the input does, and only a flush tells where."""
        hops = 2**20
        return int(hops * self.steps - self.length(hops * self.clock.hop))
