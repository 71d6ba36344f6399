"""What the denoiser is trained to minimise."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hopline.models.denoiser import EXPONENT, HOP, RATE, WINDOW
from hopline.models.spectral import Istft, Stft, compress, power


class SpeechLoss(nn.Module):
    """Compressed spectral error, signal-to-noise ratio and band-envelope correlation."""

    third_octaves: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stft, self.istft = Stft(WINDOW, HOP), Istft(WINDOW, HOP)
        hertz = torch.fft.rfftfreq(WINDOW, 1 / RATE)[:, None]
        edges = 150 * 2 ** ((torch.arange(16) - 0.5) / 3)
        self.register_buffer("third_octaves", ((hertz >= edges[:-1]) & (hertz < edges[1:])).float())

    def forward(self, spectrum: Tensor, clean: Tensor) -> Tensor:
        """`spectrum` is judged by the sound that it makes, not as it stands."""
        scale = (clean.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        audio, clean = self.istft(spectrum)[:, : clean.shape[1]] * scale, clean * scale
        heard, wanted = self.stft(audio), self.stft(clean)
        heard_power, wanted_power = power(heard) + 1e-7, power(wanted) + 1e-7
        magnitude = (heard_power ** (EXPONENT / 2) - wanted_power ** (EXPONENT / 2)).square()
        complex_error = power(compress(heard, EXPONENT) - compress(wanted, EXPONENT))
        error_db = 10 * ((audio - clean).square().mean(1) + 1e-3).log10()
        total: Tensor = (
            10 * (0.7 * magnitude.mean() + 0.3 * complex_error.mean())
            + 0.008 * (error_db.mean() + 30)
            + 0.3 * self._envelope_mismatch(heard_power, wanted_power)
        )
        return total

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
        self.stft, self.istft = Stft(WINDOW, HOP), Istft(WINDOW, HOP)
        hertz = torch.fft.rfftfreq(WINDOW, 1 / RATE)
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

    def forward(self, spectrum: Tensor, clean: Tensor) -> Tensor:
        audio = self.istft(spectrum)[:, : clean.shape[1]]
        heard, wanted = power(self.stft(audio)), power(self.stft(clean))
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
