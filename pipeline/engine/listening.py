"""How an engine shows one of its edges to a tap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol

from hopline.graph.spec import Spec
from hopline.program.value import Array


class Reader(Protocol):
    """Takes the steps of an edge, as a stage's queue does."""

    def put(self, steps: Array) -> None: ...


class Listener(Protocol):
    """Hears all that passes along one edge. `hopline.Tap` is one."""

    @property
    def node(self) -> str:
        """Its edge, by the name that the plan's `taps` has for it."""

    def open(self, spec: Spec) -> None: ...

    def put(self, steps: Array) -> None:
        """The array is only lent, so it must be copied to be kept."""

    def close(self) -> None:
        """Called once, when the signal has ended or its feed is closed."""


class Duration:
    """Adds up how long the signal on an edge has lasted."""

    def __init__(self, spec: Spec) -> None:
        self.steps, self._rate = 0, spec.rate

    @property
    def seconds(self) -> Fraction:
        return self.steps / self._rate

    def put(self, steps: Array) -> None:
        self.steps += steps.shape[-1]


class Trimmed:
    """Ends a signal where the longest input has ended, as the graph's outputs do.

    What lies beyond that comes from the zeros that fill up the last frames.
    """

    def __init__(self, reader: Reader, spec: Spec, inputs: Sequence[Duration]) -> None:
        self._reader, self._rate, self._inputs, self._given = reader, spec.rate, inputs, 0
        self.is_ending = False
        """Until then nothing is cut, since an edge may run ahead of the input."""

    def put(self, steps: Array) -> None:
        if self.is_ending:
            length = math.ceil(max(each.seconds for each in self._inputs) * self._rate)
            steps = steps[..., : max(length - self._given, 0)]
        self._given += steps.shape[-1]
        self._reader.put(steps)
