"""What the audio models are trained to minimise."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hopline.models.flow.tasks import EXPONENT, WINDOW
from hopline.models.spectral import Stft, compress, power

_RATE, _HOP = 16000, 256


@dataclass(frozen=True)
class Weights:
    magnitude: float = 0
    """Of compressed spectra."""
    complex: float = 0
    short: float = 0
    """Magnitudes again, through a window a quarter as long."""
    snr: float = 0
    envelope: float = 0
    """The correlation of third-octave envelopes."""
    audible: float = 0
    upper_log: float = 0
    """The log-spectral distance in the upper half of the band, in dB."""
    level: float = 0
    """Of each whole clip, and of its quarters of the band."""


class SoundLoss(nn.Module):
    """A model is judged by the sound that its spectrum makes, not by that spectrum as it stands."""

    third_octaves: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stft, self.short = Stft(WINDOW, _HOP), Stft(WINDOW // 4, _HOP // 4)
        self.audible = AudibleError()
        hertz = torch.fft.rfftfreq(WINDOW, 1 / _RATE)[:, None]
        edges = 150 * 2 ** ((torch.arange(16) - 0.5) / 3)
        self.register_buffer("third_octaves", ((hertz >= edges[:-1]) & (hertz < edges[1:])).float())

    def forward(self, audio: Tensor, clean: Tensor, weights: Weights) -> Tensor:
        scale = (clean.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        audio, clean = audio * scale, clean * scale
        heard, wanted = self.stft(audio), self.stft(clean)
        powers = power(heard) + 1e-7, power(wanted) + 1e-7

        def magnitudes(a: Tensor, b: Tensor) -> Tensor:
            return (a ** (EXPONENT / 2) - b ** (EXPONENT / 2)).square().mean()

        def upper_log() -> Tensor:
            a, b = ((each[..., 128:256] + 1e-7).log10() for each in powers)
            return 10 * ((a - b).square().mean(-1) + 1e-4).sqrt().mean()

        def level() -> Tensor:
            a, b = (each[..., :256].unflatten(-1, (4, -1)).sum((1, 3)) for each in powers)
            return (a.sum(1) / b.sum(1)).log().abs().mean() + 0.3 * (a / b).log().abs().mean()

        terms = {
            "magnitude": lambda: magnitudes(*powers),
            "complex": lambda: power(compress(heard, EXPONENT) - compress(wanted, EXPONENT)).mean(),
            "short": lambda: magnitudes(*(power(self.short(x)) + 1e-7 for x in (audio, clean))),
            "snr": lambda: 10 * ((audio - clean).square().mean(1) + 1e-3).log10().mean() + 30,
            "envelope": lambda: self._envelope_mismatch(*powers),
            "audible": lambda: self.audible(*powers),
            "upper_log": upper_log,
            "level": level,
        }
        used = [weight * terms[name]() for name, weight in vars(weights).items() if weight]
        return torch.stack(used).sum()

    def _envelope_mismatch(self, heard_power: Tensor, wanted_power: Tensor) -> Tensor:
        def segments(energy: Tensor) -> Tensor:
            envelopes = (energy @ self.third_octaves + 1e-4).sqrt().unfold(1, 24, 6)
            return envelopes - envelopes.mean(-1, keepdim=True)

        heard, wanted = segments(heard_power), segments(wanted_power)
        speaking = (wanted.square().mean((2, 3)) > 1e-2).float()
        correlation = torch.cosine_similarity(heard, wanted, -1, eps=1e-4).mean(-1)
        return ((1 - correlation) * speaking).sum() / (speaking.sum() + 1)


class AudibleError(nn.Module):
    """The difference in loudness in each critical band, with added sound counted over lost sound.

    It follows the outline of ITU-T P.862, the model behind PESQ, without its alignment stages.
    """

    bands: Tensor
    widths: Tensor
    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        hertz = torch.fft.rfftfreq(WINDOW, 1 / _RATE)
        bark = 13 * (0.00076 * hertz).atan() + 3.5 * (hertz / 7500).square().atan()
        band = (bark / 0.44).long().unique(return_inverse=True)[1]
        members = nn.functional.one_hot(band).float()
        centres = hertz @ members / members.sum(0)
        self.register_buffer("bands", members * (hertz > 90).float()[:, None])
        self.register_buffer("widths", torch.gradient(bark)[0] @ members)
        self.register_buffer("threshold", 0.4 + (450 / centres.clamp(min=30)) ** 6)

    def _loudness(self, energy: Tensor) -> Tensor:
        """Zwicker's law."""
        growth = (0.5 + 0.5 * energy / self.threshold) ** 0.23 - 1
        return 0.187 * (2 * self.threshold) ** 0.23 * growth.clamp(min=0)

    def forward(self, heard: Tensor, wanted: Tensor) -> Tensor:
        """Takes power spectra."""
        listening_level = 2.5e8 / (wanted[..., 11:104].sum(-1).mean(-1) + 1e-12)[:, None, None]
        heard, wanted = (energy * listening_level @ self.bands for energy in (heard, wanted))
        loud_heard, loud_wanted = self._loudness(heard), self._loudness(wanted)
        masked = 0.25 * torch.minimum(loud_heard, loud_wanted)
        error = ((loud_heard - loud_wanted).abs() - masked).clamp(min=0) * self.widths
        added = (((heard + 50) / (wanted + 50)) ** 1.2).clamp(max=12)
        overall = (error.square().sum(-1) * self.widths.sum() + 1e-6).sqrt()
        intrusive = (error * added * (added > 3)).sum(-1)

        def over_time(frames: Tensor) -> Tensor:
            syllables = (frames.clamp(max=60).unfold(1, 20, 10) ** 6).mean(-1) + 1e-6
            return (syllables ** (1 / 3)).mean(-1).sqrt().mean()

        return 0.1 * over_time(overall) + 0.031 * over_time(intrusive)
