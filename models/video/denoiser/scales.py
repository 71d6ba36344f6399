"""Between the sizes of a picture. The last two axes are height and width.

torch has most of these. They are spelt so that the compiled loops run along whole rows, and so that
the arithmetic before and after them is fused in, since a full-size picture is slow to store.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def pooled(x: Tensor, factor: int) -> Tensor:
    """The mean of each square."""
    if factor == 1:
        return x
    return F.avg_pool2d(in_bands(x, x.shape[-2] // factor).sum(-2), (1, factor)) * (1 / factor)


def halved(x: Tensor) -> Tensor:
    """As `pooled` by 2, and quicker for a picture that is stored already."""
    rows = x.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2)).unbind(-3)
    (a, b), (c, d) = (row.unbind(-1) for row in rows)
    mean: Tensor = (a + b + c + d) * 0.25
    return mean


def pyramid(x: Tensor, levels: int) -> list[Tensor]:
    """`x`, and then ever smaller halves."""
    return [x, *pyramid(halved(x), levels - 1)] if levels > 1 else [x]


def merged(fine: Tensor, coarse: Tensor) -> Tensor:
    """The rectified sum of a network's layer and one of half its size."""
    squares = fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)) + coarse[:, :, :, None, :, None]
    return F.relu(squares).flatten(4).flatten(2, 3)


def in_bands(x: Tensor, count: int) -> Tensor:
    """(..., count, rows in a band, width). `flatten(-3, -2)` undoes it."""
    return torch.unflatten(x, -2, (count, -1))


def for_bands(coarse: Tensor, width: int) -> Tensor:
    """A smaller picture, shaped to broadcast over a larger one that is `in_bands`."""
    repeated = coarse[..., None].expand(*coarse.shape, width // coarse.shape[-1])
    return repeated.flatten(-2).unsqueeze(-2)


def with_side_edges(x: Tensor, left: int, right: int) -> Tensor:
    """Repeats the first and last column."""
    rows = x.shape[:-1]
    return torch.cat([x[..., :1].expand(*rows, left), x, x[..., -1:].expand(*rows, right)], -1)


def with_border(x: Tensor) -> Tensor:
    """Repeats all four edges once."""
    return with_side_edges(F.pad(x, (0, 0, 1, 1), "replicate"), 1, 1)


def blurred(x: Tensor) -> Tensor:
    """By (1, 2, 1) along both axes."""
    x = F.pad(x, (0, 0, 1, 1), "replicate")
    x = with_side_edges(x[..., :-2, :] + 2 * x[..., 1:-1, :] + x[..., 2:, :], 1, 1)
    return (x[..., :-2] + 2 * x[..., 1:-1] + x[..., 2:]) * (1 / 16)


def doubled(x: Tensor) -> Tensor:
    """Bilinear."""
    x = with_border(x)
    middle = x[..., 1:-1] * 0.75
    x = torch.stack([middle + x[..., :-2] * 0.25, middle + x[..., 2:] * 0.25], -1).flatten(-2)
    above, below = x.new_tensor([[0.25], [0]]), x.new_tensor([[0], [0.25]])
    x = x.unsqueeze(-2)
    rows = x[..., :-2, :, :] * above + x[..., 1:-1, :, :] * 0.75 + x[..., 2:, :, :] * below
    return rows.flatten(-3, -2)


def roughness(x: Tensor, factor: int) -> Tensor:
    """The mean size of the finest diagonal detail in each square, which is mostly noise."""
    top, bottom = (in_bands(x[..., row::2, :], x.shape[-2] // factor) for row in (0, 1))
    detail = (top[..., 1:] - bottom[..., 1:] - top[..., :-1] + bottom[..., :-1]).abs().mean(-2)
    return F.avg_pool2d(with_side_edges(detail, 0, 1), (1, factor)) * 0.5


def squashed(ratio: Tensor) -> Tensor:
    """A size in units of the noise, as a network's input. Far above 1, all sizes are alike."""
    return 3 - 8 / (ratio + 2)
