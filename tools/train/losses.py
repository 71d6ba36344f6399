"""What the audio models are trained to minimise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hopline.models.flow.tasks import EXPONENT, WINDOW
from hopline.models.spectral import Stft, compress, power
from hopline.tools.train.hearing import AudibleError
from hopline.tools.train.voices import RATE

_HOP = 256


@dataclass(frozen=True)
class Weights:
    """What each term of `SoundLoss` counts for. A term at zero is not computed."""

    magnitude: float = 0
    """Of compressed spectra."""
    complex: float = 0
    lost: float = 0
    """Magnitudes again, but only where they fall short: a voice that was taken for noise."""
    short: float = 0
    """Magnitudes again, through a window a quarter as long."""
    snr: float = 0
    envelope: float = 0
    """The correlation of third-octave envelopes."""
    audible: float = 0
    adapted: float = 0
    """As `audible`, but sparing a steady change of tone or level."""
    upper_log: float = 0
    """The log-spectral distance in the upper half of the band, in dB."""
    level: float = 0
    """Of each whole clip, and of its quarters of the band."""
    octaves: float = 0
    """The octaves' power up to 5.7 kHz over the whole clip, in dB. It keeps level and tone."""
    top_octave: float = 0
    """The same above 5.7 kHz. A model that must invent that band does better with little of it."""


class SoundLoss(nn.Module):
    """A model is judged by the sound that its spectrum makes, not by that spectrum as it stands."""

    octaves: Tensor
    third_octaves: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stft, self.short = Stft(WINDOW, _HOP), Stft(WINDOW // 4, _HOP // 4)
        self.audible = AudibleError()
        hertz = torch.fft.rfftfreq(WINDOW, 1 / RATE)[:, None]
        edges = 125 * 2 ** (torch.arange(8) - 0.5)
        self.register_buffer("octaves", ((hertz >= edges[:-1]) & (hertz < edges[1:])).float())
        edges = 150 * 2 ** ((torch.arange(16) - 0.5) / 3)
        self.register_buffer("third_octaves", ((hertz >= edges[:-1]) & (hertz < edges[1:])).float())

    def forward(self, audio: Tensor, clean: Tensor, weights: Weights) -> Tensor:
        scale = (clean.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        audio, clean = audio * scale, clean * scale
        heard, wanted = self.stft(audio), self.stft(clean)
        powers = power(heard) + 1e-7, power(wanted) + 1e-7

        def magnitudes(a: Tensor, b: Tensor) -> Tensor:
            return (a ** (EXPONENT / 2) - b ** (EXPONENT / 2)).square().mean()

        def lost() -> Tensor:
            made, whole = (each ** (EXPONENT / 2) for each in powers)
            return (whole - made).relu().square().mean()

        def upper_log() -> Tensor:
            a, b = ((each[..., 128:256] + 1e-7).log10() for each in powers)
            return 10 * ((a - b).square().mean(-1) + 1e-4).sqrt().mean()

        def level() -> Tensor:
            a, b = (each[..., :256].unflatten(-1, (4, -1)).sum((1, 3)) for each in powers)
            whole: Tensor = (a.sum(1) / b.sum(1)).log().abs().mean()
            quarters: Tensor = (a / b).log().abs().mean()
            return whole + 0.3 * quarters

        def octaves(bands: Tensor) -> Tensor:
            made, whole = (each.mean(1) @ bands + 1e-3 for each in powers)
            return (10 * (made / whole).log10()).abs().mean()

        terms: dict[str, Callable[[], Tensor]] = {
            "magnitude": lambda: magnitudes(*powers),
            "complex": lambda: power(compress(heard, EXPONENT) - compress(wanted, EXPONENT)).mean(),
            "lost": lost,
            "short": lambda: magnitudes(*(power(self.short(x)) + 1e-7 for x in (audio, clean))),
            "snr": lambda: 10 * ((audio - clean).square().mean(1) + 1e-3).log10().mean() + 30,
            "envelope": lambda: self._envelope_mismatch(*powers),
            "audible": lambda: self.audible(*powers),
            "adapted": lambda: self.audible.adapted(*(self._hann_power(x) for x in (audio, clean))),
            "upper_log": upper_log,
            "level": level,
            "octaves": lambda: octaves(self.octaves[:, :-1]),
            "top_octave": lambda: octaves(self.octaves[:, -1:]),
        }
        used = [weight * terms[name]() for name, weight in vars(weights).items() if weight]
        return torch.stack(used).sum()

    def _hann_power(self, audio: Tensor) -> Tensor:
        frames = audio.unfold(1, WINDOW, _HOP) * self.stft.taper.square()
        return power(torch.fft.rfft(frames, norm="ortho")) + 1e-9

    def _envelope_mismatch(self, heard_power: Tensor, wanted_power: Tensor) -> Tensor:
        def segments(energy: Tensor) -> Tensor:
            envelopes = (energy @ self.third_octaves + 1e-4).sqrt().unfold(1, 24, 6)
            return envelopes - envelopes.mean(-1, keepdim=True)

        heard, wanted = segments(heard_power), segments(wanted_power)
        speaking = (wanted.square().mean((2, 3)) > 1e-2).float()
        correlation = torch.cosine_similarity(heard, wanted, -1, eps=1e-4).mean(-1)
        return ((1 - correlation) * speaking).sum() / (speaking.sum() + 1)
