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
