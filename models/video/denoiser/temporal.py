"""The first half of the denoiser: an average of each pixel along its motion."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.video import motion
from hopline.models.video.denoiser.blocks import BLOCK, block_flow, change_since, moved
from hopline.models.video.denoiser.meter import NoiseMeter, describe
from hopline.models.video.denoiser.scales import (
    blurred,
    for_bands,
    halved,
    in_bands,
    merged,
    pooled,
    pyramid,
    roughness,
    squashed,
)

# No pixel is pulled towards its past by more noise levels than this, whatever the network says.
_FARTHEST = 4


class Average(NamedTuple):
    """All that is remembered of earlier frames."""

    luma: Tensor
    half_luma: Tensor
    chroma: Tensor
    share: Tensor
    """At a quarter size: how much of the noise's variance is left. It is 0 before any frame."""
    levels: Tensor
    """What the `NoiseMeter` found."""

    @staticmethod
    def of_nothing(like: Tensor, batch: int, height: int, width: int) -> Average:
        sizes = ((1, 1), (1, 2), (2, 2), (1, 4), (3, BLOCK))
        return Average(*(like.new_zeros(batch, n, height // by, width // by) for n, by in sizes))


def _pulled_back(now: Tensor, change: Tensor, keep: Tensor, drift: Tensor, noise: Tensor) -> Tensor:
    """`now`, less a part of its `change`. `drift` is a change of the light, which is no noise."""
    rows, width = keep.shape[2], now.shape[3]
    pull = in_bands(change, rows) * for_bands(keep, width) - for_bands(drift * keep, width)
    limit = for_bands(noise * _FARTHEST, width)
    return (in_bands(now, rows) - pull.minimum(limit).maximum(-limit)).flatten(2, 3)


class TemporalFilter(nn.Module):
    """A Kalman filter at each pixel. A network at an eighth size says how far to doubt the past."""

    def __init__(self, width: int, meter_width: int) -> None:
        super().__init__()
        self.meter = NoiseMeter(meter_width)
        self.stem = nn.Conv2d(8, width, 2, 2)
        self.context = nn.Conv2d(4, width, 1, bias=False)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.head = nn.Conv2d(width, 8, 1)
        nn.init.zeros_(self.head.weight)

    def forward(self, past: Average, luma: Tensor, chroma: Tensor) -> Average:
        lumas, old_lumas = pyramid(halved(luma), 4), pyramid(halved(past.half_luma), 3)
        (half, quarter, _, brightness), small_chroma = lumas, halved(chroma)
        follows = (past.share[..., :1, :1] > 0) & ~motion.is_cut(brightness, old_lumas[-1])
        flow = torch.where(follows, block_flow(lumas[1:], old_lumas, past.levels[:, 1:2].exp()), 0)
        share = torch.where(follows, moved(past.share, flow), 1)
        change = change_since(past.luma, luma, flow)
        chroma_change = change_since(past.chroma, chroma, flow)

        # Each size is scaled to about the level of white noise that would cause it.
        half_change = halved(change)
        small_change = torch.cat([halved(half_change), halved(chroma_change)], 1)
        drift = torch.where(follows, blurred(small_change), 0)
        changes = [
            pooled(change.abs(), 4),
            pooled(half_change.abs(), 2) * 2,
            small_change[:, :1].abs() * 4,
            small_change[:, 1:].abs().sum(1, keepdim=True),
        ]
        changes = [torch.where(follows, each, 0) for each in changes]
        texture = roughness(half, 2) * 2
        details = [
            roughness(luma, BLOCK),
            pooled(texture, 4),
            roughness(quarter, 4) * 4,
            roughness(chroma, 8).mean(1, keepdim=True),
            roughness(small_chroma, 4).mean(1, keepdim=True) * 2,
        ]
        signs = [*details, *(torch.where(follows, pooled(x, 4), details[0]) for x in changes)]
        levels = self.meter(
            torch.cat(signs, 1), brightness, pooled(share, 4), follows.float().expand_as(brightness)
        )

        # The meter has a loss of its own.
        noise, coarse_noise, chroma_noise = motion.enlarged(levels.detach().exp(), 4).split(1, 1)
        ratios = [
            changes[0] / noise,
            changes[1] / coarse_noise,
            changes[2] / coarse_noise,
            changes[3] / chroma_noise,
            drift[:, :1].abs() * 10 / coarse_noise,
            drift[:, 1:].abs().sum(1, keepdim=True) * 2.5 / chroma_noise,
            texture / coarse_noise,
        ]
        seen = torch.cat([*map(squashed, ratios), share.sqrt() * 3 - 1], 1)
        speed = squashed(flow.abs().sum(1, keepdim=True) * 2 * BLOCK)
        context = self.context(torch.cat([describe(levels.detach()), speed], 1))
        hidden = merged(self.stem(seen), context)
        doubt, light = F.pixel_shuffle(self.head(hidden + F.relu(self.conv(hidden))), 2).split(1, 1)

        unsure = share + (2 * doubt + seen[:, 4:5] - 3).clamp(-7, 7).exp()
        keep = torch.where(follows, 1 / (1 + unsure), 0)
        drift = drift * (2 * light - 2).sigmoid()
        luma = _pulled_back(luma, change, keep, drift[:, :1], noise)
        return Average(
            luma,
            halved(luma),
            _pulled_back(chroma, chroma_change, keep, drift[:, 1:], chroma_noise),
            1 - keep,
            levels,
        )
