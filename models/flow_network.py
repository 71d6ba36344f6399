"""The denoiser's second stage: from a point on the flow, say where the flow ends."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.predictor import FOLD, fold_bins, unfold_bins
from hopline.models.spectral import power
from hopline.models.transformer import CausalTransformer


def previous_frame(spectrum: Tensor) -> Tensor:
    """The frame before, turned by each bin's expected phase advance (a sign, at half overlap)."""
    sign = 1 - 2 * (torch.arange(spectrum.shape[-1], device=spectrum.device) % 2)
    return F.pad(spectrum, (0, 0, 1, -1)) * sign.float()


@dataclass(frozen=True)
class Condition:
    """The work that every solver call shares."""

    estimate: Tensor
    phase: Tensor
    neighbours: list[Tensor]
    features: Tensor


class FlowNetwork(nn.Module):
    """Predicts the clean spectrum as a filter over neighbouring bins and frames.

    Its inputs are turned into the noisy bin's phase, so absolute phase never has to be learned.
    """

    def __init__(self, context: int, channels: int, backbone: str) -> None:
        super().__init__()
        self.read_context = nn.Conv2d(context, channels, 1)
        self.read_condition = nn.Conv2d(8 * FOLD, channels, 1)
        self.read_point = nn.Conv2d(2 * FOLD, channels, 1)
        self.read_time = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 2 * channels))
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, (2, 3), padding=(0, spread), dilation=(1, spread))
            for spread in ((1, 2) if backbone == "conv" else ())
        )
        self.transformer = CausalTransformer(channels, 2) if backbone == "transformer" else None
        self.head = nn.Conv2d(channels, 9 * FOLD, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # training starts from the predictor's estimate

    def condition(self, noisy: Tensor, estimate: Tensor, hidden: Tensor) -> Condition:
        magnitude = (power(noisy) + 1e-4).sqrt()
        phase = (noisy * magnitude.reciprocal()).conj()
        around = [previous_frame(estimate), F.pad(estimate, (1, -1)), F.pad(estimate, (-1, 1))]
        features = [magnitude, (power(estimate) + 1e-4).sqrt()]
        for neighbour in around:
            turned = neighbour * phase
            features += [turned.real, turned.imag]
        read = self.read_condition(fold_bins(features)) + self.read_context(hidden)
        return Condition(estimate, phase, [estimate, *around], read)

    def forward(self, point: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """`time` holds one value in [0, 1) for the batch, or one for each item."""
        angles = time[:, None] * (math.pi / 2) * torch.arange(1, 5, device=time.device)
        shifts = self.read_time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        offset = point - condition.estimate
        turned = offset * condition.phase * 8
        x = condition.features + self.read_point(fold_bins([turned.real, turned.imag]))
        if self.transformer:  # along time, at each position
            scale, shift = shifts.chunk(2, 1)
            tokens = (x * (1 + scale) + shift).transpose(1, 3)
            x = self.transformer(tokens.flatten(0, 1)).reshape(tokens.shape).transpose(1, 3)
        for conv, shift in zip(self.convs, shifts.chunk(2, 1), strict=False):
            x = x + conv(F.pad(F.silu(x + shift), (0, 0, 1, 0)))
        keep, *taps = unfold_bins(self.head(F.silu(x))).unbind(-1)
        # At time 0 the offset is pure noise, so none of it is kept.
        clean = condition.estimate + offset * (keep + 1) * time[:, None, None]
        for index, neighbour in enumerate(condition.neighbours):
            clean = clean + neighbour * torch.complex(taps[2 * index], taps[2 * index + 1]) * 0.25
        return clean
