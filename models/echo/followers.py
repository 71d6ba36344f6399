"""Small recursions that follow a value from frame to frame. All take (batch, frames, ...)."""

from __future__ import annotations

import torch
from torch import Tensor

import hopline


def smoothed(values: Tensor, memory: float) -> Tensor:
    """A running mean, which keeps the share `memory` of itself in each frame."""

    def step(mean: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        mean = value + memory * (mean - value)
        return mean, mean

    means: Tensor = hopline.scan(step, _first_state(values, 0), values, time_axis=1)
    return means


def held(powers: Tensor, memory: float) -> Tensor:
    """Rises at once, and falls by `memory` in each frame."""

    def step(peak: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        peak = torch.maximum(memory * peak, value)
        return peak, peak

    peaks: Tensor = hopline.scan(step, _first_state(powers, 0), powers, time_axis=1)
    return peaks


def low_level(bels: Tensor, weights: Tensor, rise: float, start: float) -> Tensor:
    """Follows the lows of a level: it falls quickly, and rises by at most `rise` in a frame."""

    def step(low: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        value, weight = frame
        low = low + weight * (0.2 * (value - low)).clamp(max=rise)
        return low, low

    lows: Tensor = hopline.scan(step, _first_state(bels, start), (bels, weights), time_axis=1)
    return lows


def total_since(values: Tensor, resets: Tensor) -> Tensor:
    """A running sum, which goes back to zero wherever `resets` is one."""

    def step(total: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        value, reset = frame
        total = (total + value) * (1 - reset)
        return total, total

    totals: Tensor = hopline.scan(step, _first_state(values, 0), (values, resets), time_axis=1)
    return totals


def _first_state(values: Tensor, fill: float) -> Tensor:
    return values.new_full((len(values), *values.shape[2:]), fill)
