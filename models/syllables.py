"""Finds speech by its syllables, for a loudness control that must not follow anything else."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hopline
from hopline.models.dynamics import BLOCK, share_of

_SWING = 10  # as a ratio of power: a vowel rises this far out of the sound around it
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.09, 1.0  # a click is shorter, and a steady sound longer
_LEAST_VOWEL_SHARE = 0.1  # of a syllable's power. A breath or a hiss has less
_PHRASE_SECONDS = 1.0  # syllables that end further apart do not belong together
_SPEAKING_SECONDS = 0.5  # after a syllable's end, for which speech is taken to go on


class _Swing(NamedTuple):
    """The present rise or fall of the level in the band of vowels."""

    level: Tensor
    is_high: Tensor  # 1 inside what may be a syllable, and 0 between them
    extreme: Tensor  # the highest level inside, and the lowest between
    blocks: Tensor
    power: Tensor  # summed over those blocks
    vowel_power: Tensor


class Syllables(nn.Module):
    """Speech is two or more syllables in a row. It gives two values for each block:

    the power of the louder of the last two, in the block where one ends, and otherwise 0;
    and whether someone is speaking.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.smoothing, self.seconds = share_of(0.02, rate), BLOCK / rate

    def forward(self, power: Tensor, vowel_power: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
        """Sounds with less power than `floor` are no syllables."""
        start = tuple(power.new_zeros(()) for _ in _Swing._fields)
        ended = hopline.scan(self._find, start, (power, vowel_power))
        start = tuple(power.new_zeros(()) for _ in range(3))
        louder, is_speaking = hopline.scan(self._pair, start, ended * (ended > floor))
        return louder, is_speaking

    def _find(self, state: tuple[Tensor, ...], block: tuple[Tensor, ...]) -> tuple[Any, Tensor]:
        """Gives the mean power of a syllable that ends here, or 0."""
        swing, (power, vowel_power) = _Swing(*state), block
        level = swing.level + (vowel_power - swing.level) * self.smoothing
        was_high = swing.is_high > 0
        highest, lowest = torch.maximum(swing.extreme, level), torch.minimum(swing.extreme, level)
        ends = was_high & (level * _SWING < highest)
        begins = ~was_high & (level > _SWING * lowest)
        after = _Swing(
            level,
            torch.where(ends | begins, 1 - swing.is_high, swing.is_high),
            torch.where(ends | begins, level, torch.where(was_high, highest, lowest)),
            swing.blocks * swing.is_high + 1,
            swing.power * swing.is_high + power,
            swing.vowel_power * swing.is_high + vowel_power,
        )
        seconds = after.blocks * self.seconds
        lasts_right = (seconds > _SHORTEST_SECONDS) & (seconds < _LONGEST_SECONDS)
        has_vowel = after.vowel_power > _LEAST_VOWEL_SHARE * after.power
        return tuple(after), after.power / after.blocks * (ends & lasts_right & has_vowel)

    def _pair(self, state: tuple[Tensor, ...], ended: Tensor) -> tuple[Any, Any]:
        previous, phrase_left, speaking_left = state
        is_pair = (ended > 0) & (phrase_left > 0)
        louder = torch.maximum(previous, ended) * is_pair
        previous = torch.where(ended > 0, ended, previous)
        phrase_left = torch.where(ended > 0, _PHRASE_SECONDS, self._run_down(phrase_left))
        speaking_left = torch.where(is_pair, _SPEAKING_SECONDS, self._run_down(speaking_left))
        return (previous, phrase_left, speaking_left), (louder, speaking_left > 0)

    def _run_down(self, seconds_left: Tensor) -> Tensor:
        return (seconds_left - self.seconds).clamp(min=0)
