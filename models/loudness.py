"""Running loudness control, as an offline module over (channels, samples)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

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
from hopline.models.syllables import Syllables

# Levels and ratios are of power.
_SILENCE = 1e-7  # -70 LUFS, the absolute gate of BS.1770
_ROOM_NOISE = 1e-5  # -50 LUFS
_SYLLABLE_SWING = 32  # 15 dB
_CLICK_SHARE = 0.11  # a second whose mean is under this share of its peak holds only clicks
_LONGEST_PAUSE_SECONDS = 3
_STALE = 0.2  # 7 dB: speech does not stay so far under its own loudness
_RESTART_SECONDS = 0.5  # what a fresh measure counts for
_LOUDER_SPEAKER = 5  # 7 dB: one voice seldom rises so far above its own loudness
_QUIETEST_SPEAKER = 1 / 125  # 21 dB: what is further under the last voice is background
_LOUDNESS_OF_SYLLABLE = 0.7  # a voice's loudness, against the louder of two of its syllables
_FAINTEST_SPEECH_DB = 36  # under the level that the start gain is meant for
# In decibels a second. The gain rises gently, since the first sound may be only a breath.
_FALL, _RISE, _RISE_FOR_A_SPEAKER = 150, 12, 60

Follows = Literal["sound", "speech", "speakers"]


class _Block(NamedTuple):
    """What the gain is steered by, for one block."""

    power: Tensor
    recent: Tensor  # as `_RecentPower` gives it
    syllable: Tensor  # as `Syllables` gives it, and so is the next
    is_speaking: Tensor
    target: Tensor
    start_gain: Tensor


class Loudness(nn.Module):
    """Steers towards a loudness that is measured as in ITU-R BS.1770, over the recent past.

    The measure is a running mean of the power, with a weight that says how much it rests on.
    Lowering that weight makes it forget, and so follow a change of level quickly.
    """

    def __init__(
        self,
        rate: float,
        channel_weights: Sequence[float],
        target: Control,
        start_gain: Control,
        memory: float,
        most_gain: float,
        follows: Follows,
    ) -> None:
        super().__init__()
        sections = [Section("highpass", 38, 0.5)]
        if rate > 3200:
            sections.insert(0, Section("high_shelf", 1500, 0.5**0.5, 4))
        self.weighting = Filter(sections, rate)
        self.clicks, self.vowels = _ClickClipper(rate), _VowelBand(rate)
        self.recent, self.syllables = _RecentPower(rate), Syllables(rate)
        self.channel_weights = torch.tensor(channel_weights, dtype=torch.float32)[:, None]
        self.target, self.start_gain = target, start_gain
        self.most_gain, self.follows = most_gain, follows
        self.most_fall = _FALL * BLOCK / rate
        self.most_rise = (_RISE_FOR_A_SPEAKER if follows == "speakers" else _RISE) * BLOCK / rate
        self.quick, self.slow = share_of(0.08, rate), share_of(memory, rate)
        self.restart_weight = _RESTART_SECONDS / max(memory, _RESTART_SECONDS)

    def forward(self, signal: Tensor) -> Tensor:
        blocks = in_blocks(signal)
        weighted = self.weighting.of_blocks(self.clicks(blocks))
        power, vowel_power = self._power(weighted), self._power(self.vowels(weighted))
        target, start_gain = self.target(power), self.start_gain(power)
        if self.follows == "sound":
            syllable, is_speaking = power * 0, power >= 0
        else:
            floor = ((target - start_gain - _FAINTEST_SPEECH_DB) * (2 / DECIBELS_A_NEPER)).exp()
            syllable, is_speaking = self.syllables(power, vowel_power, floor)
        recent = self.recent(power, vowel_power)
        start = tuple(power.new_zeros(()) for _ in range(5))
        steps = (power, recent, syllable, is_speaking, target, start_gain)
        gains = hopline.scan(self._steer, start, steps)
        return under_gains((gains / DECIBELS_A_NEPER).exp(), blocks)

    def _power(self, blocks: Tensor) -> Tensor:
        return (blocks.square().mean(2) * self.channel_weights).sum(0)

    def _steer(self, state: tuple[Tensor, ...], steps: tuple[Tensor, ...]) -> tuple[Any, Tensor]:
        (rough, momentary, mean, weight, gain), block = state, _Block(*steps)
        rough = rough + (block.power - rough) * self.quick
        momentary = momentary + (rough - momentary) * self.quick
        mean, weight = self._restarted(mean, weight, momentary, block)
        # Silence does not count, and pauses barely do.
        share = (momentary / (0.1 * mean + 1e-12)).clamp(0.2, 1) ** 4 * self.slow
        share = share * ((momentary > _SILENCE) & block.is_speaking)
        weight = weight + (1 - weight) * share
        mean = mean + (momentary - mean) * (share / (weight + 1e-9))
        lufs = (mean + 1e-12).log() * (DECIBELS_A_NEPER / 2) - 0.691
        wanted = (block.target - lufs).clamp(-60, self.most_gain)
        change = (wanted - gain).clamp(-self.most_fall, self.most_rise)
        change = torch.where(block.is_speaking, change, change.clamp(max=0))
        gain = torch.where(weight > 0, gain + change, block.start_gain)
        return (rough, momentary, mean, weight, gain), gain

    def _restarted(
        self, mean: Tensor, weight: Tensor, momentary: Tensor, block: _Block
    ) -> tuple[Tensor, Tensor]:
        """The mean and its weight, begun afresh where the sound has clearly changed its level."""
        # After something loud, all that follows would pass for a pause.
        is_stale = (block.recent > 0) & (block.recent < _STALE * mean) & (weight > 0)
        is_new = (block.syllable > 0) & (weight == 0)
        if self.follows == "speakers":
            is_quieter = block.syllable < _STALE * mean
            is_new = is_new | (is_quieter & (block.syllable > _QUIETEST_SPEAKER * mean))
        mean = torch.where(is_stale, block.recent, mean)
        mean = torch.where(is_new, _LOUDNESS_OF_SYLLABLE * block.syllable, mean)
        weight = torch.where(is_stale | is_new, self.restart_weight, weight)
        if self.follows == "speakers":  # a louder one cannot wait for two syllables
            is_louder = momentary > _LOUDER_SPEAKER * mean
            mean = torch.where(is_louder, momentary / _LOUDER_SPEAKER, mean)
            weight = torch.where(is_louder, weight.clamp(max=self.restart_weight / 4), weight)
        return mean, weight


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


class _VowelBand(nn.Module):
    """Passes what lies between 150 Hz and 1 kHz, in blocks."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        band = [Section("highpass", 150, 0.7), Section("lowpass", min(1000, rate / 3), 0.7)]
        self.filter = Filter(band, rate)

    def forward(self, blocks: Tensor) -> Tensor:
        return self.filter.of_blocks(blocks)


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

    def forward(self, power: Tensor, voice: Tensor) -> Tensor:
        def zeros(count: int) -> tuple[Tensor, ...]:
            return tuple(power.new_zeros(()) for _ in range(count))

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
