"""Takes a constant offset (DC) out of audio, as an offline module over (channels, samples)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline

_MEMORY_SECONDS = 0.5
_HARMLESS_SHARE = 0.003  # of the sound's power: an offset 25 dB under the sound is left in
_SLOWEST_SWING_SECONDS = 0.012  # half a period of the lowest notes
# With more, a short first hop lets a plain offset through. With less, a low tone looks like one.
_MOST_DOUBT = 6
_JUMP_SECONDS, _JUMP_DEVIATIONS = 0.016, 5


class OffsetRemover(nn.Module):
    """Subtracts each channel's running mean, where that is too large to be part of the sound.

    A high-pass filter would let the offset through as a thump at both ends, and turn the phase of
    every recording. This knows the offset from the first hop on, and leaves other sound as it is.
    """

    def __init__(self, rate: float, hop: int) -> None:
        super().__init__()
        self.hop, self.hop_seconds = hop, hop / rate
        self.jump_hops = max(round(_JUMP_SECONDS / self.hop_seconds), 1)

    def forward(self, audio: Tensor, amount: Tensor | None = None) -> Tensor:
        """`amount` is the share to remove at each sample. The result is padded to whole hops."""
        blocks, is_real = self._in_hops(audio), self._in_hops(torch.ones_like(audio))
        counts = is_real.sum(-1).clamp(min=1)
        means = blocks.sum(-1) / counts
        variances = ((blocks - means[..., None]) * is_real).square().sum(-1) / counts
        # The last hop may be too short to tell a jump by.
        spreads = torch.where(counts == self.hop, self._recent_variance(means, variances), 1e30)
        start = tuple(means.new_zeros(len(means)) for _ in range(4))
        first, last = hopline.scan(self._follow, start, (means, variances, spreads))
        rise = torch.arange(1, self.hop + 1, device=audio.device) / self.hop
        offsets = first[..., None] + (last - first)[..., None] * rise
        removed: Tensor = offsets * (is_real if amount is None else self._in_hops(amount))
        return (blocks - removed).flatten(1)

    def _in_hops(self, signal: Tensor) -> Tensor:
        return F.pad(signal, (0, self.hop - 1)).unfold(-1, self.hop, self.hop)

    def _recent_variance(self, means: Tensor, variances: Tensor) -> Tensor:
        """Over enough hops that the crest of a low tone does not look like a new offset."""
        means, variances = (
            F.pad(x, (self.jump_hops - 1, 0)).unfold(-1, self.jump_hops, 1)
            for x in (means, variances)
        )
        return (variances + (means - means.mean(-1, keepdim=True)).square()).mean(-1)

    def _follow(
        self, state: tuple[Tensor, ...], hop: tuple[Tensor, ...]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, Tensor]]:
        """Gives the offset at the start of this hop, and at its end."""
        (seconds, mean, variance, last_offset), (hop_mean, hop_variance, spread) = state, hop
        is_first, change = seconds == 0, hop_mean - mean
        # Where the offset jumps, as at a cut or when a microphone is muted, the past is forgotten.
        seconds = torch.where(change.square() > _JUMP_DEVIATIONS**2 * spread, 0, seconds)
        seconds = (seconds + self.hop_seconds).clamp(max=max(_MEMORY_SECONDS, self.hop_seconds))
        share = self.hop_seconds / seconds
        mean = hop_mean - (1 - share) * change
        variance = (1 - share) * (variance + share * change.square()) + share * hop_variance
        # The mean of a short stretch of sound is not zero either, so at first it takes more.
        doubt = (_SLOWEST_SWING_SECONDS / seconds).square().clamp(max=_MOST_DOUBT)
        harmless = variance * (_HARMLESS_SHARE + doubt)
        offset = mean * (mean.square() / (harmless + 1e-30) - 1).clamp(0, 1)
        at_start = torch.where(is_first, offset, last_offset)
        return (seconds, mean, variance, offset), (at_start, offset)
