"""Calms a mask in time, without making it late.

A segmenter's mask wavers even where nothing happens. So we keep a running mean of it, and one of
the picture with the same weights. Where the picture has left its mean, something has moved, and
the newest mask takes over at once.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import hopline
from hopline.models.background import grids
from hopline.models.video import motion

# The mean of the mask; that of the picture; and by how much the latter trails the picture.
State = tuple[Tensor, Tensor, Tensor]

_LEAST_GAIN = 0.05  # the newest frame's share where nothing moves
# The past is dropped whole at this change in colour, plus what a step of so many cells would make.
_LEAST_CHANGE, _STEP = 0.02, 0.7
_MOST_NOISE, _NOISE_MARGIN = 0.02, 1.5
_TRAIL_GAIN = 0.3  # low enough that an edge which only trembles leaves no trail
_FLAT = 3e-4  # a squared gradient below this shows no motion
_REACH = 3  # cells by which the steady mask may lie outside the newest
_SLACK = 0.15  # by which it may stay under what the last three masks agree on
_MOVED = 0.15  # a change in the mask at which the detail around it is replaced whole


def _before(x: Tensor) -> Tensor:
    """The frame before each. Before the first, zeros."""
    return F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))


def _step(state: State, frame: tuple[Tensor, ...]) -> tuple[State, tuple[Tensor, ...]]:
    kept, kept_picture, trail = state
    mask, picture, least_gain, full_change, floor, ceiling = frame
    difference = picture - kept_picture
    change = grids.summed(difference.abs())
    # Most of a picture is still, so a mean that caps the outliers measures its noise.
    noise = change.clamp(max=_MOST_NOISE).mean((2, 3), keepdim=True)
    gain = (least_gain + (change - _NOISE_MARGIN * noise).relu() / full_change).clamp(max=1)
    kept = (kept + gain * (mask - kept)).clamp(floor, ceiling)
    trail = (1 - gain) * (trail + _TRAIL_GAIN * (difference - trail))
    return (kept, kept_picture + gain * difference, trail), (kept, trail, gain)


def _caught_up(mask: Tensor, trail: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """The means trail slow motion by a part of a cell. The picture's shows by how much."""
    energy = grids.summed(across * across + down * down) + _FLAT
    mask_across, mask_down = grids.gradient(mask)
    along = mask_across * grids.summed(across * trail)
    return mask + (along + mask_down * grids.summed(down * trail)) / energy


def steadied(mask: Tensor, picture: Tensor) -> tuple[Tensor, Tensor]:
    """The steady mask, and the newest frame's share in it. The picture is YCbCr."""
    picture = grids.smoothed(picture)
    luma, (across, down) = picture[:, :1], grids.gradient(picture)
    # The first frame counts as a cut too, as it follows zeros.
    least_gain = torch.where(motion.is_cut(luma, _before(luma)), 1, _LEAST_GAIN)
    # Measured against the picture's edges, motion counts alike in dim and in bright light.
    full_change = _LEAST_CHANGE + _STEP * grids.smoothed(grids.summed(across.abs() + down.abs()))
    # The past may never show what lies far outside the newest mask, nor hide for long what the
    # last three agree on.
    ceiling = grids.dilated(mask, _REACH)
    floor = torch.minimum(mask, _before(torch.minimum(mask, _before(mask)))) - _SLACK
    frames = (mask, picture, least_gain, full_change, floor, ceiling)
    start = tuple(x.new_zeros(1, *x.shape[1:]) for x in (mask, picture, picture))
    kept, trail, gain = hopline.scan(_step, start, tuple(x[None] for x in frames), 1)
    return torch.minimum(_caught_up(kept[0], trail[0], across, down).relu(), ceiling), gain[0]


def steadied_detail(opacity: Tensor, mask: Tensor, gain: Tensor) -> Tensor:
    """Takes the camera's noise out of a full-size opacity, wherever its coarse `mask` is at rest.

    `mask` and `gain` are what `steadied` gave.
    """
    moved = grids.dilated((mask - _before(mask)).abs(), 1)
    height, width = opacity.shape[-2:]
    gain = grids.resized((gain + moved / _MOVED).clamp(max=1), height, width, "nearest")

    def step(kept: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        kept = kept + frame[1] * (frame[0] - kept)
        return kept, kept

    start = opacity.new_zeros(1, *opacity.shape[1:])
    steady: Tensor = hopline.scan(step, start, (opacity[None], gain[None]), 1)
    return steady[0]
