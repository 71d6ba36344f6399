"""A restorer's first stage: a causal U-Net that estimates a mask."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.flow.tasks import BINS, FlowConfig
from hopline.models.spectral import bands_around

FOLD = 4  # neighbouring bins share one position, as channels
POSITIONS = BINS // FOLD
_PITCH_BINS = 96  # up to 3 kHz, where a voice's harmonics stand apart
_OVERVIEW_OF_BAND = 16  # channels of each band that the overview reads and writes


def fold_bins(features: list[Tensor]) -> Tensor:
    """Features of (batch, time, bins) to (batch, channels, time, positions)."""
    return torch.stack(features, -1).unflatten(2, (POSITIONS, FOLD)).flatten(3).permute(0, 3, 1, 2)  # type: ignore[no-any-return]


def unfold_bins(channels: Tensor) -> Tensor:
    """(batch, channels, time, positions) to (batch, time, bins, features)."""
    return channels.permute(0, 2, 3, 1).unflatten(3, (FOLD, -1)).flatten(2, 3)  # type: ignore[no-any-return]


def _conv_unit(inputs: int, outputs: int, width: int = 3) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, (1, width), padding=(0, width // 2), bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


def _warped_bands(bands: int) -> Tensor:
    """Triangular (bands, positions) filters, narrow at the low end where speech has detail."""
    centres = torch.linspace(0, 1, bands)
    centres = (bands - 1) * centres + (POSITIONS - bands) * centres**2.6
    return bands_around(centres, torch.arange(POSITIONS))


def _interleaved(lstm: nn.LSTM, x: Tensor, stride: int) -> Tensor:
    """An LSTM over (time, batch, width) in which each frame follows the one `stride` before it."""
    if stride == 1:
        return lstm(x)[0]  # type: ignore[no-any-return]
    if torch.is_grad_enabled():  # the same sums, far faster to train, but a stream would wait
        folded = F.pad(x, (0, 0, 0, 0, 0, -len(x) % stride)).unflatten(0, (-1, stride))
        return lstm(folded.flatten(1, 2))[0].reshape(-1, *x.shape[1:])[: len(x)]  # type: ignore[no-any-return]
    from_input, from_state, bias, more_bias = lstm.parameters()

    def step(waiting: tuple[Tensor, ...], frame: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        hidden, cell, *others = waiting
        enter, keep, new, leave = (frame + F.linear(hidden, from_state)).chunk(4, -1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        return (*others, hidden, cell), hidden

    start = tuple(x.new_zeros(x.shape[1:]) for _ in range(2 * stride))
    return hopline.scan(step, start, F.linear(x, from_input, bias + more_bias), 0)  # type: ignore[no-any-return]


class BandBlock(nn.Module):
    """An LSTM along time that all bands share, then a gated mix across the bands."""

    def __init__(self, bands: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.memory_norm, self.mix_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.memory = nn.LSTM(width, width)  # trains faster than a GRU on a CPU
        self.recall = nn.Linear(width, width)
        self.value, self.gate = nn.Linear(width, width), nn.Linear(width, width)
        self.across = nn.Parameter(0.5 * torch.eye(bands) + 0.1 * torch.randn(bands, bands))
        self.merge = nn.Linear(width, width)
        # A block adds nothing at first, so more can be put into a model that is already trained.
        for parameter in (*self.recall.parameters(), *self.merge.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:  # (time, batch, bands, width)
        remembered = _interleaved(self.memory, self.memory_norm(x).flatten(1, 2), self.stride)
        x = x + self.recall(remembered).reshape(x.shape)
        normed = self.mix_norm(x)
        mixed = self.value(normed) * (self.across @ F.silu(self.gate(normed)) + 1)
        return x + self.merge(mixed)  # type: ignore[no-any-return]


class _Overview(nn.Module):
    """An LSTM that hears the whole frame at once, bin by bin.

    The blocks work band by band, and the bands are too wide to show harmonics. This can follow a
    voice's pitch, and tell it from other sound by how all the bands move together.
    """

    def __init__(self, bands: int, width: int, size: int, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _OVERVIEW_OF_BAND))
        self.read = nn.Linear(bands * _OVERVIEW_OF_BAND + 2 * _PITCH_BINS, size)
        self.norm = nn.LayerNorm(size)
        self.memory = nn.LSTM(size, size)
        self.to_bands = nn.Linear(size, bands * _OVERVIEW_OF_BAND)
        self.to_bins = nn.Linear(size, BINS)
        self.widen = nn.Linear(_OVERVIEW_OF_BAND, width)
        self.deepen = nn.Linear(FOLD, channels)
        # It adds nothing at first, so a model that was trained without it can be trained further.
        for parameter in (*self.widen.parameters(), *self.deepen.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, bands: Tensor, magnitude: Tensor, excess: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to the bands, and to the decoder's (time, batch, positions, channels)."""
        harmonics = [2 * magnitude[..., :_PITCH_BINS], excess[..., :_PITCH_BINS]]
        seen = [self.squeeze(bands).flatten(2), *(bins.transpose(0, 1) for bins in harmonics)]
        heard = self.norm(self.read(torch.cat(seen, -1)))
        heard = heard + 2 * self.memory(heard)[0]
        for_bands = self.to_bands(heard).unflatten(2, (-1, _OVERVIEW_OF_BAND))
        for_bins = self.to_bins(heard).unflatten(2, (POSITIONS, FOLD))
        return self.widen(for_bands), self.deepen(for_bins)


class Predictor(nn.Module):
    """Per-bin features to two values a bin, and the decoder's features for the flow to reuse."""

    def __init__(self, features: int, config: FlowConfig, stride: int) -> None:
        super().__init__()
        channels, bands, width = config.channels, config.bands, config.width
        filters = _warped_bands(bands)
        self.stem = _conv_unit(features * FOLD, channels)
        self.encode = _conv_unit(channels, channels)
        self.to_bands = nn.Parameter(filters / filters.sum(1, keepdim=True))
        self.widen = nn.Linear(channels, width)
        self.band_identity = nn.Parameter(0.1 * torch.randn(bands, width))
        self.blocks = nn.Sequential(
            *(BandBlock(bands, width, stride) for _ in range(config.blocks))
        )
        self.overview = (
            _Overview(bands, width, config.overview, channels) if config.overview else None
        )
        self.narrow = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, channels))
        self.from_bands = nn.Parameter(filters.T.contiguous())
        self.decode = _conv_unit(channels, channels)
        self.refine = _conv_unit(channels, channels, width=1)
        self.head = nn.Conv2d(channels, 2 * FOLD, (1, 3), padding=(0, 1))

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        shallow = self.stem(fold_bins(features))
        deep = self.encode(shallow)
        bands = self.widen(self.to_bands @ deep.permute(2, 0, 3, 1)) + self.band_identity
        if self.overview:
            first, *others = self.blocks
            bands = first(bands)
            for_bands, for_positions = self.overview(bands, *features[:2])
            bands = bands + for_bands
            for block in others:
                bands = block(bands)
            context = self.from_bands @ self.narrow(bands) + for_positions
        else:
            context = self.from_bands @ self.narrow(self.blocks(bands))
        hidden = self.refine(self.decode(deep + context.permute(1, 3, 0, 2)) + shallow)
        gain, turn = unfold_bins(self.head(hidden)).unbind(-1)
        return gain, turn, hidden
