"""The suite's offline models, as their authors would write them. They know nothing of streams."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn


class CausalConv(nn.Conv1d):
    @property
    def reach(self) -> int:
        return (self.kernel_size[0] - 1) * self.dilation[0]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, (self.reach, 0)) if self.reach else x)


class Upsample(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv, self.stride = nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride), stride

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)[..., : -self.stride]  # type: ignore[no-any-return]


class Memory(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x.permute(2, 0, 1))[0].permute(1, 2, 0)  # type: ignore[no-any-return]


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)  # type: ignore[no-any-return]


def tcn(bins: int = 257, width: int = 96) -> nn.Sequential:
    blocks = (
        Residual(CausalConv(width, width, 3, dilation=gap), nn.ReLU(), CausalConv(width, width, 1))
        for gap in (1, 2, 4, 8, 16, 32) * 2
    )
    return nn.Sequential(
        CausalConv(bins, width, 1), *blocks, CausalConv(width, bins, 1), nn.Sigmoid()
    )


def codec_decoder(latent: int = 128, width: int = 512) -> nn.Sequential:
    """With the sizes of EnCodec at 24 kHz: a frame gives 320 samples."""
    layers: list[nn.Module] = [CausalConv(latent, width, 7), Residual(Memory(width, 2))]
    for stride in (8, 5, 4, 2):
        width //= 2
        inner = (
            nn.ELU(),
            CausalConv(width, width // 2, 3),
            nn.ELU(),
            CausalConv(width // 2, width, 1),
        )
        layers += [nn.ELU(), Upsample(2 * width, width, stride)]
        layers += [Residual(*inner, shortcut=CausalConv(width, width, 1))]
    return nn.Sequential(*layers, nn.ELU(), CausalConv(width, 1, 7))
