"""The video denoiser of version 1: an average along the motion, then a small U-Net.

Weights, checkpoints and saved state from that version need it. `denoiser/` is better and faster.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.video import motion

# The averaged luma; the averaged chroma with the share of the noise left in it; 1 once started.
State = tuple[Tensor, Tensor, Tensor]
_LEAST_NOISE = 1e-3


@dataclass(frozen=True)
class UNetDenoiserConfig:
    widths: tuple[int, int, int] = (16, 24, 32)


def _noise_level(planes: Tensor) -> Tensor:
    """The standard deviation, from the finest diagonal detail, where pictures hold least."""
    rows = planes[..., ::2, :] - planes[..., 1::2, :]
    detail = (rows[..., ::2] - rows[..., 1::2]).abs()
    rough = detail.mean((1, 2, 3), keepdim=True)
    return 0.66 * torch.minimum(detail, 2.5 * rough).mean((1, 2, 3), keepdim=True) + _LEAST_NOISE


def _softened(x: Tensor) -> Tensor:
    """Squashes values that are in units of the noise: all that lie far above it are just edges."""
    return x * (4 + x.square() * 0.06).rsqrt()


class UNetDenoiser(nn.Module):
    """It measures the noise in each frame, so it needs no setting, and spares clean video."""

    kind = "video-denoise"

    def __init__(self, config: UNetDenoiserConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or UNetDenoiserConfig()
        fine, middle, coarse = config.widths
        self.doubt = nn.Sequential(nn.Conv2d(6, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 1))
        self.stem = nn.Conv2d(7, fine, 3, padding=1)
        self.down = nn.ModuleList([nn.Conv2d(fine, middle, 2, 2), nn.Conv2d(middle, coarse, 2, 2)])
        self.convs = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1) for width in (middle, coarse, middle)
        )
        self.recall = nn.Conv2d(coarse, coarse, 1, bias=False)
        self.up = nn.ModuleList([nn.Conv2d(coarse, 4 * middle, 1), nn.Conv2d(middle, 4 * fine, 1)])
        self.head = nn.Conv2d(fine, 6, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    def _average(
        self, state: State, luma: Tensor, chroma: Tensor, cuts: bool
    ) -> tuple[State, tuple[Tensor, ...]]:
        """A Kalman filter at each pixel. A network says how far the past is to be doubted."""
        old_luma, old_rest, started = state
        noise, chroma_noise = _noise_level(luma), _noise_level(chroma)
        now, before = F.avg_pool2d(luma, 4), F.avg_pool2d(old_luma.detach(), 4)
        follows = started > 0
        if cuts:
            follows = follows & ~motion.is_cut(F.avg_pool2d(now, 4), F.avg_pool2d(before, 4))
        flow = 4 * motion.estimate_flow(now, before, 2, 0.1 * noise.square() + 1e-5)
        # Each warp blurs a little, so what may be only noise in the flow is left out.
        flow = flow * flow.square() / (flow.square() + 0.05)
        old_luma = motion.warp(old_luma, motion.enlarged(flow, 4))
        old_chroma, share = motion.warp(old_rest, motion.enlarged(flow * 0.5, 2)).split([2, 1], 1)
        change, chroma_change = luma - old_luma, chroma - old_chroma
        half = F.avg_pool2d(change, 2) / noise
        evidence = [
            F.avg_pool2d(change.abs(), 4) / noise,
            F.avg_pool2d(torch.cat([half.abs(), share], 1), 2),
            F.avg_pool2d(half, 2).abs() * 2,
            F.avg_pool2d(chroma_change, 2).abs() / chroma_noise,
        ]
        doubt = (2 * self.doubt(_softened(torch.cat(evidence, 1))) - 2).clamp(-7, 7).exp()
        # `share` is the Kalman gain, and also how much of the noise's variance is left.
        unsure = share + motion.enlarged(doubt, 2)
        share = torch.where(follows, unsure / (unsure + 1), 1)
        luma = torch.where(follows, old_luma + change * motion.enlarged(share, 2), luma)
        chroma = torch.where(follows, old_chroma + chroma_change * share, chroma)
        rest = torch.cat([chroma, share], 1)
        noises = torch.cat([noise] * 4 + [chroma_noise] * 2, 1)
        return (luma, rest, torch.ones_like(started)), (luma, rest, noises, follows.float())

    def _residue(self, seen: Tensor, follows: Tensor) -> Tensor:
        """The U-Net: the noise that averaging has left. `follows` is 0 for a frame after a cut."""
        fine = F.relu(self.stem(seen))
        middle = self.down[0](fine)
        middle = middle + self.convs[0](F.relu(middle))
        coarse = F.relu(self.down[1](F.relu(middle)))
        # The stream buffer: the frame before, at the coarsest level.
        buffered = F.pad(coarse.unflatten(0, follows.shape[:2]), (0,) * 6 + (1, -1))
        recalled = self.recall(torch.where(follows > 0, buffered, 0).flatten(0, 1))
        middle = middle + F.pixel_shuffle(self.up[0](F.relu(self.convs[1](coarse) + recalled)), 2)
        middle = middle + self.convs[2](F.relu(middle))
        residue: Tensor = self.head(fine + F.pixel_shuffle(self.up[1](F.relu(middle)), 2))
        return residue

    def planes(self, luma: Tensor, chroma: Tensor, cuts: bool = True) -> tuple[Tensor, Tensor]:
        """Chroma is at half size, and luma's sides are multiples of 16."""
        batch, size = len(luma), chroma.shape[-2:]
        start = (
            luma.new_zeros(batch, 1, *luma.shape[-2:]),
            luma.new_zeros(batch, 3, *size),
            luma.new_zeros(batch, 1, 1, 1),
        )
        *averaged, follows = hopline.scan(
            lambda state, frame: self._average(state, frame[0], frame[1], cuts),
            start, (luma, chroma), 1,
        )  # fmt: skip
        luma, rest, noises = (x.flatten(0, 1) for x in averaged)
        chroma, share = rest.split([2, 1], 1)
        packed = torch.cat([F.pixel_unshuffle(luma, 2), chroma], 1)
        around = motion.smoothed(torch.cat([F.avg_pool2d(luma, 2), chroma], 1), (1, 1, 1))
        around = torch.cat([around[:, :1].expand(-1, 4, -1, -1), around[:, 1:]], 1)
        left = noises * share.sqrt()  # the level of the noise that remains
        seen = torch.cat([_softened((packed - around) / left), share], 1)
        clean = (packed - self._residue(seen, follows) * left).unflatten(0, (batch, -1))
        return F.pixel_shuffle(clean[:, :, :4], 2), clean[:, :, 4:]

    def forward(self, frames: Tensor) -> Tensor:
        height, width = frames.shape[-2:]
        frames = motion.padded_to(frames, 16)
        chroma = F.avg_pool2d(frames[:, :, 1:].flatten(0, 1), 2).unflatten(0, (len(frames), -1))
        luma, chroma = self.planes(frames[:, :, :1], chroma)
        return torch.cat([luma, motion.enlarged(chroma, 2)], 2)[..., :height, :width]
