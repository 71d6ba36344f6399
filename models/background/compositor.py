"""The whole effect: from a frame and a rough mask to the person in front of a hidden room."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hopline.models.background import edges, grids
from hopline.models.background.blurring import blurred_room
from hopline.models.background.steadiness import steadied, steadied_detail
from hopline.models.video.motion import padded_to

_FADE = 0.1  # below this strength the blur cannot get narrower, so it fades out instead


class Frames(NamedTuple):
    """Chroma has half the size of luma, or the same. For RGB, they are red, and green with blue."""

    luma: Tensor
    chroma: Tensor


def _brightness(red: Tensor, green: Tensor, blue: Tensor) -> Tensor:
    return 0.257 * red + 0.504 * green + 0.098 * blue + 16 / 255


def _as_ycbcr(rgb: Tensor) -> Tensor:
    """BT.601. It only guides the mask, so the matrix need not be the picture's own."""
    red, green, blue = rgb.split(1, 1)
    blueness = 0.439 * blue - 0.148 * red - 0.291 * green + 0.5
    redness = 0.439 * red - 0.368 * green - 0.071 * blue + 0.5
    return torch.cat([_brightness(red, green, blue), blueness, redness], 1)


def _scaled(mask: Tensor, height: int, width: int) -> Tensor:
    """A large mask is averaged first, so that none of its pixels is skipped."""
    factor = max(min(mask.shape[-2] // height, mask.shape[-1] // width), 1)
    return grids.resized(grids.shrunk(padded_to(mask, factor), factor), height, width)


def composite(
    frames: Frames,
    mask: Tensor,
    strength: Tensor,
    is_rgb: bool,
    scenery: Frames | None = None,
    refine: bool = True,
) -> tuple[Frames, Tensor]:
    """The new frames, and the person's opacity in each pixel.

    `mask` may have any size. `strength` has a value for each frame, and `scenery` is one frame.
    """
    height, width = frames.luma.shape[-2:]
    cell, chroma_step = grids.cell_side(height, width), height // frames.chroma.shape[-2]
    luma, chroma = padded_to(frames.luma, cell), padded_to(frames.chroma, cell // chroma_step)
    fine = torch.cat([grids.shrunk(luma, cell), grids.shrunk(chroma, cell // chroma_step)], 1)
    rows, columns = fine.shape[-2:]
    fine = padded_to(fine, 2)  # for the coarse grid, whose cells are twice as large

    mask = torch.where(mask.abs() < torch.inf, mask, 0).clamp(0, 1)
    person = padded_to(_scaled(mask, rows, columns), 2)
    if refine:
        colours = _as_ycbcr(fine) if is_rgb else fine
        person, gain = steadied(edges.snapped_to_colours(person, colours), colours)
        steady, gain, colours = (x[..., :rows, :columns] for x in (person, gain, colours))
        guide = _brightness(luma, *chroma.split(1, 1)) if is_rgb else luma
        opacity = edges.snapped_to_luma(steady, colours[:, :1], guide)
        opacity = steadied_detail(opacity, steady, gain)[..., :height, :width]
    else:
        opacity = _scaled(mask, height, width)

    strength = strength[:, None, None, None]
    room = blurred_room(grids.shrunk(fine, 2), grids.shrunk(person, 2), strength)
    effect, share_replaced = (strength / _FADE).clamp(max=1), strength.clamp(max=1)

    def blended(given: Tensor, room: Tensor, opacity: Tensor, new: Tensor | None) -> Tensor:
        down, across = given.shape[-2:]
        behind = grids.enlarged(room, 2 * cell * down // height)[..., :down, :across]
        if new is not None:
            behind = behind + share_replaced * (new - behind)
        return given + effect * (1 - opacity) * (behind - given)

    new_luma, new_chroma = scenery or (None, None)
    made = Frames(
        blended(frames.luma, room[:, :1], opacity, new_luma),
        blended(frames.chroma, room[:, 1:], grids.shrunk(opacity, chroma_step), new_chroma),
    )
    return made, opacity
