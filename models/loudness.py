"""Running loudness control, as an offline module over (channels, samples)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hopline
from hopline.models.dynamics import (
    BLOCK,
    DECIBELS_A_NEPER,
    Control,
    Filter,
    Section,
    in_blocks,
    share_of,
    under_gains,
)

# Levels and ratios are of power.
_SILENCE = 1e-7  # -70 LUFS, the absolute gate of BS.1770
_ROOM_NOISE = 1e-5  # -50 LUFS
_SYLLABLE_SWING = 32  # 15 dB
_CLICK_SHARE = 0.11  # a second whose mean is under this share of its peak holds only clicks
_LONGEST_PAUSE_SECONDS = 3
_STALE = 0.2  # 7 dB: speech does not stay so far under its own loudness
_RESTART_SECONDS = 0.5  # what a fresh measure counts for


class Loudness(nn.Module):
    """Steers towards a loudness that is measured as in ITU-R BS.1770, over the recent past."""

    def __init__(
        self,
        rate: float,
        channel_weights: Sequence[float],
        target: Control,
        memory: float,
        most_gain: float,
    ) -> None:
        super().__init__()
        shelf = [Section("high_shelf", 1500, 0.5**0.5, 4)] * (rate > 3200)
        self.weighting = Filter([*shelf, Section("highpass", 38, 0.5)], rate)
        self.clicks, self.recent = _ClickClipper(rate), _RecentPower(rate)
        self.channel_weights = torch.tensor(channel_weights, dtype=torch.float32)[:, None]
        self.target, self.most_gain, self.seconds = target, most_gain, BLOCK / rate
        self.shares = [share_of(seconds, rate) for seconds in (0.08, memory)]
        self.restart_weight = _RESTART_SECONDS / max(memory, _RESTART_SECONDS)

    def forward(self, signal: Tensor) -> Tensor:
        blocks = in_blocks(signal)
        weighted = self.weighting.of_blocks(self.clicks(blocks))
        power = (weighted.square().mean(2) * self.channel_weights).sum(0)
        start = tuple(power.new_zeros(()) for _ in range(5))
        recent = self.recent(weighted, power)
        gains = hopline.scan(self._steer, start, (power, recent, self.target(power)))
        return under_gains((gains / DECIBELS_A_NEPER).exp(), blocks)

    def _steer(self, state: tuple[Tensor, ...], block: tuple[Tensor, ...]) -> tuple[Any, Tensor]:
        (rough, momentary, mean, weight, gain), (power, recent, target) = state, block
        quick, slow = self.shares
        rough = rough + (power - rough) * quick
        momentary = momentary + (rough - momentary) * quick
        # After something loud, all that follows would pass for a pause. So measure afresh.
        is_stale = (recent > 0) & (recent < _STALE * mean)
        mean = torch.where(is_stale, recent, mean)
        weight = torch.where(is_stale, self.restart_weight, weight)
        # Silence does not count, and pauses barely do.
        counts = (momentary / (0.1 * mean + 1e-12)).clamp(0.2, 1) ** 4 * (momentary > _SILENCE)
        weight = weight + (1 - weight) * (counts * slow)
        mean = mean + (momentary - mean) * (counts * slow / (weight + 1e-9))
        lufs = (mean + 1e-12).log() * (DECIBELS_A_NEPER / 2) - 0.691
        wanted = torch.where(weight > 0, (target - lufs).clamp(-60, self.most_gain), 0)
        # Down at once, and up gently: the first sound may be only a breath.
        gain = gain + (wanted - gain).clamp(-150 * self.seconds, 12 * self.seconds)
        return (rough, momentary, mean, weight, gain), gain


class _ClickClipper(nn.Module):
    """Clips, for the meter alone, samples that leap far above the sound before them.

    One damaged sample can hold more energy than an hour of speech.
    """

    _HEADROOM, _LOWEST_LIMIT = 4, 0.25
    _RISE_DB_A_SECOND, _FALL_DB_A_SECOND = 300, 6

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rise, self.fall = (
            10 ** (decibels / 20 * BLOCK / rate)
            for decibels in (self._RISE_DB_A_SECOND, -self._FALL_DB_A_SECOND)
        )

    def forward(self, blocks: Tensor) -> Tensor:
        def follow(limit: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
            limit = limit.clamp(min=self._LOWEST_LIMIT)
            limit = (self._HEADROOM * peak).clamp(limit * self.fall, limit * self.rise)
            return limit, limit

        peaks = blocks.abs().amax((0, 2))
        limits: Tensor = hopline.scan(follow, peaks.new_zeros(()), peaks)[:, None]
        return blocks.clamp(-limits, limits)


class _Second(NamedTuple):
    """What has been heard of the present second."""

    blocks: Tensor
    power: Tensor  # summed over the blocks
    voice: Tensor  # the same, in the band of vowels, as is all that follows
    peak: Tensor
    trough: Tensor
    rise: Tensor
    fall: Tensor


class _RecentPower(nn.Module):
    """The power of the loudest of the last three seconds that were no pause, or else 0.

    A second is no pause if it rises and falls as syllables do. Until one has, steady sound counts
    as well, unless it is as quiet as a room's noise.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.smoothing, self.blocks_a_second = share_of(0.02, rate), round(rate / BLOCK)
        band = [Section("highpass", 150, 0.7), Section("lowpass", min(1000, rate / 3), 0.7)]
        self.vowels = Filter(band, rate)

    def forward(self, blocks: Tensor, power: Tensor) -> Tensor:
        def zeros(count: int) -> tuple[Tensor, ...]:
            return tuple(power.new_zeros(()) for _ in range(count))

        voice = self.vowels.of_blocks(blocks).square().mean(2).sum(0)
        seconds = hopline.scan(self._measure, zeros(1 + len(_Second._fields)), (power, voice))
        recent: Tensor = hopline.scan(self._remember, zeros(5), seconds)
        return recent

    def _measure(self, state: tuple[Tensor, ...], block: tuple[Tensor, ...]) -> tuple[Any, Any]:
        """Gives whether a second ends here, its mean power, and whether it held syllables."""
        (power, voice), so_far = block, _Second(*state[1:])
        level = state[0] + (voice - state[0]) * self.smoothing
        second = _Second(
            so_far.blocks + 1,
            so_far.power + power,
            so_far.voice + level,
            torch.maximum(so_far.peak, level),
            torch.minimum(so_far.trough, level),
            torch.maximum(so_far.rise, level - _SYLLABLE_SWING * so_far.trough),
            torch.maximum(so_far.fall, so_far.peak - _SYLLABLE_SWING * level),
        )
        ends, mean = second.blocks == self.blocks_a_second, second.power / second.blocks
        is_sustained = second.voice / second.blocks > _CLICK_SHARE * second.peak
        has_syllables = (second.rise > 0) & (second.fall > 0) & is_sustained & (mean > _SILENCE)
        zero = torch.zeros_like(level)
        fresh = _Second(zero, zero, zero, level, level, zero, zero)
        kept = (torch.where(ends, new, old) for new, old in zip(fresh, second, strict=True))
        return (level, *kept), (ends, mean, has_syllables)

    def _remember(self, state: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> tuple[Any, Any]:
        (had_syllables, paused, *powers), (ends, mean, has_syllables) = state, second
        had_syllables = torch.where(ends & has_syllables, 1, had_syllables)
        counts = ends & (has_syllables | ((had_syllables == 0) & (mean > _ROOM_NOISE)))
        paused = torch.where(counts, 0, paused + ends)
        # A steady second that is louder shows that the level has not fallen.
        powers[0] = torch.where(ends & ~counts, torch.maximum(powers[0], mean), powers[0])
        # After a long pause, the count starts again: a cough now and then adds up to nothing.
        newest, middle, oldest = (
            torch.where(counts, newer, power * (paused < _LONGEST_PAUSE_SECONDS))
            for newer, power in zip([mean, *powers], powers, strict=False)
        )
        loudest = torch.maximum(torch.maximum(newest, middle), oldest)
        return (had_syllables, paused, newest, middle, oldest), loudest * (counts & (oldest > 0))
