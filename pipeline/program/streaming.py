"""A Program with what a runner must know to stream through it."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from hopline.program.length import UNKNOWN_END, Length
from hopline.program.program import Program
from hopline.program.value import DType, Shape
from hopline.program.weight_recipe import WeightRecipe


@dataclass(frozen=True)
class Port:
    """One hop of an input or output. Complex steps are pairs of floats in the Program."""

    shape: Shape
    dtype: DType
    axis: int | None  # of time; None for a static input
    delay: int = 0
    length: Length = field(default_factory=Length)
    is_final: bool = False
    """Each step is the result for the signal so far, so only the last is the offline one."""

    @property
    def steps(self) -> int:
        return 0 if self.axis is None else self.shape[self.axis]


@dataclass(frozen=True)
class Limit:
    """A stream must stop before `length` passes `steps`: the model's table of positions ends."""

    length: Length
    steps: int
    source: str


class AddedDelay(NamedTuple):
    """How much of a signal's delay one place in the model adds."""

    source: str
    units: Fraction


@dataclass(frozen=True)
class Mark:
    """A named signal inside a Program, such as a node's output in a fused region."""

    steps: int
    delay: int
    multiply_adds: int  # that it needs, beyond those of the marks before it
    added_delays: tuple[AddedDelay, ...] = ()  # all the way from the Program's input


@dataclass(frozen=True, eq=False)
class StreamingProgram:
    """A Program, and where its inputs and outputs stand in time.

    Hops and lengths count *units*. A unit is the shortest time that is a whole number of steps of
    every input. With one input, it is one step.
    """

    program: Program
    hop: int  # in units
    smallest_hop: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    preroll: int  # hops to run before any input, for signals that padding starts early
    limits: tuple[Limit, ...] = ()
    controls: dict[str, float] = field(default_factory=dict)  # each with its value when traced
    marks: dict[str, Mark] = field(default_factory=dict)
    weights: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """By module, a short record of the model's weights, by which saved state is recognised."""
    as_version_1: bool | None = None
    """Whether its delay and state are those that version 1 of saved state expects.

    None if a correction has never changed them for this model.
    """
    recipe: WeightRecipe | None = None
    """For a graph's region: how other weights can be put into the Program."""

    @property
    def hops_before_output(self) -> int:
        """How many hops must run before every output has reached the signal's start."""
        return self.preroll + max(-(-port.delay // port.steps) for port in self.outputs)

    @property
    def steady_inputs(self) -> dict[str, float]:
        """The inputs that are no signals, while the signal goes on and no parameter moves."""
        return {"end": UNKNOWN_END, **self.controls}

    @property
    def is_stateless(self) -> bool:
        """Whether a part of a hop can run by itself, so that nothing waits for the rest."""
        lags = any(port.delay for port in self.outputs)
        return self.smallest_hop == 1 and not self.program.state and not lags


def input_name(index: int) -> str:
    return f"input{index}"


def output_name(index: int) -> str:
    return f"output{index}"
