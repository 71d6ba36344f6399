"""What is done to a stretch of mono 16 kHz speech before it is recognised. This needs no torch."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hopline.models.speech.configs import RATE

Samples = NDArray[np.float32]
_TENTH = RATE // 10
_LEAST_PEAK = 0.1


def at_speaking_level(samples: Samples) -> Samples:
    """Without its offset, and raised if it is quiet. A click does not count as its peak."""
    if not len(samples):
        return samples
    centred = samples - np.median(samples)
    peak = float(np.percentile(abs(centred), 99))
    return np.asarray(centred * max(_LEAST_PEAK / peak, 1) if peak else centred, np.float32)


def quietest_sample(samples: Samples) -> int:
    """The middle of the quietest tenth of a second, where a cut is least likely to part a word."""
    tenths = samples[: len(samples) // _TENTH * _TENTH].reshape(-1, _TENTH)
    return int(tenths.var(1).argmin()) * _TENTH + _TENTH // 2
