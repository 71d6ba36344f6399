"""Flow models as a graph calls them: on any number of channels, with time last."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hopline.models.flow.model import FlowModel
from hopline.models.flow.solvers import Schedule
from hopline.models.spectral import power


class TimeLast(nn.Module):
    """Runs a model on (channels, values, frames), and on any poses of (values, frames)."""

    def __init__(self, model: FlowModel, schedule: Schedule) -> None:
        super().__init__()
        self.model, self.schedule = model, schedule

    def forward(self, signal: Tensor, *poses: Tensor) -> Tensor:
        made: Tensor = self.model(signal.mT, *(x.T[None] for x in poses), schedule=self.schedule)
        return made.mT


class Enhancer(nn.Module):
    """Takes complex (channels, bins, frames). Gives the same, and a gain for the band above."""

    def __init__(
        self, model: FlowModel, schedule: Schedule, link: bool, strength: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.model, self.schedule, self.link, self.strength = model, schedule, link, strength

    def forward(self, spectrum: Tensor) -> tuple[Tensor, Tensor]:
        noisy = spectrum.mT
        clean = self.model(noisy, schedule=self.schedule)
        agreement, energy = clean * noisy.conj(), power(noisy)
        if self.link and len(noisy) > 1:
            # The one gain that comes closest to every channel's estimate.
            agreement, energy = agreement.sum(0, keepdim=True), energy.sum(0, keepdim=True)
            clean = noisy * (agreement / (energy + 1e-20))
        # Steep weights find the highest bins that hold anything, in telephone speech too.
        height = torch.linspace(0, 1, noisy.shape[-1], device=noisy.device) ** 8
        height[-1] = 0  # the model drops the Nyquist bin
        gain = ((agreement.real * height).sum(-1) / ((energy * height).sum(-1) + 1e-20)).clamp(0, 1)
        strength = self.strength(spectrum)
        return spectrum + (clean.mT - spectrum) * strength, 1 + (gain - 1) * strength
