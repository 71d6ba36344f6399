"""A shipped task's examples, for a user's own network: what it gets, and what it should give."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hopline.errors import HoplineError
from hopline.graph.spec import Spec
from hopline.models.flow.tasks import WINDOW
from hopline.models.video.adapter import to_rgb
from hopline.tools.train.data import Data
from hopline.tools.train.footage import Footage, read_runs
from hopline.tools.train.losses import SoundLoss, Weights
from hopline.tools.train.recipes import Pace, Recipe
from hopline.tools.train.tasks import TASKS, FlowTask
from hopline.tools.train.video_stages import camera_noise, decibels
from hopline.tools.train.voices import RATE
from hopline.tools.train.world import FullBandWorld

REPAIRS = ("denoise", "denoise-16k", "dereverb", "postfilter", "widen")
"""The tasks whose input is damaged sound."""
# The other terms of the loss are modelled on hearing at 16 kHz.
_AT_ANY_RATE = Weights(magnitude=6, lost=2, complex=3, snr=0.008)
_FRAME_RATE, _SIDE = 30, 64


@dataclass(frozen=True)
class Pairs:
    """Tensors have an axis of clips, and then those of a graph's signal: channels to time."""

    draw: Callable[[np.random.Generator, int], tuple[Tensor, Tensor]]
    """So many damaged clips, and the same clean."""
    judge: Callable[[Tensor, Tensor], Tensor]
    """The task's loss, of what was made against the clean clips."""


@dataclass(frozen=True)
class BorrowedTask:
    """A shipped task, which lends its examples and its loss to a user's network."""

    name: str
    rate: int = RATE

    def require_one_of(self, names: tuple[str, ...], trained: str) -> None:
        if self.name not in names:
            raise HoplineError(
                f"{trained} cannot be trained for {self.name}.\nChoose from {', '.join(names)}."
            )
        if self.rate != RATE and self.name != "denoise":
            raise HoplineError("only denoise trains at any rate.\nRemove --rate.")

    @property
    def hop(self) -> int:
        """16 ms, as in the shipped models."""
        return round(WINDOW // 2 * self.rate / RATE)

    @property
    def spec(self) -> Spec:
        """Of one clip."""
        if isinstance(TASKS[self.name], FlowTask):
            return Spec.audio(self.rate, 1)
        return Spec.video(_FRAME_RATE, _SIDE, _SIDE)

    def recipe(self, **stages: Pace) -> Recipe:
        return replace(TASKS[self.name].recipe, stages=stages)

    def pairs(self, data: Data, recipe: Recipe, device: torch.device) -> Pairs:
        task, length = TASKS[self.name], recipe.frames * self.hop
        if not isinstance(task, FlowTask):
            return _noisy_video(data, recipe.frames, device)
        if self.rate == RATE:
            clips, weights = task.examples(data, length), task.weights
        else:
            speech, noise = (data.recordings(name, self.rate) for name in ("speech", "noise"))
            clips, weights = FullBandWorld(speech, noise, length), _AT_ANY_RATE
        loss = SoundLoss().to(device)

        def draw(rng: np.random.Generator, size: int) -> tuple[Tensor, Tensor]:
            heard, clean = (torch.from_numpy(x).to(device)[:, None] for x in clips.batch(rng, size))
            return heard, clean

        return Pairs(draw, lambda made, clean: loss(made[:, 0], clean[:, 0], weights))


def _noisy_video(data: Data, frames: int, device: torch.device) -> Pairs:
    footage = Footage(data.share_of(data.load(read_runs, "video")))

    def as_signals(clips: Tensor) -> Tensor:
        return torch.stack([to_rgb(clip.movedim(0, -1)).clamp(0, 1) for clip in clips])

    def draw(rng: np.random.Generator, size: int) -> tuple[Tensor, Tensor]:
        clips = np.stack([footage.clip(rng, frames, _SIDE) for _ in range(size)])
        clean = torch.from_numpy(clips).to(device)
        loud, kind = torch.rand(2, size, 1, 1, 1, 1, device=device)
        return as_signals(camera_noise(clean, (2 + 22 * loud) / 255, kind < 0.1)), as_signals(clean)

    return Pairs(draw, lambda made, clean: decibels(made - clean, 1e-5))
