"""Spectrograms as a PNG."""

from __future__ import annotations

from collections.abc import Sequence

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.program.value import Array

_WINDOW, _COLUMNS, _RANGE_DB, _GAP = 640, 1000, 70, 8
_COLOURS = np.array([(6, 6, 20), (60, 20, 110), (180, 50, 110), (250, 140, 60), (255, 250, 200)])


def _decibels(signal: Array) -> Array:
    frames = sliding_window_view(np.pad(signal, _WINDOW // 2), _WINDOW)
    picked = frames[np.linspace(0, len(frames) - 1, _COLUMNS).astype(int)]
    levels: Array = 20 * np.log10(abs(np.fft.rfft(picked * np.hanning(_WINDOW))) + 1e-9)
    return levels.T[::-1]


def spectrograms(signals: Sequence[Array]) -> bytes:
    """One above another, on one scale: time runs right, and frequency up."""
    panels = [_decibels(signal) for signal in signals]
    top, stops = max(panel.max() for panel in panels), np.linspace(-_RANGE_DB, 0, len(_COLOURS))
    rows = []
    for panel in panels:
        rows.append(np.stack([np.interp(panel - top, stops, part) for part in _COLOURS.T], -1))
        rows.append(np.full((_GAP, _COLUMNS, 3), 255))
    frame = av.VideoFrame.from_ndarray(np.concatenate(rows[:-1]).astype(np.uint8), "rgb24")
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "rgb24"
    return b"".join(bytes(packet) for packet in [*encoder.encode(frame), *encoder.encode(None)])
