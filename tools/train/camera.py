"""What a dim camera does to a clip: noise that depends on the brightness, and compression."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.media.round_trip import through_h264, through_jpeg
from hopline.program.value import Array


def as_planes(frames: Array, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Luma and chroma in 0..1, from bytes of I420: (..., height * 3 / 2, width)."""
    *lead, rows, width = frames.shape
    height, levels = rows * 2 // 3, torch.as_tensor(frames, device=device) / 255
    chroma = levels[..., height:, :].reshape(*lead, 2, height // 2, width // 2)
    return levels[..., None, :height, :].contiguous(), chroma.contiguous()


def as_i420(luma: Tensor, chroma: Tensor) -> Array:
    rows = chroma.reshape(*luma.shape[:-3], -1, luma.shape[-1])
    return (torch.cat([luma[..., 0, :, :], rows], -2) * 255).round().clamp(0, 255).byte().numpy()


class Camera(NamedTuple):
    level: float
    """The standard deviation of the luma's noise at middle grey, of 255."""
    slope: float = 0
    """From -1 to 1. Shot noise grows with the light, and after a gamma curve it may fall."""
    clumping: float = 0
    """How much noise a pixel shares with each neighbour, as it does after demosaicing."""
    chroma: float = 1
    """The chroma's noise, as a share of the luma's."""
    chroma_clumping: float = 0
    h264: int = 0
    """The quality of its compression, as a CRF."""
    is_live: bool = True
    jpeg: int = 0
    """The quantiser of its compression."""

    @staticmethod
    def random(rng: np.random.Generator, is_compressed: bool) -> Camera:
        is_plain, is_clumped = rng.random() < 0.25, rng.random() < 0.5
        camera = Camera(
            level=1 + 27 * rng.random() ** 1.5,
            slope=0 if is_plain else rng.uniform(-0.7, 1),
            clumping=rng.uniform(0.05, 0.6) * is_clumped,
            chroma=1 if is_plain else rng.uniform(0.25, 1.2),
            chroma_clumping=rng.uniform(0, 0.5) * is_clumped,
        )
        if not is_compressed:
            return camera._replace(level=0) if rng.random() < 0.15 else camera
        if rng.random() < 0.3:
            return camera._replace(jpeg=int(rng.integers(2, 9)))
        return camera._replace(h264=int(rng.integers(14, 29)), is_live=bool(rng.random() < 0.5))

    def record(self, clean: Array, seed: int) -> Array:
        """Both clips are bytes of I420."""
        generator = torch.Generator().manual_seed(seed)

        def noise(like: Tensor, clumping: float) -> Tensor:
            x = torch.randn(
                len(like), like.shape[1], *(n + 2 for n in like.shape[2:]), generator=generator
            )
            if not clumping:
                return x[..., 1:-1, 1:-1]
            x = x[..., 1:-1] + clumping * (x[..., :-2] + x[..., 2:])
            x = x[..., 1:-1, :] + clumping * (x[..., :-2, :] + x[..., 2:, :])
            return x / (1 + 2 * clumping**2)

        luma, chroma = as_planes(clean)
        spread = (1 + self.slope * (2 * luma - 1)).sqrt() * (self.level / 255)
        noisy = as_i420(
            luma + spread * noise(luma, self.clumping),
            chroma + F.avg_pool2d(spread, 2) * self.chroma * noise(chroma, self.chroma_clumping),
        )
        if self.h264:
            return through_h264(noisy, self.h264, self.is_live)
        return through_jpeg(noisy, self.jpeg) if self.jpeg else noisy
