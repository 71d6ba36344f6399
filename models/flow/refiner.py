"""A restorer's second stage: from a point on the flow, say where the flow ends."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.flow.model import Given, previous_frame, time_features
from hopline.models.flow.predictor import FOLD, fold_bins, unfold_bins
from hopline.models.spectral import power
from hopline.models.transformer import CausalTransformer


@dataclass(frozen=True)
class Condition:
    """The work that every solver call shares."""

    estimate: Tensor
    phase: Tensor
    neighbours: list[Tensor]
    features: Tensor


class Refiner(nn.Module):
    """Predicts the clean spectrum as a filter over neighbouring bins and frames.

    Its inputs are turned into the noisy bin's phase, so absolute phase never has to be learned.
    """

    def __init__(self, context: int, channels: int, backbone: str, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.read_context = nn.Conv2d(context, channels, 1)
        self.read_condition = nn.Conv2d(8 * FOLD, channels, 1)
        self.read_point = nn.Conv2d(2 * FOLD, channels, 1)
        self.read_time = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 2 * channels))
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, (2, 3), padding=(0, spread), dilation=(stride, spread))
            for spread in ((1, 2) if backbone == "conv" else ())
        )
        self.transformer = CausalTransformer(channels, 2) if backbone == "transformer" else None
        self.head = nn.Conv2d(channels, 9 * FOLD, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # training starts from the predictor's estimate

    def condition(self, given: Given) -> Condition:
        estimate, magnitude = given.estimate, (power(given.observed) + 1e-4).sqrt()
        phase = (given.observed * magnitude.reciprocal()).conj()
        around = [
            previous_frame(estimate, self.stride),
            F.pad(estimate, (1, -1)),
            F.pad(estimate, (-1, 1)),
        ]
        features = [magnitude, (power(estimate) + 1e-4).sqrt()]
        for neighbour in around:
            turned = neighbour * phase
            features += [turned.real, turned.imag]
        read = self.read_condition(fold_bins(features)) + self.read_context(given.hidden)
        return Condition(estimate, phase, [estimate, *around], read)

    def forward(self, point: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """`time` holds one value in [0, 1) for the batch, or one for each item."""
        shifts = self.read_time(time_features(time, 8))[..., None, None]
        offset = point - condition.estimate
        turned = offset * condition.phase * 8
        x = condition.features + self.read_point(fold_bins([turned.real, turned.imag]))
        if self.transformer:  # along time, at each position
            scale, shift = shifts.chunk(2, 1)
            tokens = (x * (1 + scale) + shift).transpose(1, 3)
            x = self.transformer(tokens.flatten(0, 1)).reshape(tokens.shape).transpose(1, 3)
        for conv, shift in zip(self.convs, shifts.chunk(2, 1), strict=False):
            x = x + conv(F.pad(F.silu(x + shift), (0, 0, self.stride, 0)))
        keep, *taps = unfold_bins(self.head(F.silu(x))).unbind(-1)
        # At time 0 the offset is pure noise, so none of it is kept.
        clean = condition.estimate + offset * (keep + 1) * time[:, None, None]
        for index, neighbour in enumerate(condition.neighbours):
            clean = clean + neighbour * torch.complex(taps[2 * index], taps[2 * index + 1]) * 0.25
        return clean
