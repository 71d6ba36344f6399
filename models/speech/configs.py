"""What the speech models are, without torch."""

from __future__ import annotations

from dataclasses import dataclass

RATE, WINDOW, HOP = 16000, 512, 256


@dataclass(frozen=True)
class CodecConfig:
    width: int = 256
    latent: int = 48
    stages: int = 24
    bits: int = 8


@dataclass(frozen=True)
class VoiceConfig:
    width: int = 64


@dataclass(frozen=True)
class KeywordConfig:
    words: tuple[str, ...] = ()
    width: int = 64
