"""Between a picture and the coarser grids on which most of the work is done."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_CELLS = 320  # along the longer side of the fine grid: a little more than segmenters resolve


def cell_side(height: int, width: int) -> int:
    """In pixels. It is even, so that a cell holds whole samples of subsampled chroma."""
    return 2 * max(round(max(height, width) / (2 * _CELLS)), 1)


def shrunk(x: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(x, factor) if factor > 1 else x


def resized(x: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """Mixing columns costs much more than mixing rows, so it is done on few rows."""
    for size in ((x.shape[-2], width), (height, width)):
        if size != x.shape[-2:]:
            x = F.interpolate(x, size, mode=mode)
    return x


def enlarged(x: Tensor, factor: int) -> Tensor:
    return resized(x, factor * x.shape[-2], factor * x.shape[-1])


def _neighbours(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The cells before and after each, with zeros beyond the border, and how many lie within it.

    Zeros cost a plain copy, where a repeated border would cost a look-up for each value.
    """
    size = x.shape[axis]
    x = F.pad(x, (1, 1) if axis == -1 else (0, 0, 1, 1))
    places = torch.arange(size, device=x.device).reshape(size, *[1] * (-1 - axis))
    count = (places > 0).to(x.dtype) + (places < size - 1).to(x.dtype)
    return x.narrow(axis, 0, size), x.narrow(axis, 2, size), count


def smoothed(x: Tensor, middle_weight: float = 2) -> Tensor:
    """A weighted mean over three by three cells. Along each axis, a neighbour has a weight of 1."""
    for axis in (-2, -1):
        before, after, count = _neighbours(x, axis)
        x = (before + after + middle_weight * x) * (1 / (count + middle_weight))
    return x


def gradient(x: Tensor) -> tuple[Tensor, Tensor]:
    """Across and down, for each cell. It is zero at the border."""
    across, down = (
        (after - before) * (0.5 * (count == 2))
        for before, after, count in (_neighbours(x, -1), _neighbours(x, -2))
    )
    return across, down


def dilated(x: Tensor, reach: int) -> Tensor:
    """The largest value within `reach` cells, across and down."""
    return F.max_pool2d(x, 2 * reach + 1, 1, reach)


def summed(channels: Tensor) -> Tensor:
    """Over channels. As a plain sum of planes, it fuses with the work before and after it."""
    planes: tuple[Tensor, ...] = channels.split(1, 1)
    return sum(planes[1:], planes[0])
