"""Motion between frames, and scene cuts. Frames here are (batch, channels, height, width)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_CUT = 0.45  # unrelated pictures score about 0.7 or more, and brisk motion about 0.3


def padded_to(frames: Tensor, multiple: int) -> Tensor:
    """Repeats the right and bottom edges. The last two axes are height and width."""
    for axis in (-1, -2):
        if missing := -frames.shape[axis] % multiple:
            edge = frames.narrow(axis, frames.shape[axis] - 1, 1)
            frames = torch.cat([frames, *[edge] * missing], axis)
    return frames


def enlarged(x: Tensor, factor: int) -> Tensor:
    """Each pixel, repeated."""
    *batch, height, width = x.shape
    return (
        x[..., None, :, None]
        .expand(*batch, height, factor, width, factor)
        .flatten(-2)
        .flatten(-3, -2)
    )


def smoothed(x: Tensor, taps: tuple[float, ...] = (1, 2, 1)) -> Tensor:
    height, width = x.shape[-2:]
    x = F.pad(x, (len(taps) // 2,) * 4, "replicate")
    for axis, size in ((-2, height), (-1, width)):
        terms = [x.narrow(axis, at, size) * (tap / sum(taps)) for at, tap in enumerate(taps)]
        x = sum(terms[1:], terms[0])
    return x


def warp(frame: Tensor, flow: Tensor) -> Tensor:
    """Each pixel is taken from its own place plus `flow`: (x, y), in pixels."""
    height, width = frame.shape[-2:]
    across = (flow[:, 0] + torch.arange(width, device=flow.device)) * (2 / max(width - 1, 1))
    rows = torch.arange(height, device=flow.device)[:, None]
    down = (flow[:, 1] + rows) * (2 / max(height - 1, 1))
    grid = torch.stack([across - 1, down - 1], -1)
    return F.grid_sample(frame, grid, padding_mode="border", align_corners=True)


def _refined(now: Tensor, before: Tensor, flow: Tensor, damping: Tensor | float) -> Tensor:
    """One step of Lucas and Kanade's method, over a window of 5 × 5."""
    moved = warp(before, flow)
    both = F.pad(now + moved, (1, 1, 1, 1), "replicate")
    dx = (both[..., 1:-1, 2:] - both[..., 1:-1, :-2]) * 0.25
    dy = (both[..., 2:, 1:-1] - both[..., :-2, 1:-1]) * 0.25
    error = now - moved
    products = torch.cat([dx * dx, dx * dy, dy * dy, dx * error, dy * error], 1)
    xx, xy, yy, xe, ye = smoothed(products, (1, 1, 1, 1, 1)).split(1, 1)
    xx, yy = xx + damping, yy + damping
    change = torch.cat([yy * xe - xy * ye, xx * ye - xy * xe], 1) / (xx * yy - xy * xy)
    return flow + change.clamp(-1.5, 1.5)  # type: ignore[no-any-return]


def estimate_flow(now: Tensor, before: Tensor, levels: int, damping: Tensor | float) -> Tensor:
    """The flow that warps `before` onto `now`, coarse to fine. Sides must halve `levels` times."""
    if not levels:
        flow = _refined(now, before, now.new_zeros(len(now), 2, *now.shape[2:]), damping)
    else:
        coarse = estimate_flow(F.avg_pool2d(now, 2), F.avg_pool2d(before, 2), levels - 1, damping)
        flow = smoothed(enlarged(coarse * 2, 2))
    return _refined(now, before, flow, damping)


def is_cut(now: Tensor, before: Tensor) -> Tensor:
    """Whether two small luma pictures differ by about as much as each varies within itself."""

    def size(x: Tensor) -> Tensor:
        return x.abs().mean((1, 2, 3), keepdim=True)

    variation = sum(size(x - x.mean((1, 2, 3), keepdim=True)) for x in (now, before))
    return size(now - before) > _CUT * (variation + 0.02)
