"""Moves a mask's edges onto the picture's own, by He, Sun and Tang's guided filter.

In each small window, that filter fits the mask as a linear function of the picture. The fit is
smooth, so it can be made on a coarse grid and applied to a finer picture.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hopline.models.background import grids

# Variances below these count as noise, and do not move the mask.
_COLOUR_NOISE = (1e-3, 1e-4, 1e-4)
_LUMA_NOISE = 3e-3
# Each fit blurs the mask, so these ranges are stretched to 0..1 after it. They lie above one half,
# which takes the rim of room off the person, and hides what the segmenter cannot decide on.
_COLOUR_RAMP, _LUMA_RAMP = (0.4, 0.85), (0.25, 0.95)


def _stretched(mask: Tensor, low: float, high: float) -> Tensor:
    return ((mask - low) * (1 / (high - low))).clamp(0, 1)


def snapped_to_colours(mask: Tensor, picture: Tensor) -> Tensor:
    """Both are on the fine grid, and the picture is YCbCr."""
    picture = picture - 0.5  # small numbers lose fewer digits in the variances
    y, u, v = picture.split(1, 1)
    products = [y * y, y * u, y * v, u * u, u * v, v * v]
    terms = torch.cat([picture, mask, picture * mask, *products], 1)
    means = grids.smoothed(grids.shrunk(terms, 2), middle_weight=1)
    y, u, v, m, ym, um, vm, yy, yu, yv, uu, uv, vv = means.split(1, 1)
    ym, um, vm, yu, yv, uv = ym - y * m, um - u * m, vm - v * m, yu - y * u, yv - y * v, uv - u * v
    yy, uu, vv = (
        square - mean * mean + noise
        for square, mean, noise in zip((yy, uu, vv), (y, u, v), _COLOUR_NOISE, strict=True)
    )
    # Three equations in each cell, solved by elimination.
    u_on_y, v_on_y = yu / yy, yv / yy
    uu, uv, um = uu - u_on_y * yu, uv - u_on_y * yv, um - u_on_y * ym
    v_on_u = uv / uu
    v_slope = (vm - v_on_y * ym - v_on_u * um) / (vv - v_on_y * yv - v_on_u * uv)
    u_slope = um / uu - v_on_u * v_slope
    y_slope = ym / yy - u_on_y * u_slope - v_on_y * v_slope
    offset = m - y_slope * y - u_slope * u - v_slope * v
    fit = grids.enlarged(grids.smoothed(torch.cat([y_slope, u_slope, v_slope, offset], 1)), 2)
    return _stretched(grids.summed(fit[:, :3] * picture) + fit[:, 3:], *_COLOUR_RAMP)


def snapped_to_luma(mask: Tensor, small_luma: Tensor, luma: Tensor) -> Tensor:
    """The mask at the size of `luma`. It comes on the fine grid, as `small_luma` does."""
    terms = torch.cat([small_luma, mask, small_luma * mask, small_luma * small_luma], 1)
    y, m, ym, yy = grids.smoothed(terms, middle_weight=1).split(1, 1)
    slope = (ym - y * m) / (yy - y * y + _LUMA_NOISE)
    # Each cell keeps its own value, so the picture adds only the detail within cells.
    offset = mask - slope * small_luma
    slope, offset = (grids.resized(x, *luma.shape[-2:]) for x in (slope, offset))
    return _stretched(slope * luma + offset, *_LUMA_RAMP)
