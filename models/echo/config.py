"""The echo canceller's framing and sizes. This needs no torch."""

from __future__ import annotations

from dataclasses import dataclass

RATE = 16000
HOP = 256
WINDOW = 2 * HOP
BINS = WINDOW // 2 + 1
DELAY_FRAMES = 34
"""How many frames of `far` are searched for the echo: 500 ms, and a margin."""


@dataclass(frozen=True)
class SuppressorConfig:
    width: int = 128
    """Of the recurrent layer that sees all bands."""
    band_width: int = 16
    """Of the layers that each band goes through by itself."""
