"""Trains the echo canceller's suppressor, on what the adaptive filter leaves of simulated calls."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.models.echo.canceller import EchoCanceller
from hopline.models.echo.config import BINS
from hopline.models.echo.features import Features
from hopline.models.spectral import power
from hopline.tools import console
from hopline.tools.train.calls import Call, Calls, Talk
from hopline.tools.train.data import Data
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.trainer import Stage

CALL_SAMPLES = 7 * 2**14  # about seven seconds
_TALKS: tuple[Talk, ...] = ("double", "far", "double", "double", "near", "double", "far", "double")
# The loss looks at every low bin and at fewer high ones, much as the ear does.
_BINS = (*range(48), *range(48, 112, 2), *range(112, BINS, 4))
_MOST_CALLS, _VALIDATION_CALLS, _STEPS_PER_CALL = 1024, 48, 2
_COMPRESSION = 0.3  # magnitudes to this power are roughly loudness
_ECHO_HOLD_FRAMES = 90
_LOST_VOICE_WEIGHT = 1.5  # against echo that is left
_DISTANCE_WEIGHT, _SILENCE_WEIGHT = 20, 0.04


class Examples(NamedTuple):
    """Each begins with the axes (call, frame). Magnitudes are compressed, at a common level."""

    bands: Tensor
    bins: Tensor
    frames: Tensor
    error: Tensor
    wanted: Tensor
    only_echo: Tensor


@torch.no_grad()
def examples_of(model: EchoCanceller, calls: list[Call]) -> Examples:
    device = model.linear.shapes.device
    near, far, voice, noise, echo = (
        torch.from_numpy(np.stack([getattr(call, part) for call in calls])).to(device)
        for part in ("near", "far", "voice", "noise", "echo")
    )
    _, error, features, _ = model.linear(near, far[:, None])
    voice_bins, noise_bins = model.linear.stft(voice), model.linear.stft(noise)
    voice_power, noise_power, echo_power = (
        power(x).mean(-1) for x in (voice_bins, noise_bins, model.linear.stft(echo))
    )
    # The room's noise stays, unless there is echo about: noise in the echo's shape is still echo.
    is_audible = (echo_power > noise_power.mean(1, keepdim=True)).float()
    has_echo = F.max_pool1d(F.pad(is_audible, (_ECHO_HOLD_FRAMES - 1, 0)), _ECHO_HOLD_FRAMES, 1)
    wanted = power(voice_bins + noise_bins * (1 - has_echo[..., None]))

    # A quiet voice under a loud echo matters as much as a loud one.
    voice_level, near_level = voice.square().mean(1), near.square().mean(1)
    level = torch.where(voice_level > 0, voice_level, 0.3 * near_level)[:, None]
    error_size, wanted_size = (
        (x[..., _BINS] / level[..., None]) ** (_COMPRESSION / 2) for x in (power(error), wanted)
    )
    only_echo = has_echo * (voice_power < 1e-4 * level)
    wanted_size = torch.minimum(wanted_size, error_size)
    bins = features.bins[..., _BINS]
    parts = features.bands, bins, features.frames, error_size, wanted_size, only_echo
    return Examples(*(part.half() for part in parts))


def simulate(model: EchoCanceller, calls: Calls, count: int, seed: int) -> Examples:
    group = 2 * len(_TALKS)
    kept: list[Tensor] = []
    for first in range(0, count, group):
        made = [
            calls.call(np.random.default_rng([seed, index]), _TALKS[index % len(_TALKS)])
            for index in range(first, min(first + group, count))
        ]
        parts = examples_of(model, made)
        kept = kept or [part.new_empty(count, *part.shape[1:], device="cpu") for part in parts]
        for store, part in zip(kept, parts, strict=True):
            store[first : first + group] = part
    return Examples(*kept)


def _stored_examples(model: EchoCanceller, data: Data, count: int) -> Examples:
    """The filter is not trained and costs more than the network, so each call is filtered once.

    The result lies with the decoded recordings, where a resumed run finds it.
    """
    name = hashlib.sha256(repr((data.digests(), data.part, count)).encode()).hexdigest()[:16]
    path = data.store / f"{name}.calls"
    if not path.exists():
        calls = Calls(
            data.recordings("speech"), data.recordings("noise"), data.rooms(), CALL_SAMPLES
        )
        console.say(f"Simulating {count} calls.")
        unfinished = path.with_suffix(".unfinished")
        seed = int(data.part == "validation")
        torch.save(tuple(simulate(model, calls, count, seed)), unfinished)
        unfinished.replace(path)
    return Examples(*torch.load(path, mmap=True, weights_only=True))


def excerpts(examples: Examples, rng: np.random.Generator, batch: int, frames: int) -> Examples:
    count, length = examples.error.shape[:2]
    # Many begin with the call, when the filter has learned nothing yet.
    starts = rng.integers(-length // 8, length - frames + 1, batch).clip(min=0)
    places = list(zip(rng.integers(count, size=batch), starts, strict=True))
    return Examples(
        *(
            torch.stack([part[call, start : start + frames] for call, start in places]).float()
            for part in examples
        )
    )


def suppression_loss(model: EchoCanceller, batch: Examples) -> Tensor:
    logits = model.suppressor(Features(batch.bands, batch.bins, batch.frames), torch.tensor(_BINS))
    output = batch.error * (_COMPRESSION * F.logsigmoid(logits)).exp()
    distance = F.leaky_relu(output - batch.wanted, _LOST_VOICE_WEIGHT**0.5).square().mean()
    # With no voice to hide it, even a faint echo is heard. A logarithm keeps pushing it down.
    loudness = (output.square().mean(-1) / 1e-3).log1p()
    return _DISTANCE_WEIGHT * distance + _SILENCE_WEIGHT * (loudness * batch.only_echo).mean()


def echo_stages(model: EchoCanceller, data: Data, recipe: Recipe) -> list[Stage]:
    most = _VALIDATION_CALLS if data.part == "validation" else _MOST_CALLS
    count = min(recipe.stages["suppressor"].steps // _STEPS_PER_CALL + 1, most)
    examples, device = _stored_examples(model, data, count), model.linear.shapes.device

    def loss(rng: np.random.Generator) -> Tensor:
        batch = excerpts(examples, rng, recipe.batch, recipe.frames)
        return suppression_loss(model, Examples(*(part.to(device) for part in batch)))

    return [recipe.stage("suppressor", model.suppressor, loss)]
