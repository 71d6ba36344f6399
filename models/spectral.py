"""Short-time Fourier transforms that reconstruct every sample, edges included."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEL_FLOOR = 1e-5  # added to each band before its logarithm
_NEWTON_STEPS = 6


def root_hann(size: int) -> Tensor:
    return torch.hann_window(size, dtype=torch.float64).sqrt().float()


def analysis_taper(window: int, synthesis: int) -> Tensor:
    """Root-Hann. With a shorter `synthesis`, it rises slowly and falls in half of that."""
    if synthesis == window:
        return root_hann(window)
    fall = synthesis // 2
    return torch.cat([root_hann(2 * (window - fall))[: window - fall], root_hann(2 * fall)[fall:]])


class Stft(nn.Module):
    """(channels, samples) to complex (channels, frames, bins), root-Hann and orthonormal.

    Both ends are padded until every sample has full overlap.
    """

    taper: Tensor

    def __init__(self, window: int, hop: int, synthesis: int | None = None) -> None:
        """Only the last `synthesis` samples of a frame will be played, which cuts the latency."""
        super().__init__()
        self.window, self.hop, self.synthesis = window, hop, synthesis or window
        self.register_buffer("taper", analysis_taper(window, self.synthesis), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        padded = F.pad(audio, (self.window - self.hop, self.synthesis - 1))
        frames = padded.unfold(-1, self.window, self.hop)
        spectrum: Tensor = torch.fft.rfft(frames * self.taper, norm="ortho")
        return spectrum


class OverlapAdd(nn.Module):
    """(channels, frames, window) to (channels, samples), on the time axis that `Stft` read."""

    def __init__(self, window: int, hop: int) -> None:
        super().__init__()
        self.window, self.hop = window, hop

    def forward(self, frames: Tensor) -> Tensor:
        size = (1, (frames.shape[1] - 1) * self.hop + self.window)
        audio = F.fold(frames.transpose(1, 2), size, (1, self.window), stride=(1, self.hop))
        return audio[:, 0, 0, self.window - self.hop :]


def crossfade(synthesis: int, hop: int) -> Tensor:
    """Each frame's share of the samples that it overlaps, at any hop up to half its length."""
    fade = root_hann(synthesis).square()
    overlap = F.pad(fade, (0, -synthesis % hop)).reshape(-1, hop).sum(0)
    return fade / overlap.repeat(-(-synthesis // hop))[:synthesis]


class Istft(nn.Module):
    """The inverse of `Stft`. Its output runs past the original length: trim it to that."""

    taper: Tensor

    def __init__(self, window: int, hop: int, synthesis: int | None = None) -> None:
        super().__init__()
        self.window, self.synthesis = window, synthesis or window
        self.overlap_add = OverlapAdd(self.synthesis, hop)
        analysed = analysis_taper(window, self.synthesis)[-self.synthesis :]
        taper = crossfade(self.synthesis, hop) / analysed.clamp(min=1e-20)
        self.register_buffer("taper", taper, persistent=False)

    def forward(self, spectrum: Tensor) -> Tensor:
        frames = torch.fft.irfft(spectrum, n=self.window, norm="ortho")[..., -self.synthesis :]
        audio: Tensor = self.overlap_add(frames * self.taper)
        return audio


def power(spectrum: Tensor) -> Tensor:
    """Of a complex spectrum, or of its magnitudes."""
    if not spectrum.is_complex():
        return spectrum.square()
    return spectrum.real.square() + spectrum.imag.square()


def compress(spectrum: Tensor, exponent: float, floor: float = 1e-7) -> Tensor:
    """Raise magnitudes to `exponent`, keeping phase. `floor` sits above rounding noise."""
    return spectrum * (power(spectrum) + floor) ** ((exponent - 1) / 2)


def expand(compressed: Tensor, exponent: float, floor: float = 1e-7) -> Tensor:
    """The inverse of `compress`, near its floor too, for an exponent from 0.1 to 1."""
    target = power(compressed)
    # We need the spectrum's power plus the floor, which has no closed form. Far above the floor
    # the first guess is right already, and near it Newton's method closes in from below.
    total = target.clamp(min=floor**exponent) ** (1 / exponent)
    for _ in range(_NEWTON_STEPS):
        error = total - floor - target * total ** (1 - exponent)
        total = total - error / (exponent + (1 - exponent) * floor / total)
    return compressed * total ** ((1 - exponent) / 2)


def mel_filters(rate: float, window: int, bands: int, low_hz: float, high_hz: float) -> Tensor:
    """(bands, bins). Slaney's scale is linear up to 1 kHz, at 15 mels, and logarithmic above."""
    per_mel = math.log(6.4) / 27

    def to_mel(hertz: float) -> float:
        return hertz * 0.015 if hertz < 1000 else 15 + math.log(hertz / 1000) / per_mel

    mels = torch.linspace(to_mel(low_hz), to_mel(high_hz), bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels / 0.015, 1000 * ((mels - 15) * per_mel).exp())
    filters = _triangles(edges, torch.fft.rfftfreq(window, 1 / rate))
    return (filters * 2 / (edges[2:] - edges[:-2])[:, None]).float()


def _triangles(edges: Tensor, points: Tensor) -> Tensor:
    """Row i rises from `edges[i]` to one at the next edge, and falls to the one after."""
    low, centre, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    rising, falling = (points - low) / (centre - low), (high - points) / (high - centre)
    return torch.minimum(rising, falling).clamp(min=0)


def bands_around(centres: Tensor, points: Tensor) -> Tensor:
    """Triangular (bands, points) filters. Between the outer centres, they sum to one."""
    return _triangles(torch.cat([centres[:1] - 1, centres, centres[-1:] + 1]), points)
