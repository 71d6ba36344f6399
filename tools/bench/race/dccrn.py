"""DCCRN (Hu and others, 2020), offline, with the channels of DCCRN-E and complex LSTMs.

Its authors publish no package. A complex tensor holds real channels and then imaginary ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FFT, _WINDOW, _HOP = 512, 400, 100
_CHANNELS = (1, 16, 32, 64, 64, 128, 128)  # complex ones
_BINS_LEFT, _MEMORY = 4, 128


class _Complex(nn.Module):
    """Two real layers that act as one complex layer."""

    def __init__(self, layer: Callable[[], nn.Module], axis: int = 1) -> None:
        super().__init__()
        self.real, self.imaginary, self.axis = layer(), layer(), axis

    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, self.axis)
        parts = self.real(a) - self.imaginary(b), self.real(b) + self.imaginary(a)
        return torch.cat(parts, self.axis)


class _Lstm(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, _MEMORY, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]  # type: ignore[no-any-return]


def _down(inputs: int, outputs: int) -> nn.Module:
    convolution = _Complex(lambda: nn.Conv2d(inputs, outputs, (5, 2), (2, 1), (2, 0)))
    past = nn.ZeroPad2d((1, 0, 0, 0))
    return nn.Sequential(past, convolution, nn.BatchNorm2d(2 * outputs), nn.PReLU())


def _up(inputs: int, outputs: int) -> nn.Module:
    """It reads the encoder's layer too. Dropping its first frame makes it look one ahead."""
    layers = [
        _Complex(lambda: nn.ConvTranspose2d(2 * inputs, outputs, (5, 2), (2, 1), (2, 0), (1, 0)))
    ]
    is_last = outputs == 1
    return nn.Sequential(*layers, *([] if is_last else [nn.BatchNorm2d(2 * outputs), nn.PReLU()]))


class Dccrn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs, width = list(itertools.pairwise(_CHANNELS)), _CHANNELS[-1] * _BINS_LEFT
        self.encoder = nn.ModuleList(_down(*pair) for pair in pairs)
        self.memory = nn.Sequential(
            _Complex(lambda: _Lstm(width), -1),
            _Complex(lambda: _Lstm(_MEMORY), -1),
            _Complex(lambda: nn.Linear(_MEMORY, width), -1),
        )
        self.decoder = nn.ModuleList(_up(wide, narrow) for narrow, wide in reversed(pairs))
        self.window = nn.Buffer(torch.hann_window(_WINDOW))

    def forward(self, audio: Tensor) -> Tensor:
        framing = (_FFT, _HOP, _WINDOW, self.window)
        spectrum = torch.stft(audio, *framing, pad_mode="constant", return_complex=True)
        x, skips = torch.stack([spectrum.real, spectrum.imag], 1)[:, :, 1:], []
        for layer in self.encoder:
            skips.append(x := layer(x))
        x = self.memory(x.flatten(1, 2).mT).mT.unflatten(1, (-1, _BINS_LEFT))
        for layer, skip in zip(self.decoder, reversed(skips), strict=True):
            (a, b), (c, d) = x.chunk(2, 1), skip.chunk(2, 1)
            x = layer(torch.cat([a, c, b, d], 1))[..., 1:]
        size = (x.square().sum(1, keepdim=True) + 1e-8).sqrt()
        mask = F.pad(x * size.tanh() / size, (0, 0, 1, 0))
        return torch.istft(spectrum * torch.complex(mask[:, 0], mask[:, 1]), *framing)
