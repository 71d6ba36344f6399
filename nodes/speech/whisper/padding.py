"""Spares the encoder most of the silence that pads an utterance to Whisper's 30 s.

Whisper needs that padding: on a shorter window it stops early or loops. But a frame of padding has
nearly the same keys and values whatever was said, and similar frames change alike. So we encode
only a sample of the padding. Each other frame takes its keys and values from a reference window,
moved by as much as those of the most similar sampled frame have moved.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hopline.compiler.rounding import round_up
from hopline.models.speech.configs import RATE
from hopline.models.speech.utterances import Samples
from hopline.program.value import FLOAT, Array

# In frames of 20 ms.
_MARGIN = 16  # of padding that follows the sound closely, and is all encoded
_FEWEST_SAMPLED = 32


def reference_sound() -> Samples:
    """A click at the level of speech, since the padding's own level follows the loudest frame."""
    return (0.2 * np.random.default_rng(0).standard_normal(RATE // 20)).astype(FLOAT)


def frame_distances(references: Iterable[Array]) -> Array:
    """How unlike each two frames are. Each reference has its frames first, and counts equally."""
    products: Array = np.zeros((), FLOAT)
    for reference in references:
        centred = (reference - reference.mean(0)).reshape(len(reference), -1)
        products = products + centred @ centred.T / (np.square(centred).sum() or 1)
    squares = products.diagonal()
    return np.asarray(squares[:, None] + squares - 2 * products)


@dataclass(frozen=True)
class FrameChoice:
    """The frames of a window that are encoded: its first `exact` ones, and then the sample."""

    positions: Array
    exact: int
    stand_ins: Array
    """For each frame after the exact ones, the place in the sample of the most similar frame."""

    @classmethod
    def after(cls, heard: int, distances: Array, block: int) -> FrameChoice:
        """For `heard` frames of sound. The sample grows to fill the last block."""
        exact, window = heard + _MARGIN, len(distances)
        count = round_up(exact + _FEWEST_SAMPLED, block)
        if count >= window:
            whole_blocks = np.arange(round_up(window, block)).clip(max=window - 1)
            return cls(whole_blocks, window, np.zeros(0, int))
        # A few frames draw most of the attention, and are unlike any other. To take the frame
        # that is farthest from the sample so far finds those first.
        padding = distances[exact:, exact:]
        sample, gaps = [0], padding[0]
        while len(sample) < count - exact:
            sample.append(int(gaps.argmax()))
            gaps = np.minimum(gaps, padding[sample[-1]])
        positions = np.append(np.arange(exact), np.add(sample, exact))
        return cls(positions, exact, padding[sample].argmin(0))

    def fill(self, window: Array, encoded: Array, reference: Array, axis: int) -> None:
        """Writes all of `window`. `axis` is that of the frames, in all three."""
        (first, rest), (known, sampled) = (
            np.split(x, [self.exact], axis) for x in (window, encoded)
        )
        first[...] = known
        moved = sampled - reference.take(self.positions[self.exact :], axis)
        _, unmoved = np.split(reference, [self.exact], axis)
        np.add(unmoved, moved.take(self.stand_ins, axis), out=rest)
