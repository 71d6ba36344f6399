"""Parts that the speech models share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.spectral import MEL_FLOOR, Stft, mel_filters
from hopline.models.speech.configs import HOP, RATE, WINDOW


class LogMel(nn.Module):
    """(batch, samples) to (batch, frames, bands), as the `mel` node gives them."""

    filters: Tensor

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.stft = Stft(WINDOW, HOP)
        filters = mel_filters(RATE, WINDOW, bands, 0, RATE / 2).T.contiguous()
        self.register_buffer("filters", filters, persistent=False)

    def of_spectrum(self, spectrum: Tensor) -> Tensor:
        return (spectrum.abs() @ self.filters + MEL_FLOOR).log()

    def forward(self, audio: Tensor) -> Tensor:
        return self.of_spectrum(self.stft(audio))


def with_past(frames: Tensor, *lags: int) -> Tensor:
    """Each frame's values, then those of the frames that many before it."""
    return torch.cat([frames, *(F.pad(frames, (0, 0, lag, -lag)) for lag in lags)], -1)
