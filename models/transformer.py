"""A causal transformer with a sliding window and rotary positions."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def rotated(vectors: Tensor) -> Tensor:
            a, b = vectors.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heard = F.scaled_dot_product_attention(rotated(query), rotated(key), value, mask)
        x = x + self.merge(heard.transpose(1, 2).flatten(2))
        return x + self.feed(x)  # type: ignore[no-any-return]


class CausalTransformer(nn.Module):
    """(batch, frames, width) to the same. Each layer sees its last `window` frames."""

    speeds: Tensor

    def __init__(self, width: int = 64, heads: int = 4, layers: int = 2, window: int = 32) -> None:
        super().__init__()
        self.window, pairs = window, width // heads // 2
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))
        self.register_buffer("speeds", 1000 ** -(torch.arange(pairs) / pairs), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        position = torch.arange(x.shape[1], device=x.device)
        angles, behind = position[:, None] * self.speeds, position[:, None] - position
        cos, sin, mask = angles.cos(), angles.sin(), (behind >= 0) & (behind < self.window)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return x
