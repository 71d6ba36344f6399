"""A velocity network that finds a spectrum's phase from its magnitudes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.transformer import CausalTransformer

BINS, PAIRS, NEIGHBOURS = 256, 128, 8


def shifted(x: Tensor, frames: int, bins: int) -> Tensor:
    """What each bin's neighbour held, some frames earlier and some bins lower."""
    return F.pad(x, (bins, -bins, frames, -frames))


def paired(x: Tensor) -> Tensor:
    """(batch, time, bins, values) to (batch, channels, time, pairs of bins)."""
    return x.reshape(*x.shape[:2], PAIRS, -1).permute(0, 3, 1, 2)


def causal(conv: nn.Module, x: Tensor) -> Tensor:
    """These convolutions pad time at both ends. Without the last frames, none looks ahead."""
    y: Tensor = conv(x)
    return y[:, :, : x.shape[2]]


class Velocity(nn.Module):
    """It predicts where the path ends. Each bin's phase is a weighted vote of its neighbours'."""

    def __init__(self, channels: int = 32, width: int = 64) -> None:
        super().__init__()
        self.read_bins = nn.Conv2d(4, channels, (3, 5), padding=2)
        self.read_frame = nn.Linear(BINS, width)
        self.transformer = CausalTransformer(width, heads=4, layers=2, window=16)
        self.to_pairs = nn.Linear(width, 2 * PAIRS)
        self.mix = nn.Conv2d(channels + 2, 2 * channels, (1, 3), padding=(0, 1))
        self.read_angles = nn.Conv2d(4 * NEIGHBOURS, channels, 1)
        self.read_time = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, channels))
        self.layers = nn.ModuleList(
            nn.Conv2d(channels, channels, (2, 3), padding=(1, gap), dilation=(1, gap))
            for gap in (1, 2, 1)
        )
        self.head = nn.Conv2d(channels, 4 * (NEIGHBOURS + 1), 1)

    def forward(self, x: Tensor, t: Tensor, magnitude: Tensor) -> Tensor:
        x, magnitude = x[..., :BINS], magnitude[..., :BINS]  # all three are (batch, time, bins)

        # This part depends on neither x nor t, so a stream computes it once for all calls.
        loudness = 1.5 + (magnitude + 0.01).log()
        local = causal(self.read_bins, paired(torch.stack([3 * magnitude, 2 * loudness], -1)))
        context = self.to_pairs(self.transformer(self.read_frame(loudness)))
        known = torch.cat([F.silu(local), paired(context)], 1)
        features, gate = self.mix(known).chunk(2, 1)

        # Only phase differences mean anything. At half overlap, odd bins turn by π each frame.
        left = 1 - t[:, None, None]
        phase = x * (x.real.square() + x.imag.square() + 0.01 * left.square() + 1e-4).rsqrt()
        turned = phase * (1 - 2 * (torch.arange(BINS, device=x.device) % 2))
        beside = [shifted(phase, 0, bins) for bins in (-2, -1, 1, 2)]
        before = [shifted(turned, 1, bins) for bins in (-1, 0, 1)]
        neighbours = torch.stack([*beside, *before, shifted(phase, 2, 0)], -1)
        angles = paired(torch.view_as_real(neighbours * phase.conj()[..., None]))

        hidden = features + 3 * self.read_angles(angles) * (1 + gate)
        time = self.read_time(4 * t[:, None] - 2)[..., None, None]
        for layer in self.layers:
            hidden = hidden + causal(layer, F.silu(hidden + time))
        taps = self.head(F.silu(hidden)).permute(0, 2, 3, 1).reshape(*x.shape, -1, 2)
        weights = torch.complex(taps[..., 0], taps[..., 1])

        # A bin's own phase counts for more as the noise fades, and the sum's size is its certainty.
        own = x * magnitude * 32 * (1 - left) / (left.square() + 0.02) * taps[..., -1, 0].exp()
        vote = own + (neighbours * weights[..., :-1]).sum(-1) / (left.square() + 0.2)
        end = vote * (magnitude * (vote.real.square() + vote.imag.square() + 2.5).rsqrt())
        return F.pad(end, (0, 1))
