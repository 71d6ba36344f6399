"""When each token is said, from where in the sound the decoder listened as it wrote it."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.program.value import Array

_SMOOTHED_FRAMES = 7


def token_starts(attention: Array) -> Array:
    """The frame at which each token starts. `attention` is (tokens, heads, frames)."""
    tiny = np.finfo(attention.dtype).tiny
    shares = attention / (attention.sum(-1, keepdims=True) + tiny)
    # Some frames draw attention whatever the token, so we compare the tokens at each frame.
    scores = ((shares - shares.mean(0)) / (shares.std(0) + 1e-12)).mean(1)
    padded = np.pad(scores, ((0, 0), (_SMOOTHED_FRAMES // 2,) * 2), "edge")
    around = np.sort(sliding_window_view(padded, _SMOOTHED_FRAMES, axis=1))
    return _best_path(around[..., _SMOOTHED_FRAMES // 2].astype(float))


def _best_path(scores: Array) -> Array:
    """Dynamic time warping: the first frame of each row, on the path with the highest sum.

    The path runs from corner to corner. A row starts on the frame where the row before it ends, or
    on the next.
    """
    # For each frame, the best sum so far of a path that enters the present row there.
    entering = np.where(np.arange(scores.shape[1]), -np.inf, 0)
    rows = []
    for row in scores:
        sums = row.cumsum()
        by_start = entering - (sums - row)
        by_end = sums + np.maximum.accumulate(by_start)
        rows.append((by_start, by_end))
        entering = np.maximum(by_end, np.append(-np.inf, by_end[:-1]))
    starts: list[int] = []
    for by_start, by_end in reversed(rows):
        end = starts[-1] if starts else len(by_end) - 1
        if starts and end and by_end[end - 1] >= by_end[end]:
            end -= 1
        starts.append(int(by_start[: end + 1].argmax()))
    return np.array(starts[::-1])
