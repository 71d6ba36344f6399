"""The second half of the denoiser: within a frame, it removes what averaging has left."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.video import motion
from hopline.models.video.denoiser.meter import describe
from hopline.models.video.denoiser.scales import (
    doubled,
    for_bands,
    halved,
    in_bands,
    pooled,
    pyramid,
    roughness,
    squashed,
    with_border,
)
from hopline.models.video.denoiser.temporal import Average

_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))  # down and right
# A filter's settings before training: the centre's tap, one for each direction, and a sensitivity.
_FIRST_SETTINGS = (0.8, 0.0, 0.0, 0.0, 0.0, 0.3)
_FILTERS = 7  # for four sizes of luma, and then three of chroma


def _filtered(planes: Tensor, coarser: Tensor, settings: Tensor, noise: Tensor) -> Tensor:
    """One level of a pyramid, given the clean level above it.

    A 3 × 3 filter picks the noise out of the detail that this level adds. What it picks is taken
    away only if it is about as small as noise. So edges stay, and clean video passes unchanged.
    """
    rows, (height, width) = settings.shape[2], planes.shape[2:]
    detail = F.pad(planes - doubled(coarser), (1, 1, 1, 1))

    def neighbour(down: int, right: int) -> Tensor:
        return in_bands(detail.narrow(2, 1 + down, height).narrow(3, 1 + right, width), rows)

    centre, *taps, sensitivity = settings.split(1, 1)
    picked = neighbour(0, 0) * for_bands(centre, width)
    for (down, right), tap in zip(_DIRECTIONS, taps, strict=True):
        picked = picked + (neighbour(down, right) + neighbour(-down, -right)) * for_bands(
            tap, width
        )
    size = picked * for_bands(sensitivity / noise, width)
    return (in_bands(planes, rows) - picked / (1 + size * size)).flatten(2, 3)


class SpatialFilter(nn.Module):
    """A pyramid of small filters. A network at an eighth size sets their taps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edges = nn.Conv2d(1, width, 6, 4, bias=False)
        self.stem = nn.Conv2d(width, width, 1)
        self.context = nn.Conv2d(12, width, 1, bias=False)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.head = nn.Conv2d(width, _FILTERS * len(_FIRST_SETTINGS), 1)
        nn.init.zeros_(self.head.weight)
        self.head.bias = nn.Parameter(torch.tensor(_FIRST_SETTINGS * _FILTERS))

    def forward(self, average: Average) -> tuple[Tensor, Tensor]:
        lumas, chromas = [average.luma, *pyramid(average.half_luma, 4)], pyramid(average.chroma, 4)
        levels, spread = average.levels.detach(), halved(average.share.sqrt())
        noise, coarse_noise, chroma_noise = (motion.enlarged(levels.exp(), 2) * spread).split(1, 1)

        def contrast(sizes: list[Tensor], level: int) -> Tensor:
            detail = (sizes[level] - doubled(sizes[level + 1])).abs().mean(1, keepdim=True)
            return pooled(detail, detail.shape[2] // spread.shape[2]) * (1 << level)

        ratios = [
            contrast(lumas, 2) / coarse_noise,
            contrast(lumas, 3) / coarse_noise,
            roughness(lumas[2], 2) * 4 / coarse_noise,
            roughness(chromas[0], 4).mean(1, keepdim=True) / chroma_noise,
            contrast(chromas, 1) / chroma_noise,
            contrast(chromas, 2) / chroma_noise,
            roughness(lumas[0], 8) / noise,
            roughness(lumas[1], 4) * 2 / coarse_noise,
        ]
        seen = [*map(squashed, ratios), spread * 3 - 1, motion.enlarged(describe(levels), 2)]
        # The edge filters sum to zero, so that brightness does not count.
        weight = self.edges.weight - self.edges.weight.mean((2, 3), keepdim=True)
        edges = F.conv2d(with_border(lumas[1]), weight, None, self.edges.stride).abs()
        hidden = self.stem(squashed(edges * (4 / coarse_noise))) + self.context(torch.cat(seen, 1))
        hidden = F.relu(hidden)
        settings = self.head(hidden + F.relu(self.conv(hidden))).chunk(_FILTERS, 1)

        luma, chroma = lumas[4], chromas[3]
        for level in (3, 2, 1, 0):
            size = coarse_noise / 2**level if level else noise
            luma = _filtered(lumas[level], luma, settings[level], size)
        for level in (2, 1, 0):
            chroma = _filtered(chromas[level], chroma, settings[4 + level], chroma_noise / 2**level)
        return luma, chroma
