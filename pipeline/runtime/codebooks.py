"""Several codebooks a step, each of which may lag behind the first."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from hopline.program.value import Array

_OPEN = -1  # no token has this id


class DelayPattern:
    """Converts between frames, which users see, and the steps that the model reads.

    Step `s` holds, for each codebook, the token of frame `s - delay`. Before frame 0 that is `pad`.
    """

    def __init__(self, delays: Sequence[int], pad: int, frames: Array) -> None:
        """`frames` is the prompt."""
        self._delays, lag, count = delays, max(delays), len(frames)
        steps = np.full((count + lag, len(delays)), _OPEN, np.int64)
        for codebook, delay in enumerate(delays):
            steps[:delay, codebook] = pad
            steps[delay : delay + count, codebook] = frames[:, codebook]
        self.prompt = steps[:count]
        """The steps that the prompt decides in full."""
        self._partly_given = deque(steps[count:])
        self._recent = deque[Array](maxlen=lag + 1)

    def next_step(self, picked: Array) -> Array:
        """The picked tokens, but for codebooks that have not yet reached the prompt's end."""
        if self._partly_given:
            given = self._partly_given.popleft()
            picked = np.where(given == _OPEN, picked, given)
        self._recent.append(picked)
        return picked

    def finished_frame(self) -> tuple[int, ...] | None:
        """The frame that the last step has completed, if that is past the prompt."""
        if len(self._recent) != self._recent.maxlen:
            return None
        return tuple(int(self._recent[delay][book]) for book, delay in enumerate(self._delays))
