"""What every task's model does: prepare, solve the flow, and return to a plain spectrum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.flow.generator import Generator
from hopline.models.flow.solvers import Schedule
from hopline.models.flow.tasks import BINS, EXPONENT, TASKS, FlowConfig
from hopline.models.spectral import compress


@dataclass(frozen=True)
class Given:
    """What the flow is conditioned on. Spectra are divided by `level`, then compressed."""

    observed: Tensor
    estimate: Tensor
    level: Tensor
    hidden: Any = None


def running_level(energy: Tensor, frames_in_16_ms: float = 1) -> Tensor:
    """An amplitude that rises at once and falls over seconds, so any input level looks alike."""
    fall = 0.005 / frames_in_16_ms

    def step(level: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        level = torch.maximum(now, (1 - fall) * level + fall * now)
        return level, level

    amplitude = (energy.mean(-1, keepdim=True) + 1e-12).sqrt()
    level: Tensor = hopline.scan(step, amplitude.new_zeros(len(energy), 1), amplitude, 1)
    return level


def above_average(energy: Tensor, level: Tensor, stride: int) -> Tensor:
    """Each bin's log power over its recent mean, which shows speech over any steady noise."""

    def step(
        state: tuple[Tensor, Tensor], frame: tuple[Tensor, Tensor]
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        (mean, count), (log_power, weight) = state, frame
        count = (1 - 0.015 / stride) * count + weight
        mean = mean + (log_power - mean) * (weight / count)
        return (mean, count), log_power - mean

    loudness = energy.mean(-1, keepdim=True)
    # Silence carries almost no weight, so sound that follows it starts a fresh mean.
    weight = loudness / (loudness + 1e-8) + 1e-6
    log_power = (energy + 1e-6 * level.square()).log()
    start = (energy.new_zeros(len(energy), energy.shape[-1]), energy.new_zeros(len(energy), 1))
    excess: Tensor = hopline.scan(step, start, (log_power, weight), 1)
    return 0.25 * excess


def earlier(frames: Tensor, count: int = 1) -> Tensor:
    """For each frame, the one that lies `count` before it. Before the first, zeros."""
    return F.pad(frames, (0, 0, count, -count))


def previous_frame(spectrum: Tensor, count: int = 1) -> Tensor:
    """The frame half a window back, turned by the phase that a steady tone gains in that time.

    That is a half turn in odd bins and none in even ones, so a sign is enough.
    """
    sign = 1 - 2 * (torch.arange(spectrum.shape[-1], device=spectrum.device) % 2)
    return earlier(spectrum, count) * sign.float()


def time_features(time: Tensor, count: int) -> Tensor:
    angles = time[:, None] * (torch.pi / 2) * torch.arange(1, count // 2 + 1, device=time.device)
    return torch.cat([angles.sin(), angles.cos()], 1)


class FlowModel(nn.Module):
    """Inputs are (batch, frames, values). The output is complex (batch, frames, bins).

    `flow.condition(given)` does the work that all solver calls share. `flow(point, time,
    condition)` then says where the path through a point ends.
    """

    kind = "flow"
    flow: Any

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config, self.task = config, TASKS[config.task]

    def prepare(self, *inputs: Tensor) -> Given:
        raise NotImplementedError

    def start(self, given: Given, noise: Tensor) -> Tensor:
        return given.estimate + self.config.sigma * noise

    def without_flow(self, given: Given) -> Tensor:
        return given.estimate

    def end(self, clean: Tensor, given: Given) -> Tensor:
        """Where the flow should end, for the spectrum `clean`."""
        return compress(clean[..., :BINS] * given.level.reciprocal(), EXPONENT)

    def expand(self, point: Tensor, given: Given) -> Tensor:
        return F.pad(compress(point, 1 / EXPONENT) * given.level, (0, 1))

    def whole_spectrum(self, observed: Tensor, restored: Tensor, given: Given) -> Tensor:
        """Adds the bins that the flow does not make: those left as they came, or the top band."""
        return restored

    def solve(self, given: Given, noise: Tensor, schedule: Schedule) -> Tensor:
        generator = Generator(self.flow, schedule, predicts="end", batch_axis=None)
        condition = self.flow.condition(given)
        end: Tensor = generator(self.start(given, noise * schedule.temperature), condition)
        return end

    def forward(self, *inputs: Tensor, schedule: Schedule | None = None) -> Tensor:
        given, schedule = self.prepare(*inputs), schedule or self.config.schedule
        if schedule.steps:
            point = self.solve(given, hopline.noise(given.estimate, time_axis=1), schedule)
        else:
            point = self.without_flow(given)
        return self.whole_spectrum(inputs[0], self.expand(point, given), given)
