"""A causal U-Net over frequency. Time is never down-sampled, so it adds no latency."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.flow.model import Given, time_features

_SUB_BANDS = _GROUPS = 4


class SubBandNorm(nn.Module):
    """Batch norm with statistics for each quarter of the spectrum. Frozen, it is causal."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels * _SUB_BANDS)

    def forward(self, x: Tensor) -> Tensor:
        bands = self.norm(x.unflatten(3, (_SUB_BANDS, -1)).movedim(3, 2).flatten(1, 2))
        joined: Tensor = bands.unflatten(1, (-1, _SUB_BANDS)).movedim(2, 3).flatten(3)
        return joined


class FrameNorm(nn.Module):
    """Group norm inside each frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        energy = x.square().mean(3).unflatten(1, (_GROUPS, -1))
        spread = (energy.mean(2, keepdim=True) + 1e-5).rsqrt().expand_as(energy).flatten(1, 2)
        normed: Tensor = x * (spread[..., None] * self.scale)
        return normed


class _Block(nn.Module):
    """Two residual convolutions over `span` frames, with the embedding added between them."""

    def __init__(self, channels: int, embedding: int, norm: Callable[[int], nn.Module], span: int):
        super().__init__()
        self.span = span
        self.norms = nn.ModuleList(norm(channels) for _ in range(2))
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, (span, 3), padding=(0, 1)) for _ in range(2)
        )
        self.shift = nn.Linear(embedding, channels)

    def _convolve(self, index: int, x: Tensor) -> Tensor:
        y: Tensor = self.convs[index](F.pad(F.silu(self.norms[index](x)), (0, 0, self.span - 1, 0)))
        return y

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        inner = self._convolve(0, x) + self.shift(embedding).mT[..., None]
        return (x + self._convolve(1, inner)) * 0.5**0.5  # type: ignore[no-any-return]


class CausalUNet(nn.Module):
    """(batch, channels, time, bins), under an embedding of (batch, time or 1, size)."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        widths: Sequence[int],
        blocks: int,
        embedding: int,
        norm: Callable[[int], nn.Module],
        span: int = 3,
    ) -> None:
        """`blocks` stand at each level on the way down, and again on the way up."""
        super().__init__()

        def levels() -> nn.ModuleList:
            return nn.ModuleList(
                nn.ModuleList(_Block(width, embedding, norm, span) for _ in range(blocks))
                for width in widths
            )

        pairs = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(inputs, widths[0], (1, 3), padding=(0, 1))
        self.encoder, self.decoder = levels(), levels()
        self.middle = _Block(widths[-1], embedding, norm, span)
        self.down = nn.ModuleList(nn.Conv2d(a, b, (1, 4), (1, 2), (0, 1)) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, (1, 2), (1, 2)) for a, b in pairs)
        self.head = nn.Conv2d(widths[0], outputs, (1, 3), padding=(0, 1))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for level, blocks in enumerate(self.encoder):
            x = self.down[level - 1](x) if level else x
            for block in blocks.children():
                skips.append(x := block(x, embedding))
        x = self.middle(x, embedding)
        for level, blocks in reversed(list(enumerate(self.decoder))):
            for block in blocks.children():
                x = block(x + skips.pop(), embedding)
            x = self.up[level - 1](x) if level else x
        y: Tensor = self.head(F.silu(x))
        return y


class UNetFlow(nn.Module):
    """Stream.FM's backbone. At 128 channels it has 25 blocks and about 28 million parameters."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        size = 4 * channels
        self.read_time = nn.Sequential(
            nn.Linear(64, size), nn.SiLU(), nn.Linear(size, size), nn.SiLU()
        )
        self.unet = CausalUNet(6, 2, (channels, *[2 * channels] * 3), 3, size, SubBandNorm)

    def condition(self, given: Given) -> list[Tensor]:
        return [part for z in (given.estimate, given.observed) for part in (z.real, z.imag)]

    def forward(self, point: Tensor, time: Tensor, condition: list[Tensor]) -> Tensor:
        embedding = self.read_time(time_features(time, 64))[:, None]
        velocity = self.unet(torch.stack([point.real, point.imag, *condition], 1), embedding)
        return point + torch.complex(*velocity.unbind(1)) * (1 - time)[:, None, None]
