"""Learns a Runge-Kutta tableau for a frozen model: one step, of several stages, from 0 to 1."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from hopline.models.flow.solvers import SOLVERS, Tableau
from hopline.tools.train.flow_stages import FlowLosses
from hopline.tools.train.trainer import Stage

_LATEST_TIME, _PROBE, _TRIALS = 0.85, 0.25, 16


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


def tableau_stage(losses: FlowLosses, tableau: LearnedTableau, steps: int) -> Stage:
    """Gradients through many calls are mostly noise, so slopes come from pairs of trials."""
    schedule_of = losses.model.eval().config.schedule_of

    def loss(rng: np.random.Generator) -> Tensor:
        change = _PROBE * torch.randn_like(tableau.curves)
        up, down = losses.trial(rng, [schedule_of(tableau(x), 1) for x in (change, -change)])
        slope = change * (up - down) / (2 * _PROBE**2)
        return (up + down) / 2 + (slope * (tableau.curves - tableau.curves.detach())).sum()

    return Stage("solver", steps, 5e-2, tableau, loss)


def against_euler(losses: FlowLosses, tableau: Tableau) -> tuple[float, float]:
    """Its mean loss and Euler's at as many calls, on the same fresh examples."""
    schedule_of = losses.model.config.schedule_of
    plans = schedule_of(tableau, 1), schedule_of(SOLVERS["euler"], len(tableau.weights))
    trials = [losses.trial(np.random.default_rng([n, 1 << 30]), plans) for n in range(_TRIALS)]
    ours, eulers = np.mean(trials, 0).tolist()
    return ours, eulers
