"""The remedies for single operations, padding and shapes work."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.remedies import Followed, assert_followed, steps
from support.streams import Net

pytestmark = pytest.mark.usefixtures("short_loop_searches")


def whole_blocks(x, size=4):
    return F.pad(x, (0, -x.shape[-1] % size))


def written(x, place):
    y = x.clone()
    y[..., place] = 0
    return y


def by_fft(x, size):
    spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(torch.tensor([1.0, 0.5, 0.2]), size)
    return torch.fft.irfft(spectrum, size)[..., : x.shape[-1]]


def warped(x, mode):
    pictures = x.permute(2, 0, 1)[..., None].expand(-1, 1, 2, 2)
    grid = torch.full((x.shape[-1], 1, 1, 2), 0.3)
    return F.grid_sample(pictures, grid, mode, align_corners=False).flatten()


def so_far(x):
    return x.cumsum(-1) / (steps(x) + 1)


CASES = [
    Followed("Make it causal", lambda x: x.flip(-1).cumsum(-1).flip(-1), lambda x: x.cumsum(-1)),
    Followed(
        "operations that the manual lists",
        lambda x: x.logcumsumexp(-1),
        lambda x: x.exp().cumsum(-1).log(),
    ),
    Followed(
        "condition on torch.arange",
        lambda x: written(x, slice(5)),
        lambda x: torch.where(steps(x) < 5, 0, x),
    ),
    Followed(
        "collect each turn's result in a list",
        lambda x: written(x, 3),
        lambda x: torch.where(steps(x) == 3, 0, x),
    ),
    Followed(
        "Keep the signal in tensors",
        lambda x: x if x[0, 0].max().item() > 0 else -x,
        lambda x: torch.where(x > 0, x, -x),
    ),
    Followed("Use torch.where.", lambda x: x[x > 0], lambda x: torch.where(x > 0, x, 0)),
    Followed(
        "Branch with torch.where",
        lambda x: x.tanh() if x.shape[-1] % 2 else x.sin(),
        lambda x: torch.where(steps(x) % 2 == 1, x.tanh(), x.sin()),
    ),
    Followed(
        "Remove that branch",
        lambda x: F.avg_pool1d(x, 9, 1, 4) if x.shape[-1] > 20 else x,
        lambda x: F.avg_pool1d(x, 9, 1, 4),
    ),
    Followed("Use a constant there", lambda x: x / x.shape[-1], lambda x: x / 100),
    Followed(
        "Build positions with torch.arange",
        lambda x: x * torch.linspace(0, 1, x.shape[-1]),
        lambda x: x * steps(x) / 100,
    ),
    Followed("a step for each step", lambda x: torch.ones(3), lambda x: torch.ones(3, 1, 1) * x),
    Followed("Return every step", lambda x: x[..., 2], lambda x: x + 0),
    Followed(
        "running_stats=True",
        lambda x: x - x.mean(-1, keepdim=True),
        options={"running_stats": True},
        equals=lambda x: x - so_far(x),
    ),
    Followed(
        "a norm over each frame",
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.layer_norm(x.mT, (2,), eps=0.1).mT,
    ),
    Followed("For dropout", lambda x: F.dropout(x), Net(lambda drop, x: drop(x) + 0, nn.Dropout())),
    Followed("Use hopline.noise", lambda x: torch.poisson(x.abs()), lambda x: hopline.noise(x)),
    Followed(
        "Pass the axis that grows", lambda x: hopline.noise(x, 1), lambda x: hopline.noise(x, 2)
    ),
    Followed(
        "Call .float() before it",
        lambda x: x.half().cumsum(-1).float(),
        lambda x: x.half().float().cumsum(-1),
    ),
    Followed(
        "Apply it to .real and .imag",
        lambda x: torch.complex(x, x).sin().real,
        lambda x: (z := torch.complex(x, x)).real.sin() * z.imag.cosh(),
    ),
    # Padding and shapes
    Followed("Shift with F.pad", lambda x: x.roll(1, -1), lambda x: F.pad(x, (1, -1))),
    Followed("Pad with zeros", lambda x: F.pad(x, (2, 0), "circular"), lambda x: F.pad(x, (2, 0))),
    Followed(
        "Use F.pad.",
        lambda x: torch.cat([x, torch.arange(4.0).reshape(1, 2, 2)], -1),
        lambda x: F.pad(x, (0, 2)),
    ),
    Followed(
        "Trim in a second step",
        lambda x: F.pad(x, (2, -1), "reflect"),
        lambda x: F.pad(x, (2, 0), "reflect")[..., :-1],
    ),
    Followed("put the rest at the end", lambda x: F.pad(x, (-x.shape[-1] % 4, 0)), whole_blocks),
    Followed(
        "Pad to a multiple of a fixed size",
        lambda x: F.pad(x, (0, math.isqrt(x.shape[-1]))),
        whole_blocks,
    ),
    Followed(
        "frames of a fixed size",
        lambda x: x.view(1, 2, -1, 2 - x.shape[-1] % 2),
        lambda x: whole_blocks(x).unflatten(-1, (-1, 4)).mT,
    ),
    Followed(
        "Keep time on an axis of its own",
        lambda x: x.flatten(1).cumsum(-1).view_as(x),
        lambda x: x.cumsum(-1),
    ),
    Followed(
        "Use a whole scale_factor",
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.interpolate(x, scale_factor=3)[..., ::2],
    ),
    Followed(
        "use the bilinear or nearest mode",
        lambda x: warped(x, "bicubic"),
        lambda x: warped(x, "bilinear"),
    ),
    Followed(
        "Multiply unfolded frames",
        lambda x: F.conv1d(torch.ones(1, 1, 3), x[0].T[:, None]),
        lambda x: torch.ones(3).unfold(0, 2, 1) @ x[0],
    ),
    Followed(
        "Cut it into frames first",
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: torch.fft.rfft(x.unfold(-1, 8, 4)).abs().mT,
    ),
    Followed(
        "Cut frames with Tensor.unfold",
        lambda x: x.as_strided((x.shape[-1], 8), (1, 1)).T,
        lambda x: x.unfold(-1, 8, 1).mT,
    ),
    Followed(
        "plus the filter's",
        lambda x: by_fft(x, x.shape[-1]),
        lambda x: by_fft(x, x.shape[-1] + 3),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.words)
def test_a_model_that_follows_the_remedy_streams(case):
    assert_followed(case)
