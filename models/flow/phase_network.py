"""A small flow network for unknown phase. Each bin's neighbours vote on it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.flow.model import Given, earlier, previous_frame, time_features
from hopline.models.flow.tasks import BINS, EXPONENT, WINDOW
from hopline.models.spectral import power, root_hann

_PAIR = 2  # bins that share a position
_VOTERS = 9


@dataclass(frozen=True)
class Condition:
    """The work that every solver call shares."""

    magnitude: Tensor  # compressed
    linear: Tensor  # the same without compression
    growth: Tensor  # of the level, since the frame before
    features: Tensor
    gate: Tensor


class _Layer(nn.Module):
    """A residual convolution over two frames and three positions, with channels last."""

    def __init__(self, channels: int, spread: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, (2, 3), padding=(1, spread), dilation=(1, spread))

    def forward(self, x: Tensor, shift: Tensor | float = 0) -> Tensor:
        change: Tensor = self.conv(F.silu(x + shift).permute(0, 3, 1, 2))
        return x + change.permute(0, 2, 3, 1)[:, :-1]


def _paired(x: Tensor) -> Tensor:
    """(batch, time, bins, ...) to (batch, time, positions, channels)."""
    paired: Tensor = x.unflatten(2, (-1, _PAIR))
    return paired.flatten(3)


class PhaseNetwork(nn.Module):
    """It sees phases only relative to one another, so absolute phase is never learned."""

    taper: Tensor

    def __init__(self, channels: int, frees_magnitude: bool) -> None:
        super().__init__()
        self.frees_magnitude = frees_magnitude
        self.read_magnitude = nn.Conv2d(2 * _PAIR, channels, (3, 5), padding=(2, 2))
        self.position = nn.Parameter(torch.zeros(BINS // _PAIR, channels))
        self.shared = _Layer(channels, 1)
        self.read_gate = nn.Linear(channels, channels)
        self.read_votes = nn.Linear(2 * _VOTERS * _PAIR, channels)
        self.read_time = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 3 * channels))
        self.layers = nn.ModuleList(_Layer(channels, spread) for spread in (1, 2, 1))
        self.head = nn.Linear(channels, 2 * _VOTERS * _PAIR)
        self.head_own = nn.Linear(channels, 2 * _PAIR)
        for parameter in (*self.head.parameters(), *self.head_own.parameters()):
            nn.init.zeros_(parameter)
        self.register_buffer("taper", root_hann(WINDOW), persistent=False)

    def condition(self, given: Given) -> Condition:
        magnitude = given.observed.real
        seen = torch.stack([magnitude - 0.5, 0.3 + (magnitude + 0.03).log()], -1)
        read = self.read_magnitude(_paired(seen).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        features = self.shared(2 * read[:, :-2] + self.position)
        growth = earlier(given.level) / given.level
        gate = 1 + self.read_gate(features)
        return Condition(magnitude, magnitude ** (1 / EXPONENT), growth, features, gate)

    def _overlap(self, phase: Tensor, condition: Condition) -> Tensor:
        """What the frame before adds to this one when both are played, as a share of each bin."""
        half = WINDOW // 2
        frames = torch.fft.irfft(F.pad(phase * condition.linear, (0, 1)), norm="ortho")
        tails = earlier(frames[..., half:]) * (self.taper[half:] * self.taper[:half])
        added = torch.fft.rfft(F.pad(tails * condition.growth, (0, half)), norm="ortho")[..., :BINS]
        share: Tensor = added * (power(added) + 0.1 * condition.linear.square() + 1e-7).rsqrt()
        return share

    def forward(self, point: Tensor, time: Tensor, condition: Condition) -> Tensor:
        left = (1 - time)[:, None, None]
        phase = point * (power(point) + 0.2 * left.square() + 1e-3).rsqrt()
        before = previous_frame(phase)
        beside = [F.pad(phase, (offset, -offset)) for offset in (-2, -1, 1, 2)]
        behind = [before, F.pad(before, (1, -1)), F.pad(before, (-1, 1)), earlier(phase, 2)]
        voters = torch.stack([*beside, *behind, self._overlap(phase, condition)], -1)
        relative = _paired(torch.view_as_real(voters * phase.conj()[..., None]))
        x = condition.features + 2 * self.read_votes(relative) * condition.gate
        shifts = self.read_time(time_features(time, 8))[:, None, None].chunk(3, -1)
        for layer, shift in zip(self.layers, shifts, strict=True):
            x = layer(x, shift)
        x = F.silu(x)
        taps = torch.view_as_complex(self.head(x).unflatten(3, (_PAIR, _VOTERS, 2)).flatten(2, 3))
        trust, gain = self.head_own(x).unflatten(3, (_PAIR, 2)).flatten(2, 3).unbind(-1)
        # Evidence about a phase adds up as vectors. The point's own grows as its noise shrinks.
        sureness = (1 - left) / (left.square() + 0.02)
        own = point * (3 * condition.magnitude * sureness * trust.clamp(max=4).exp())
        votes = own + (voters * taps).sum(-1) * (2 + sureness)
        magnitude = condition.magnitude
        if self.frees_magnitude:
            magnitude = magnitude * (2 * gain.sigmoid())
        return votes * ((power(votes) + 2.5).rsqrt() * magnitude)  # type: ignore[no-any-return]
