"""Recordings that training draws excerpts from, grouped by voice or by kind of noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Signal = NDArray[np.floating]
Item = TypeVar("Item")

HOLD_OUT_EVERY = 12
_SHORTEST_WEIGHT_SECONDS = 30


class Recordings:
    """Mono recordings at one rate. A source is the files of one voice, or of one kind of noise.

    The signals are usually memory-mapped, so only the excerpts that are drawn are read from disk.
    """

    def __init__(self, sources: Sequence[Sequence[Signal]], rate: int) -> None:
        self.sources, self.rate = sources, rate
        self._lengths = [np.array([len(signal) for signal in source]) for source in sources]
        # A long source is drawn more often than a short one, but less than in proportion.
        totals = [max(each.sum(), _SHORTEST_WEIGHT_SECONDS * rate) for each in self._lengths]
        self._chances = np.sqrt(totals) / np.sqrt(totals).sum()

    def split(self) -> tuple[Recordings, Recordings]:
        """The part to train on, and the part to validate on.

        Whole sources are held out where there are enough of them, and else the end of each file.
        """
        if len(self.sources) >= HOLD_OUT_EVERY:
            kept, held_out = split_items(self.sources)
        else:
            parts = [[_split_off_end(signal) for signal in source] for source in self.sources]
            kept = [[start for start, _ in source] for source in parts]
            held_out = [[end for _, end in source] for source in parts]
        return Recordings(kept, self.rate), Recordings(held_out, self.rate)

    def excerpt(self, rng: np.random.Generator, length: int) -> Signal:
        """From a random place. A recording that is too short is repeated."""
        signal = self._recording(rng, self._source(rng))
        return np.resize(_cut(rng, signal, length), length).astype(np.float32)

    def events(self, rng: np.random.Generator, length: int) -> Signal:
        """Like `excerpt`, but short recordings come one by one, as keystrokes and footsteps do."""
        source = self._source(rng)
        signal = self._recording(rng, source)
        if len(signal) >= length:
            return np.array(_cut(rng, signal, length), np.float32)
        sound = np.zeros(length, np.float32)
        mean_gap = self.rate * np.exp(rng.uniform(np.log(0.07), np.log(0.8)))
        start = int(rng.integers(length // 2))
        while start < length:
            part = signal[: length - start]
            sound[start : start + len(part)] += part * rng.uniform(0.3, 1)
            start += int(rng.gamma(3, mean_gap / 3)) + len(signal) // 3 + 1
            signal = self._recording(rng, source)
        return sound

    def _source(self, rng: np.random.Generator) -> int:
        return int(rng.choice(len(self.sources), p=self._chances))

    def _recording(self, rng: np.random.Generator, source: int) -> Signal:
        lengths = self._lengths[source]
        index = rng.choice(len(lengths), p=lengths / lengths.sum()) if len(lengths) > 1 else 0
        return self.sources[source][index]


def split_items(items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """Those to train on, and those that are held out."""
    first = HOLD_OUT_EVERY // 2
    kept = [item for index, item in enumerate(items) if index % HOLD_OUT_EVERY != first]
    return kept, items[first::HOLD_OUT_EVERY]


def _cut(rng: np.random.Generator, signal: Signal, length: int) -> Signal:
    start = rng.integers(max(len(signal) - length, 0) + 1)
    return signal[start : start + length]


def _split_off_end(signal: Signal) -> tuple[Signal, Signal]:
    held_out = -(-len(signal) // HOLD_OUT_EVERY)
    return signal[: max(len(signal) - held_out, 1)], signal[-held_out:]
