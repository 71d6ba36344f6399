"""The stages that train `video-denoise`.

No gradient goes back through time, since a Kalman gain that is best now is also best for later. So
a step needs only one frame of each clip. Many clips play at once, and each step moves some on.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.video.denoiser.blocks import BLOCK
from hopline.models.video.denoiser.meter import LEAST_NOISE
from hopline.models.video.denoiser.model import VideoDenoiser
from hopline.models.video.denoiser.scales import pooled
from hopline.models.video.denoiser.temporal import Average
from hopline.program.value import Array
from hopline.tools.train.camera import as_planes
from hopline.tools.train.data import Data
from hopline.tools.train.footage import read_runs
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.scenes import SIDE, Scenes
from hopline.tools.train.trainer import Stage
from hopline.tools.train.video_stages import decibels

_RUNS_IN_A_FILE, _BATCHES_PLAYING = 20, 8
_VALIDATION_CLIPS, _VALIDATION_FRAMES = 4, 5
_LEAST_ERROR = 8e-6  # 51 dB, which is as good as perfect
_STILL = 1.5 / 255  # a clean pixel that changes by less than this should not change in the output
_TRAIL_SIDE, _TRAIL_WEIGHT = 12, 0.5
Planes = tuple[Tensor, Tensor]


@dataclass
class _Player:
    """One clip after another, and what the model remembers of the present one."""

    frames: Iterator[tuple[Array, Array]]
    past: Average
    last_luma: Tensor
    """Two channels for the last frame: the clean luma, and the output's error in it."""


def _meter_loss(levels: Tensor, luma_noise: Tensor, chroma_noise: Tensor) -> Tensor:
    """Against the noise that each block really has. Bars, which have none at all, do not count."""
    variances = [
        pooled(luma_noise.square(), BLOCK),
        pooled(pooled(luma_noise, 4).square(), BLOCK // 4) * 16,
        pooled(pooled(chroma_noise, 2).square(), BLOCK // 4).mean(1, keepdim=True) * 4,
    ]
    wanted = 0.5 * (torch.cat(variances, 1) + LEAST_NOISE**2).log()
    is_bar = (variances[0] == 0) & (variances[0].amax((2, 3), keepdim=True) > 0)
    return (F.smooth_l1_loss(levels, wanted, reduction="none", beta=0.2) * ~is_bar).mean()


def video_denoiser_stages(model: VideoDenoiser, data: Data, recipe: Recipe) -> list[Stage]:
    scenes = Scenes(data.share_of(data.load(read_runs, "video", _RUNS_IN_A_FILE)))
    nothing = Average.of_nothing(model.spatial.head.weight, 1, SIDE, SIDE)
    no_luma = nothing.luma.new_full((1, 2, SIDE, SIDE), -1)  # so that no pixel counts as still

    def new_players(count: int) -> list[_Player]:
        return [_Player(iter(()), nothing, no_luma) for _ in range(count)]

    def next_frames(
        players: Sequence[_Player], rng: np.random.Generator, length: int
    ) -> list[Planes]:
        """One frame of each player: clean, and then noisy."""
        pairs = []
        for player in players:
            if (pair := next(player.frames, None)) is None:
                player.frames = zip(*scenes.pair(rng, length), strict=True)
                player.past, player.last_luma = nothing, no_luma
                pair = next(player.frames)
            pairs.append(pair)
        return [as_planes(np.stack(x), no_luma.device) for x in zip(*pairs, strict=True)]

    def play(
        players: Sequence[_Player], rng: np.random.Generator, length: int, trail_weight: float
    ) -> Tensor:
        """Moves each player on by a frame, and gives the loss on those frames."""
        clean, noisy = next_frames(players, rng, length)
        past = Average(*map(torch.cat, zip(*(player.past for player in players), strict=True)))
        last_clean, last_error = torch.cat([player.last_luma for player in players]).split(1, 1)
        average = model.temporal(past, *noisy)
        luma, chroma = model.spatial(average)
        error = luma - clean[0]
        for index, player in enumerate(players):
            player.past = Average(*(x[index : index + 1].detach().clone() for x in average))
            player.last_luma = torch.cat([clean[0][index], error[index].detach()])[None]
        flicker = (error - last_error) * ((clean[0] - last_clean).abs() < _STILL)
        return (
            decibels(error, _LEAST_ERROR)
            + 0.3 * decibels(chroma - clean[1], _LEAST_ERROR)
            + 0.2 * decibels(flicker, _LEAST_ERROR)
            # A faint trail is wide, so it shows where a mean over many pixels has cancelled noise.
            + trail_weight * decibels(pooled(error, _TRAIL_SIDE), _LEAST_ERROR / _TRAIL_SIDE)
            # The next frame starts from the average, so its error counts too.
            + 0.25 * decibels(average.luma - clean[0], _LEAST_ERROR)
            + 3 * _meter_loss(average.levels, noisy[0] - clean[0], noisy[1] - clean[1])
        )

    playing = new_players(_BATCHES_PLAYING * recipe.batch)

    def training_loss(trail_weight: float, rng: np.random.Generator) -> Tensor:
        chosen = [playing[index] for index in rng.choice(len(playing), recipe.batch, False)]
        return play(chosen, rng, int(rng.integers(3, recipe.frames)), trail_weight)

    def validation_loss(trail_weight: float, rng: np.random.Generator) -> Tensor:
        """It must be the same at each call, so its clips start afresh."""
        players, length = new_players(_VALIDATION_CLIPS), _VALIDATION_FRAMES
        return [play(players, rng, length, trail_weight) for _ in range(length)][-1]

    loss = validation_loss if data.part == "validation" else training_loss
    # The meter has a loss of its own, in which trails have no part, so polishing leaves it alone.
    filters = [part for part in model.temporal.children() if part is not model.temporal.meter]
    polished = nn.ModuleList([*filters, model.spatial])
    return [
        recipe.stage("predictor", model, functools.partial(loss, 0)),
        recipe.stage("polish", polished, functools.partial(loss, _TRAIL_WEIGHT)),
    ]
