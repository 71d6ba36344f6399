"""Tells sound that an output would flatten from the overshoots of ordinary loud recordings."""

from __future__ import annotations

import warnings
from fractions import Fraction

import numpy as np

from hopline.errors import HoplineWarning
from hopline.media.formats import Destination
from hopline.media.sound_decoder import SoundDecoder
from hopline.program.value import Array

_ONE_DB, _SIX_DB = 1.122, 2.0
_WINDOW_SECONDS = 0.5
_MOST_STRAY_SAMPLES = 8  # in a window


class Overload:
    """Counts clipped samples, and stops a run that would flatten its sound.

    A lossy codec or a filter can double the peaks of a clipped recording, and every player clips
    them again. Neither raises its mean power over full scale, so that is always refused.
    """

    def __init__(self, to: Destination, like: SoundDecoder | None, rate: int) -> None:
        self._to, self._like, self._window = to, like, round(rate * _WINDOW_SECONDS)
        self._clipped = 0
        self._start_window()

    def _start_window(self) -> None:
        self._length = self._far_over = 0
        self._energy: Array | float = 0.0  # of each channel
        self._peak = 1.0

    def _highest_peak(self, until: Fraction) -> float:
        """The highest that passes, given what the input held up to that time."""
        if not self._like:
            return _SIX_DB
        own_peak = self._like.peak_until(until)
        if self._like.is_float:  # then what is over full scale is the recording itself
            return _ONE_DB if own_peak > _ONE_DB else _SIX_DB
        return _SIX_DB * min(max(own_peak, 1), _SIX_DB)

    def count(self, samples: Array, until: Fraction) -> None:
        """`samples` are (steps, channels), and end at `until`."""
        levels = np.abs(samples)
        if not self._length and levels.max() <= 1:  # a window begins only where there is a doubt
            return
        self._clipped += int(np.count_nonzero(levels > 1.0001))
        if self._to.is_live:  # stopping would lose more than clipping does
            return
        highest = self._highest_peak(until)
        while len(levels):
            part, levels = np.split(levels, [self._window - self._length])
            self._judge(part, highest)

    def _judge(self, levels: Array, highest: float) -> None:
        self._length += len(levels)
        self._far_over += int(np.count_nonzero(levels > highest))
        capped = np.minimum(levels, _SIX_DB)  # or one wild sample would count as sustained
        self._energy = self._energy + np.square(capped).sum(axis=0)
        self._peak = max(self._peak, float(levels.max()))
        is_sustained = np.max(self._energy) > _ONE_DB**2 * self._window
        if is_sustained or self._far_over > _MOST_STRAY_SAMPLES:
            self._to.encoding.refuse_unless_allowed(
                "clipping",
                f"the sound goes {20 * np.log10(self._peak):.1f} dB over full scale, "
                f"which {self._to.name} would flatten",
                "Add a `gain` or `limiter` node",
            )
        if self._length == self._window:
            self._start_window()

    def warn_of_clipping(self) -> None:
        if self._clipped:
            message = f"{self._clipped} samples clipped in {self._to.name}. Lower the gain"
            warnings.warn(message, HoplineWarning, stacklevel=2)
