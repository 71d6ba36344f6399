"""The whole echo canceller, and the trained network that removes what its filter leaves."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hopline.models.echo.config import BINS, SuppressorConfig
from hopline.models.echo.features import (
    BAND_FEATURES,
    BANDS,
    BIN_FEATURES,
    FRAME_FEATURES,
    Features,
    LinearCanceller,
    band_shapes,
)
from hopline.models.spectral import power

_SUMMARY = 6  # the values that each band passes to the recurrent layer, and gets back from it
_TOP_BINS = slice(BINS * 5 // 8, None)  # 5 to 8 kHz


class Suppressor(nn.Module):
    """Gives the logit of a gain for each bin.

    All bands share the same small layers, so little data goes a long way. One recurrent layer sees
    them together, and can tell who is talking.
    """

    shapes: Tensor

    def __init__(self, config: SuppressorConfig) -> None:
        super().__init__()
        self.describe = nn.Linear(BAND_FEATURES, config.band_width)
        self.place = nn.Parameter(torch.zeros(BANDS, config.band_width))
        self.summarise = nn.Linear(config.band_width, _SUMMARY)
        self.gather = nn.Linear(BANDS * _SUMMARY + FRAME_FEATURES, config.width)
        self.memory = nn.GRU(config.width, config.width, batch_first=True)
        self.scatter = nn.Linear(config.width, BANDS * _SUMMARY)
        self.decide = nn.Linear(config.band_width + _SUMMARY, config.band_width)
        self.head = nn.Linear(config.band_width, 1 + BIN_FEATURES)
        self.register_buffer("shapes", band_shapes(), persistent=False)

    def forward(self, features: Features, bins: Tensor | None = None) -> Tensor:
        """Training saves time by giving `features` for only these `bins`."""
        bands = (self.describe(features.bands) + self.place).relu()
        summary = torch.cat([self.summarise(bands).flatten(2), features.frames], -1)
        present = self.gather(summary).relu()
        context = self.scatter(present + self.memory(present)[0]).unflatten(-1, (BANDS, _SUMMARY))
        decided = self.decide(torch.cat([bands, context], -1)).relu()
        # A band is wider than a harmonic. So it gives a rule, which each bin applies to itself.
        shapes = self.shapes if bins is None else self.shapes[:, bins]
        rule = (2 * self.head(decided)).mT.contiguous() @ shapes
        offset, slopes = rule.split([1, BIN_FEATURES], 2)
        logits: Tensor = offset.squeeze(2) + (slopes * features.bins).sum(2)
        return logits


class EchoCanceller(nn.Module):
    """Takes the sound of loudspeakers out of a microphone's, at 16 kHz."""

    kind = "cancel-echo"

    def __init__(self, config: SuppressorConfig) -> None:
        super().__init__()
        self.config = config
        self.linear = LinearCanceller()
        self.suppressor = Suppressor(config)

    def forward(
        self, near: Tensor, far: Tensor, suppression: Callable[[Tensor], Tensor] = torch.ones_like
    ) -> tuple[Tensor, Tensor]:
        """Takes (microphones, samples) and (loudspeakers, samples).

        Gives the spectrum without the echo, as (microphones, frames, bins), and for each frame the
        gain that the band above 8 kHz should get. `suppression` gives the share of the network's
        work to apply, for each step of the signal that it is shown.
        """
        heard, error, features, may_have_echo = self.linear(near, far.expand(len(near), -1, -1))
        gains = self.suppressor(features).sigmoid()
        removed = (suppression(may_have_echo) * may_have_echo)[..., None] * (1 - gains)
        clean = error * (1 - removed)
        # No filter works above 8 kHz, so the gain there is the share of the top bins that is kept.
        kept, before = (power(x[..., _TOP_BINS]).sum(-1) + 1e-14 for x in (clean, heard))
        return clean, (kept / before).clamp(max=1)
