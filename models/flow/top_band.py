"""The part of a full-band restorer that cleans the sound above 8 kHz."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hopline.models.flow.model import above_average
from hopline.models.flow.predictor import BandBlock
from hopline.models.flow.tasks import BINS
from hopline.models.spectral import bands_around, power

_WIDTH, _BLOCKS = 24, 2
_LOW_GROUPS = 8  # the band below is summed up in this many groups, of 1 kHz each


def _band_filters(bins: int, bands: int) -> Tensor:
    """Triangular (bands, top bins) filters, wider with frequency. In each bin they sum to one."""
    centres = BINS * ((bins - 1) / BINS) ** torch.linspace(0, 1, bands)
    return bands_around(centres, torch.arange(BINS, bins))


def _log_power(energy: Tensor, level: Tensor) -> Tensor:
    """About -1 for silence and 1 at the signal's own level."""
    return 1 + (energy / level.square() + 1e-7).log() / 8


class TopBand(nn.Module):
    """Gives each band above 8 kHz a gain. Speech has no harmonics there, so bands are fine enough.

    It sees what the predictor kept of the band below, which shows when someone speaks. It uses
    nothing else of the predictor, so the two can be trained apart, each at its own sample rate.
    """

    spread: Tensor
    gather: Tensor

    def __init__(self, bins: int, bands: int) -> None:
        super().__init__()
        filters = _band_filters(bins, bands)
        self.register_buffer("spread", filters, persistent=False)
        gather = (filters / filters.sum(1, keepdim=True)).T.contiguous()
        self.register_buffer("gather", gather, persistent=False)
        self.read_below = nn.Sequential(
            nn.Linear(3 * _LOW_GROUPS, 2 * _WIDTH), nn.SiLU(), nn.Linear(2 * _WIDTH, _WIDTH)
        )
        self.read_band = nn.Linear(4, _WIDTH)
        self.band_identity = nn.Parameter(0.1 * torch.randn(bands, _WIDTH))
        self.blocks = nn.Sequential(*(BandBlock(bands, _WIDTH, 1) for _ in range(_BLOCKS)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, 1)
        # Untrained, every band gets the gain of the highest kilohertz below.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, noisy: Tensor, clean_below: Tensor, level: Tensor) -> Tensor:
        """Takes the whole noisy spectrum, and its cleaned low bins. Gives the whole clean one."""
        noisy_below, top = noisy[..., :BINS], noisy[..., BINS:]
        before, after = (
            power(spectrum).unflatten(-1, (_LOW_GROUPS, -1)).mean(-1)
            for spectrum in (noisy_below, clean_below)
        )
        gains_below = ((after + 1e-20) / (before + 1e-20)).sqrt().clamp(0.01, 0.99)
        below = torch.cat([_log_power(before, level), _log_power(after, level), gains_below], -1)

        energy = power(top) @ self.gather
        loudness = _log_power(energy, level)
        # The first column only tells the running mean when there is sound at all.
        excess = above_average(torch.cat([level.square(), energy], -1), level, 1)[..., 1:]
        slope = loudness - _log_power(before[..., -1:], level)
        features = torch.stack([loudness, excess, excess.tanh(), 2 * slope], -1)

        x = self.read_band(features) + self.read_below(below)[:, :, None] + self.band_identity
        x = self.blocks(x.transpose(0, 1)).transpose(0, 1)
        start = gains_below[..., -1:]
        gains = (3 * self.head(self.norm(x))[..., 0] + (start / (1 - start)).log()).sigmoid()
        return torch.cat([clean_below, top * (gains @ self.spread)], -1)
