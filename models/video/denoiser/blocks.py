"""Motion by blocks, as in a video codec. A block moves as one, so its rows are read whole.

A flow is (batch, 2, rows, columns): how far right and down each block was, in sides of a block.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hopline.models.video.denoiser.scales import blurred, pooled, with_border, with_side_edges

BLOCK = 16  # pixels of luma
_STRETCH = 64  # see `_runs`


def _runs(flat: Tensor, length: int) -> Tensor:
    """A view of the run that starts at each element, but for the last `_STRETCH` or so.

    One `unfold` would do, but the compiler would make an index for each element of each run.
    """
    return flat.unfold(0, _STRETCH + length - 1, _STRETCH).unfold(1, length, 1).flatten(0, 1)


def _moved_blocks(planes: Tensor, flow: Tensor) -> Tensor:
    batch, channels, height, width = planes.shape
    rows, columns = flow.shape[2:]
    side = height // rows

    def count(n: int) -> Tensor:
        return torch.arange(n, device=planes.device)

    # Axes from here on: batch, channel, block row, row in the block, block column, column in it.
    right, down = (flow[:, axis, None, :, None, :] * side for axis in (0, 1))
    whole_right, whole_down = right.floor(), down.floor()
    left = (count(columns) * side + whole_right.long()).clamp(-side, width) + side
    lines = count(rows)[:, None, None] * side + count(side + 1)[:, None] + whole_down.long()
    firsts = count(batch * channels).reshape(batch, channels, 1, 1, 1) * height
    padded = with_side_edges(planes, side, side + _STRETCH)
    starts = (firsts + lines.clamp(0, height - 1)) * padded.shape[-1] + left
    patches = _runs(padded.flatten(), side + 1)[starts]
    x, y = (right - whole_right)[..., None], (down - whole_down)[..., None]
    top, bottom = patches[..., :-1, :, :], patches[..., 1:, :, :]
    blocks = top[..., :-1] * ((1 - x) * (1 - y)) + top[..., 1:] * (x * (1 - y))
    return blocks + bottom[..., :-1] * ((1 - x) * y) + bottom[..., 1:] * (x * y)


def moved(planes: Tensor, flow: Tensor) -> Tensor:
    """Each block, taken from its own place plus its flow. It is bilinear, and edges repeat."""
    return _moved_blocks(planes, flow).reshape(planes.shape)


def change_since(before: Tensor, now: Tensor, flow: Tensor) -> Tensor:
    """`now - moved(before, flow)`, in one pass over the picture."""
    blocks = _moved_blocks(before, flow)
    return (now.reshape(blocks.shape) - blocks).reshape(now.shape)


def _lucas_kanade_step(now: Tensor, before: Tensor, rows: int, damping: Tensor) -> Tensor:
    """The flow that is left between two nearly aligned pictures, from each block's surroundings."""
    side = now.shape[2] // rows
    both = with_border(now + before)
    dx = (both[..., 1:-1, 2:] - both[..., 1:-1, :-2]) * 0.25
    dy = (both[..., 2:, 1:-1] - both[..., :-2, 1:-1]) * 0.25
    error = now - before
    products = [dx * dx, dx * dy, dy * dy, dx * error, dy * error]
    sums = torch.cat([pooled(product, side) for product in products], 1)
    xx, xy, yy, xe, ye = (blurred(sums) if side < 4 else 0.5 * (sums + blurred(sums))).split(1, 1)
    xx, yy = xx + damping, yy + damping
    step = torch.cat([yy * xe - xy * ye, xx * ye - xy * xe], 1) / (xx * yy - xy * xy)
    return torch.clamp(step, -1.5, 1.5) / side


def block_flow(now: Sequence[Tensor], before: Sequence[Tensor], noise: Tensor) -> Tensor:
    """From coarse to fine, on pyramids of luma from a quarter to a sixteenth of its size."""
    rows, damping = noise.shape[2], 0.02 * noise.square() + 2e-6
    flow = blurred(_lucas_kanade_step(now[2], before[2], rows, damping))
    flow = flow + _lucas_kanade_step(now[1], moved(before[1], flow), rows, damping)
    flow = flow + _lucas_kanade_step(now[0], moved(before[0], flow), rows, damping)
    # A still background beside a moving thing must not be dragged along with it.
    still, moving = (pooled((now[0] - x).square(), 4) for x in (before[0], moved(before[0], flow)))
    return flow * (4 * (still - moving) / (still + moving + 1e-7) + 0.6).clamp(0, 1)
