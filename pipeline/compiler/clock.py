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
from hopline.program.streaming import Limit
from hopline.program.value import INT, DType, Shape, Value, constant


class Clock:
    """What all the signals of one Program share: the hop, the count of hops, and the state.

    Padding makes a signal start before the input does. The Program then runs `preroll` hops on
    nothing before the first real one, to compute those steps.
    """

    def __init__(self, hop: int, preroll: int, window: int | None = None) -> None:
        self.hop = hop
        """In units."""
        self.preroll = preroll
        self.window = window
        """The length of a sliding-window model's input. None for any other model."""
        self.counter = ops.placeholder("state", COUNTER, (), INT)
        self.end = ops.placeholder("input", "end", (), INT)
        """The input's length in units. It is known only after a flush."""
        self.seed = ops.placeholder("input", "seed", (), INT)
        self.updates: dict[Value, Value] = {self.counter: self.counter + 1}
        """For each state, its value at the next hop."""
        self.limits: list[Limit] = []
        self.last_steps: list[Time] = []
        """The times of the signals whose last step a head reads."""
        self.head_start = Fraction(0)
        """How many units before the input the earliest signal starts."""
        self.scope = ""
        """The path of the module whose call is being lowered."""
        self.source = ""
        """The file and line of that call."""
        self._names = Counter[str]()

    def state_name(self, part: str = "") -> str:
        """The module's path and a count. Saved state is stored under these names.

        Each module counts by itself, so a name does not change with the number of solver calls.
        So does a `part`, so that a rule can add state without renaming what was saved before.
        """
        scope = f"{self.scope}.{part}" if part else self.scope
        self._names[scope] += 1
        return f"{scope}#{self._names[scope] - 1}"

    def state(self, shape: Shape, dtype: DType) -> Value:
        return ops.placeholder("state", self.state_name(), shape, dtype)

    def limit(self, time: Time, steps: int) -> None:
        """The stream must stop before a signal with this time is longer than `steps`."""
        self.limits.append(Limit(time.length, steps, self.source))


@dataclass(frozen=True)
class Time:
    """Which part of the offline tensor a signal holds at each hop.

    A position is an index along the offline tensor's time axis. Hop k holds `steps` positions, from
    `k * steps - delay` on. Those outside 0 to `length` may hold anything, NaN included.
    """

    clock: Clock
    axis: int
    rate: Fraction  # steps per unit
    delay: int
    length: Length
    outer: int = 1
    """The axis holds this many signals end to end, as after a reshape to (batch * time)."""
    blank: int = 0
    """The first positions that are known to be zero. They need no preroll, as state is zeros."""
    replicated: int = 0
    """The first positions that are still to be filled with copies of the one after them."""
    mirrored: int = 0
    """The first positions that are still to be filled with the reflection of those after them."""
    mirrors_edge: bool = False
    """Whether that reflection repeats the signal's first step, as NumPy's symmetric mode does."""

    def __post_init__(self) -> None:
        if self.clock.hop % self.rate.denominator:
            raise NeedsLargerHop((self.rate * self.clock.hop).denominator)
        if (early := -self.delay - self.blank) > 0:
            self.clock.head_start = max(self.clock.head_start, early / self.rate)

    def but(self, **changes: Any) -> Time:
        return replace(self, **changes)

    @property
    def steps(self) -> int:
        """In one hop."""
        return self.rate.numerator * self.clock.hop // self.rate.denominator

    def require_multiple_of(self, steps: int) -> None:
        if self.steps % steps:
            raise NeedsLargerHop(steps // math.gcd(self.steps, steps))

    def positions(self, back: int = 0) -> Value:
        """The positions of this hop's steps, and of `back` steps before them."""
        first = -self.clock.preroll * self.steps - self.delay
        return self.clock.counter * self.steps + constant(np.arange(-back, self.steps) + first)

    @property
    def end(self) -> Value:
        """The first position past the signal's end."""
        end: Value = self.length(self.clock.end)
        return end

    @property
    def least_delay_to_see_end(self) -> int:
        """A trimmed signal ends before the input does, and only a flush tells where.

        With this much delay, we know of each step whether it is inside the signal.
        """
        hops = 2**20  # any long input shows by how much the signal is shorter
        return int(hops * self.steps - self.length(hops * self.clock.hop))
