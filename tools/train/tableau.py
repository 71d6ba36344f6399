"""Learns a Runge-Kutta tableau for a frozen model: one step, of several stages, from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hopline.models.flow.solvers import SOLVERS, Tableau
from hopline.tools import console
from hopline.tools.train.trainer import Stage

_LATEST_TIME, _PROBE, _TRIALS = 0.85, 0.25, 16

Solver = tuple[Tableau, int]
"""A tableau, and how many steps it takes."""
Trial = Callable[[np.random.Generator, Sequence[Solver]], list[float]]
"""Draws a batch, and gives each solver's loss on it, from the same noise."""


class LearnedTableau(nn.Module):
    """It starts as Euler's rule. Times rise and stay under 0.85, and each row sums to its time.

    A stage may lean from Euler's point towards the straight path to the newest prediction, and go
    on past that, away from the prediction before. Those two and the times each follow a curve of
    two numbers.
    """

    def __init__(self, calls: int) -> None:
        super().__init__()
        self.calls, self.curves = calls, nn.Parameter(torch.zeros(3, 2))

    def forward(self, change: Tensor | float = 0) -> Tableau:
        (bend, reach), leaning, momentum = (self.curves.detach() + change).tolist()
        even = min((self.calls - 1) / self.calls, 0.95 * _LATEST_TIME)
        last = _LATEST_TIME / (1 + (_LATEST_TIME / even - 1) * np.exp(-3 * reach))
        times = [*(last * np.linspace(0, 1, self.calls) ** np.exp(bend)), 1.0]
        rows, ends = [np.zeros(self.calls)], []
        for slope, now, then in zip(np.eye(self.calls), times, times[1:], strict=False):
            ends.append(rows[-1] + (1 - now) * slope)  # the slopes that lead to its prediction
            euler, late = rows[-1] + (then - now) * slope, 2 * then - 1
            row = euler + (leaning[0] + leaning[1] * late) * (then * ends[-1] - euler)
            onward = 0.5 * (momentum[0] + momentum[1] * late) * then
            rows.append(row + onward * (ends[-1] - ends[max(len(ends) - 2, 0)]))
        *stages, weights = (row.round(7).tolist() for row in rows)
        return Tableau(tuple((*row[:n],) for n, row in enumerate(stages)), (*weights,))


def tableau_stage(trial: Trial, tableau: LearnedTableau, steps: int) -> Stage:
    """Gradients through many calls are mostly noise, so slopes come from pairs of trials."""

    def loss(rng: np.random.Generator) -> Tensor:
        change = _PROBE * torch.randn_like(tableau.curves)
        up, down = trial(rng, [(tableau(x), 1) for x in (change, -change)])
        slope = change * (up - down) / (2 * _PROBE**2)
        return (up + down) / 2 + (slope * (tableau.curves - tableau.curves.detach())).sum()

    return Stage("solver", steps, 5e-2, tableau, loss)


def default_solver(trial: Trial, tableau: Tableau, former: str) -> str:
    """A learned tableau is the default only if it beats Euler at as many calls, on fresh clips."""
    solvers = (tableau, 1), (SOLVERS["euler"], len(tableau.weights))
    trials = [trial(np.random.default_rng([n, 1 << 30]), solvers) for n in range(_TRIALS)]
    ours, eulers = np.mean(trials, 0).tolist()
    solver = "learned" if ours < eulers else former.replace("learned", "euler")
    console.say(f"Loss {ours:.4f}, and Euler's {eulers:.4f}. The default is {solver}.")
    return solver
