"""Blurs the room alone, so that the person's colours make no halo in it."""

from __future__ import annotations

import torch
from torch import Tensor

from hopline.models.background import grids

_WIDTH = 0.025  # the Gaussian's deviation at a strength of 1, as a share of the longer side
_NARROWEST = 0.5  # cells. The grid itself blurs about this much
_MARGIN = 2  # cells around the mask, which may still hold hair or the smear of a moving hand
_TAIL, _LEAST_WEIGHT = 1e-2, 1e-10


def _bell(cells: int, width: Tensor) -> Tensor:
    """For each frame, the matrix that blurs along one axis.

    Its faint, long tail carries the room's colours to cells that have none of it nearby.
    """
    places = torch.arange(cells, dtype=width.dtype, device=width.device)
    squares = (places[:, None] - places).square() * width.square().reciprocal()
    return (-0.5 * squares.clamp(max=60)).exp() + _TAIL / (1 + squares).square()


def blurred_room(picture: Tensor, mask: Tensor, strength: Tensor) -> Tensor:
    """A mean in which only the room has weight. It also fills in what the person covers."""
    rows, columns = picture.shape[-2:]
    width = (strength * (_WIDTH * max(rows, columns))).clamp(min=_NARROWEST)
    weight = (1 - 2 * grids.dilated(mask, _MARGIN)).clamp(min=_LEAST_WEIGHT)
    sums = _bell(rows, width) @ torch.cat([picture * weight, weight], 1) @ _bell(columns, width)
    return sums[:, :3] / sums[:, 3:]
