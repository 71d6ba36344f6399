"""The video models as a graph calls them: (channels, height, width, time), in any colour."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.video import motion

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_TO_YCBCR = (
    torch.stack(
        [
            _LUMA * 219,
            (torch.eye(3)[2] - _LUMA) * 224 / 1.772,
            (torch.eye(3)[0] - _LUMA) * 224 / 1.402,
        ]
    )
    / 255
)
_BLACK = torch.tensor([16, 128, 128]) / 255
_TO_RGB = torch.linalg.inv(_TO_YCBCR)
_RGB_OFFSET = -_TO_RGB @ _BLACK


def _mixed(frames: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """A colour matrix, written as sums of planes so that it needs no change of layout."""
    planes = frames.unbind(0)
    rows = zip(matrix.tolist(), offset.tolist(), strict=True)
    return torch.stack([planes[0] * a + planes[1] * b + planes[2] * c + d for (a, b, c), d in rows])


def to_rgb(frames: Tensor) -> Tensor:
    """From YCbCr, with the planes first."""
    return _mixed(frames, _TO_RGB, _RGB_OFFSET)


class OnFrames(nn.Module):
    """Converts a graph's frames to a video model's layout and to YCbCr, and its result back."""

    def __init__(self, model: nn.Module, is_rgb: bool, **options: Any) -> None:
        super().__init__()
        self.model, self.is_rgb, self.options = model, is_rgb, options

    def forward(self, frames: Tensor) -> Tensor:
        frames = _mixed(frames, _TO_YCBCR, _BLACK) if self.is_rgb else frames
        made: Tensor = self.model(frames.movedim(-1, 0)[None], **self.options)[0].movedim(0, -1)
        return to_rgb(made) if self.is_rgb else made


class OnPlanes(nn.Module):
    """Runs a denoiser on 4:2:0 as it is stored: (1, height * 3 / 2, width, time)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor) -> Tensor:
        clip = frames.movedim(-1, 1)
        height, width = clip.shape[2] * 2 // 3, clip.shape[3]
        chroma = clip[:, :, height:].flatten(2).unflatten(2, (2, height // 2, width // 2))
        luma, chroma = self.model.planes(
            motion.padded_to(clip[:, :, None, :height], 16), motion.padded_to(chroma, 8)
        )
        parts = luma[..., :height, :width], chroma[..., : height // 2, : width // 2]
        joined = torch.cat([part.flatten(2) for part in parts], 2)
        return torch.unflatten(joined, 2, (-1, width)).movedim(1, -1)


def optical_flow(frames: Tensor, is_rgb: bool, levels: int) -> Tensor:
    """(2, height, width, time): where each pixel was in the frame before. The first is still."""
    height, width = frames.shape[1:3]
    luma = _mixed(frames, _TO_YCBCR[:1], _BLACK[:1]) if is_rgb else frames[:1]
    small = F.avg_pool2d(motion.padded_to(luma.movedim(-1, 0), 2 << levels), 2)[None]

    def step(state: tuple[Tensor, Tensor], now: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        before, started = state
        flow = torch.where(started > 0, 2 * motion.estimate_flow(now, before, levels, 2e-5), 0)
        return (now, torch.ones_like(started)), motion.enlarged(flow, 2)

    start = (small.new_zeros(1, *small.shape[2:]), small.new_zeros(1, 1, 1, 1))
    flows: Tensor = hopline.scan(step, start, small, 1)
    return flows[0, :, :, :height, :width].movedim(0, -1)


def warp(frames: Tensor, flow: Tensor) -> Tensor:
    return motion.warp(frames.movedim(-1, 0), flow.movedim(-1, 0)).movedim(0, -1)
