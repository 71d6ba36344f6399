"""Explicit Runge-Kutta solvers for a flow that ends at time 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

_END = 1 - 1e-6

Prediction = Literal["velocity", "end"]
"""What a network gives: the flow's velocity, or where the straight path through a point ends."""


@dataclass(frozen=True)
class Tableau:
    """A Butcher tableau. Row i weighs the slopes before stage i, and sums to that stage's time."""

    rows: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]

    def __post_init__(self) -> None:
        if [len(row) for row in self.rows] != list(range(len(self.weights))):
            raise ValueError("give a row for each weight: first [], then each one entry longer")
        if abs(sum(self.weights) - 1) > 1e-3:
            raise ValueError("its weights must sum to 1")
        if not all(0 <= sum(row) <= 1 + 1e-6 for row in self.rows):
            raise ValueError("each row must sum to a time from 0 to 1")

    @staticmethod
    def from_json(fields: dict[str, Any] | None) -> Tableau | None:
        if not fields:
            return None
        return Tableau(tuple(map(tuple, fields["rows"])), tuple(fields["weights"]))


SOLVERS = {
    "euler": Tableau(rows=((),), weights=(1.0,)),
    "midpoint": Tableau(rows=((), (0.5,)), weights=(0.0, 1.0)),
    "heun": Tableau(rows=((), (1.0,)), weights=(0.5, 0.5)),
}


@dataclass(frozen=True)
class Schedule:
    """Equal steps of one tableau. With `skip`, the start point counts as being at that time."""

    tableau: Tableau
    steps: int
    skip: float = 0.0
    temperature: float = 1.0
    """Scales the noise that the flow starts from."""

    @property
    def call_times(self) -> tuple[float, ...]:
        return tuple(
            self.skip + (1 - self.skip) * (step + sum(row)) / self.steps
            for step in range(self.steps)
            for row in self.tableau.rows
        )


def solve(
    predict: Callable[[Tensor, float], Tensor],
    start: Tensor,
    plan: Schedule,
    predicts: Prediction = "end",
) -> Tensor:
    """The point at time 1. `predict` takes a point on the path, and its time."""
    size = (1 - plan.skip) / plan.steps

    def advance(point: Tensor, weights: Sequence[float], slopes: list[Tensor]) -> Tensor:
        for weight, slope in zip(weights, slopes, strict=True):
            if weight:
                point = point + slope * (weight * size)
        return point

    point, times = start, iter(plan.call_times)
    for _ in range(plan.steps):
        slopes: list[Tensor] = []
        for row in plan.tableau.rows:
            stage, time = advance(point, row, slopes), next(times)
            prediction = predict(stage, time)
            if predicts == "velocity":
                slopes.append(prediction)
            elif time < _END:
                slopes.append((prediction - stage) * (1 / (1 - time)))
            else:  # no path is left to give a slope, so it is taken from the step's start
                slopes.append((prediction - point) * (1 / size))
        point = advance(point, plan.tableau.weights, slopes)
    return point
