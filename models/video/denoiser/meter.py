"""Finds how noisy a frame is, at each brightness."""

from __future__ import annotations

import torch
from torch import Tensor, nn

LEAST_NOISE = 0.3 / 255  # that of rounding to bytes
_BRIGHTNESSES = (0.05, 0.3, 0.55, 0.8)
_SIGNS, _OTHER_INPUTS = 9, 3


class NoiseMeter(nn.Module):
    """Each block guesses the noise, and says how sure it is: a flat or still one can tell best.

    The guesses are then averaged over the whole frame, among blocks of similar brightness.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(_SIGNS + _OTHER_INPUTS, width, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
        )
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, signs: Tensor, brightness: Tensor, share: Tensor, follows: Tensor) -> Tensor:
        """Logarithms of three levels for each block: of luma, of coarse luma and of coarse chroma.

        `signs` are sizes that grow with the noise. A coarse level is that of white noise which is
        as strong at a quarter size, so it is higher where the noise is clumped.
        """
        logs = (signs + LEAST_NOISE).log()
        first = logs[:, :1]
        seen = [first * 0.5 + 2, logs[:, 1:] - first, brightness * 2 - 1, share, follows]
        guess, sureness = self.head(self.body(torch.cat(seen, 1))).split([3, 1], 1)
        weight = (5 * (0.4 * sureness).tanh()).exp()
        centres = brightness.new_tensor(_BRIGHTNESSES)[:, None, None]
        distance = (brightness.clamp(_BRIGHTNESSES[0], _BRIGHTNESSES[-1]) - centres).abs()
        nearness = (1 - 4 * distance).clamp(min=0)
        # Every block counts a little everywhere, for brightnesses that the frame hardly has.
        votes = (nearness + 0.02) * weight
        sums = (votes[:, :, None] * (first + guess)[:, None]).sum((3, 4), keepdim=True)
        means = sums / votes.sum((2, 3), keepdim=True)[:, :, None]
        levels: Tensor = (means * nearness[:, :, None]).sum(1)
        return levels


def describe(levels: Tensor) -> Tensor:
    """The meter's result as a network's input: how strong the noise is, and of what kind."""
    return torch.cat([levels[:, :1] * 0.5 + 2, levels[:, 1:] - levels[:, :1]], 1)
