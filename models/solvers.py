"""Explicit Runge-Kutta solvers for a flow from time 0 to time 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Tableau:
    """A Butcher tableau. Row i weighs the slopes before stage i, and sums to that stage's time."""

    rows: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]

    def call_times(self, steps: int) -> tuple[float, ...]:
        return tuple((step + sum(row)) / steps for step in range(steps) for row in self.rows)


SOLVERS = {
    "euler": Tableau(rows=((),), weights=(1.0,)),
    "midpoint": Tableau(rows=((), (0.5,)), weights=(0.0, 1.0)),
}


def solve(
    velocity: Callable[[Tensor, float], Tensor], start: Tensor, tableau: Tableau, steps: int
) -> Tensor:
    def advance(point: Tensor, weights: tuple[float, ...], slopes: list[Tensor]) -> Tensor:
        for weight, slope in zip(weights, slopes, strict=True):
            if weight:
                point = point + slope * (weight / steps)
        return point

    point, times = start, iter(tableau.call_times(steps))
    for _ in range(steps):
        slopes: list[Tensor] = []
        for row in tableau.rows:
            slopes.append(velocity(advance(point, row, slopes), next(times)))
        point = advance(point, tableau.weights, slopes)
    return point
