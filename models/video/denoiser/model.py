"""The whole denoiser, on clips of (batch, time, channels, height, width)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import hopline
from hopline.models.video import motion
from hopline.models.video.denoiser.blocks import BLOCK
from hopline.models.video.denoiser.scales import halved
from hopline.models.video.denoiser.spatial import SpatialFilter
from hopline.models.video.denoiser.temporal import Average, TemporalFilter

# Times the variance of the chroma's noise. Noise alone exceeds it in under 1% of places.
_REAL_COLOUR_DETAIL = 12


@dataclass(frozen=True)
class VideoDenoiserConfig:
    meter_width: int = 24
    temporal_width: int = 16
    spatial_width: int = 16


class VideoDenoiser(nn.Module):
    """It measures the noise in each frame, so it needs no setting, and spares clean video."""

    kind = "video-denoise"

    def __init__(self, config: VideoDenoiserConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or VideoDenoiserConfig()
        self.temporal = TemporalFilter(config.temporal_width, config.meter_width)
        self.spatial = SpatialFilter(config.spatial_width)

    def _step(
        self, past: tuple[Tensor, ...], frame: tuple[Tensor, Tensor]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        average = self.temporal(Average(*past), *frame)
        return tuple(average), (*self.spatial(average), average.levels)

    def _cleaned(self, luma: Tensor, chroma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also gives the logarithms of the noise's levels, for each block."""
        start = Average.of_nothing(luma, len(luma), *luma.shape[-2:])
        luma, chroma, levels = hopline.scan(self._step, tuple(start), (luma, chroma), 1)
        return luma, chroma, levels

    def planes(self, luma: Tensor, chroma: Tensor) -> tuple[Tensor, Tensor]:
        """Chroma is at half size, and luma's sides are multiples of 16."""
        return self._cleaned(luma, chroma)[:2]

    def forward(self, frames: Tensor) -> Tensor:
        """YCbCr, with chroma at full size. Its finest detail stays where it is more than noise."""
        height, width = frames.shape[-2:]
        luma, whole = motion.padded_to(frames, BLOCK).split([1, 2], 2)
        given = halved(whole)
        luma, chroma, levels = self._cleaned(luma, given)
        detail = whole - motion.enlarged(given, 2)
        floor = _REAL_COLOUR_DETAIL * motion.enlarged((2 * levels[:, :, 2:]).exp(), BLOCK // 2)
        kept = 1 - floor / halved(detail.square()).maximum(floor)
        whole = motion.enlarged(chroma, 2) + detail * motion.enlarged(kept, 2)
        return torch.cat([luma, whole], 2)[..., :height, :width]
