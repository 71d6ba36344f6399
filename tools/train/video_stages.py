"""The stages that train the video models."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.models.video import motion
from hopline.models.video.unet_denoiser import UNetDenoiser
from hopline.models.video.upscaler import Upscaler
from hopline.tools.train.data import Data
from hopline.tools.train.footage import Footage, read_runs
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.trainer import Stage

_LONG_RUN = 14  # frames without gradients, now and then, so that old state is learned from too


def decibels(error: Tensor, floor: float) -> Tensor:
    """Each clip counts alike, as in PSNR."""
    return 10 * (error.square().flatten(1).mean(1) + floor).log10().mean()


def _clips(
    footage: Footage, rng: np.random.Generator, size: tuple[int, int, int], like: Tensor
) -> Tensor:
    count, frames, side = size
    clips = np.stack([footage.clip(rng, frames, side) for _ in range(count)])
    return torch.from_numpy(clips).to(like.device)


def upscale_stages(model: Upscaler, data: Data, recipe: Recipe) -> list[Stage]:
    footage = Footage(data.share_of(data.load(read_runs, "video")))

    def loss(rng: np.random.Generator) -> Tensor:
        lead_in = _LONG_RUN * (rng.random() < 0.12)
        size = (recipe.batch, lead_in + recipe.frames, 80)
        large = _clips(footage, rng, size, model.taps)[:, :, :1]
        ends = F.pixel_unshuffle(large, 2)
        noise = torch.rand_like(large[:, :1, :, :1, :1]).sub(0.8).clamp(min=0) * 0.04
        small = ends.mean(2, keepdim=True)
        small = ((small + noise * torch.randn_like(small)) * 255).round() / 255
        state, errors = model.first_state(small), []
        for index, (frame, end) in enumerate(zip(small.unbind(1), ends.unbind(1), strict=True)):
            with torch.set_grad_enabled(index >= lead_in):
                guide = model.guidance(state, frame, cuts=False)
                # A later point shows some of the answer, so it must not reach the next frame.
                is_last = index == size[1] - 1
                time = rng.uniform(0.1, 0.9) if is_last and rng.random() < 0.25 else 0.0
                start = guide.base.detach() + model.config.sigma * torch.randn_like(end)
                found = model.predict_end(start + (end - start) * time, time, guide)
                state = model.next_state(found, guide, state[2])
            errors.append(found - end)
        inner = (..., slice(2, -2), slice(2, -2))
        return decibels(torch.stack(errors[lead_in:], 1)[inner], 2e-5) + 0.1 * decibels(
            (guide.base - end)[inner], 2e-5
        )

    return [recipe.stage("flow", model, loss)]


def camera_noise(planes: Tensor, level: Tensor, clumped: Tensor) -> Tensor:
    noise = torch.randn_like(planes)
    blurred = motion.smoothed(noise.flatten(0, 1), (1, 5, 1)).reshape(noise.shape) * 1.8
    return ((planes + level * torch.where(clumped, blurred, noise)).clamp(0, 1) * 255).round() / 255


def unet_denoiser_stages(model: UNetDenoiser, data: Data, recipe: Recipe) -> list[Stage]:
    footage = Footage(data.share_of(data.load(read_runs, "video")))

    def loss(rng: np.random.Generator) -> Tensor:
        is_long = rng.random() < 0.15
        size = (
            (max(recipe.batch // 2, 1), _LONG_RUN, 64)
            if is_long
            else (recipe.batch, recipe.frames, 64)
        )
        clips = _clips(footage, rng, size, model.head.weight)
        luma = clips[:, :, :1]
        chroma = F.avg_pool2d(clips[:, :, 1:].flatten(0, 1), 2).unflatten(0, size[:2])
        loud, colour, kind = torch.rand(3, size[0], 1, 1, 1, 1, device=clips.device)
        level = (2 + 22 * loud) / 255
        found = model.planes(
            camera_noise(luma, level, kind < 0.1),
            camera_noise(chroma, level * (0.3 + 0.8 * colour), kind < 0.1),
            cuts=False,
        )
        inner = (..., slice(2, -2), slice(2, -2))
        return decibels((found[0] - luma)[inner], 1e-5) + 0.25 * decibels(found[1] - chroma, 1e-5)

    return [recipe.stage("predictor", model, loss)]
