"""How each shipped model is trained. These are the defaults of `hopline train`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    needs: tuple[str, ...]
    """The options that name its data."""
    predictor_steps: int = 0
    polish_steps: int = 0
    flow_steps: int = 0
    batch: int = 4
    frames: int = 160
    """The length of a clip."""
    starts_from: str | None = None
    """A shipped model whose weights it takes over, where they fit."""
    pace: float = 1.0
    """Scales every learning rate."""


_SPEECH = ("speech",)
RECIPES = {
    "denoise": Recipe(("speech", "noise"), 10000, 2400, 2000),
    "denoise-fast": Recipe(("speech", "noise"), 100, 900, 150, 3, 384, "denoise", 0.5),
    "dereverb": Recipe(_SPEECH, 500, 1500, 400, starts_from="denoise"),
    "postfilter": Recipe(_SPEECH, 100, 1700, 500, starts_from="denoise"),
    "widen": Recipe(_SPEECH, 500, 0, 150, 8, 64, "denoise"),
    "rephase": Recipe(_SPEECH, 0, 900, 3000, 8, 32),
    "vocode": Recipe(_SPEECH, 0, 900, 600, 8, 32, "rephase"),
    "binaural": Recipe(("speech", "sofa"), 2500, 300, 400, 12, 32),
    "codec": Recipe(_SPEECH, 3000, batch=16, frames=48, starts_from="vocode"),
    "vad": Recipe(("speech", "noise"), 1000, batch=6, frames=192),
    "keywords": Recipe(("words", "speech", "noise"), 2000, batch=64),
    "upscale": Recipe(("video",), flow_steps=5000, frames=4),
    "video-denoise": Recipe(("video",), predictor_steps=4000, frames=6),
}
