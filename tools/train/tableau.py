"""Learns a Runge-Kutta tableau for a frozen model: one step, of several stages, from 0 to 1."""

from __future__ import annotations

import statistics

import numpy as np
import torch
from torch import nn

from hopline.models.flow.solvers import SOLVERS, Schedule, Tableau
from hopline.tools.train.flow_stages import FlowLosses
from hopline.tools.train.trainer import Stage

_LATEST_TIME, _LEAST_WEIGHT = 0.85, 0.05
_TRIALS = 24


class LearnedTableau(nn.Module):
    """It starts as Euler's rule. Times rise and stay under 0.85; no weight falls under 0.05."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        last = min((calls - 1) / calls, _LATEST_TIME - 0.01)
        gaps = torch.tensor([last / (calls - 1)] * (calls - 1) + [_LATEST_TIME - last])
        self.gaps = nn.Parameter(gaps.log() / 4)
        # Held as changes to Euler's rule at the learned times, which leaves none of the noise.
        self.changes = nn.Parameter(torch.zeros(calls, calls))

    def forward(self) -> Tableau:
        gaps = (4 * self.gaps).softmax(0)[:-1] * _LATEST_TIME
        gaps = torch.cat([gaps, 1 - gaps.sum(0, keepdim=True)])
        changes = [0.3 * row[: count + 1] for count, row in enumerate(self.changes)]
        *rows, weights = (gaps[: len(change)] + change - change.mean() for change in changes)
        spare = (weights - _LEAST_WEIGHT).clamp(min=0)
        weights = _LEAST_WEIGHT + spare * (1 - _LEAST_WEIGHT * len(spare)) / spare.sum()
        return Tableau(((), *(tuple(row) for row in rows)), tuple(weights))

    def as_numbers(self) -> Tableau:
        with torch.no_grad():
            found = self()
        rows = tuple(tuple(map(float, row)) for row in found.rows)
        return Tableau(rows, tuple(map(float, found.weights)))


def tableau_stage(losses: FlowLosses, tableau: LearnedTableau, steps: int) -> Stage:
    losses.model.eval().requires_grad_(False)
    skip = losses.model.config.skip
    return Stage(
        "solver", steps, 1e-2, tableau, lambda rng: losses.solved(rng, Schedule(tableau(), 1, skip))
    )


def against_euler(losses: FlowLosses, tableau: Tableau) -> tuple[float, float]:
    """Its mean loss and Euler's at as many calls, on the same fresh examples."""

    def trial(schedule: Schedule, number: int) -> float:
        torch.manual_seed(number)
        with torch.no_grad():
            return float(losses.solved(np.random.default_rng([number, 1 << 30]), schedule))

    skip = losses.model.config.skip
    plans = Schedule(tableau, 1, skip), Schedule(SOLVERS["euler"], len(tableau.weights), skip)
    ours, eulers = (statistics.fmean(trial(plan, n) for n in range(_TRIALS)) for plan in plans)
    return ours, eulers
