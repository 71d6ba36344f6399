"""Spectrograms and frames as pictures."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from hopline.media.spectrogram import RANGE_DB, coloured
from hopline.program.value import Array

_WINDOW, _COLUMNS, _GAP = 640, 1000, 8


def _decibels(signal: Array) -> Array:
    frames = sliding_window_view(np.pad(signal, _WINDOW // 2), _WINDOW)
    picked = frames[np.linspace(0, len(frames) - 1, _COLUMNS).astype(int)]
    levels: Array = 20 * np.log10(abs(np.fft.rfft(picked * np.hanning(_WINDOW))) + 1e-9)
    return levels.T[::-1]


def encoded(pixels: Array, kind: str = "png") -> bytes:
    """Of RGB (height, width, 3)."""
    content = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(content, kind, quality=85)
    return content.getvalue()


def spectrograms(signals: Sequence[Array]) -> list[Array]:
    """On one scale: time runs right, and frequency up."""
    panels = [_decibels(signal) for signal in signals]
    top = max(panel.max() for panel in panels)
    return [coloured(1 + (panel - top) / RANGE_DB) for panel in panels]


def stacked(pictures: Sequence[Array]) -> Array:
    gap = np.full((_GAP, *pictures[0].shape[1:]), 255)
    return np.concatenate([part for picture in pictures for part in (picture, gap)][:-1])
