"""Trains a full-band restorer's gains above 8 kHz, with its predictor as it stands."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from hopline.models.flow.restorer import Restorer
from hopline.models.flow.tasks import BINS, EXPONENT
from hopline.models.spectral import Stft, power
from hopline.tools import console
from hopline.tools.train.data import Data
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.trainer import Stage
from hopline.tools.train.world import FullBandWorld

_LEAST_RATE = 32000
_FRAMES = 96


def top_band_stages(model: Restorer, data: Data, recipe: Recipe) -> list[Stage]:
    config, device = model.config, next(model.parameters()).device
    if not model.top_band:
        return []
    speech = data.recordings("speech", config.rate, _LEAST_RATE)
    if not speech.sources:
        if data.part != "validation":
            console.say("No speech is sampled at 32 kHz or more, so the top band is not trained.")
        return []
    world = FullBandWorld(speech, data.recordings("noise", config.rate), _FRAMES * config.hop)
    stft = Stft(config.window, config.hop).to(device)

    def loss(rng: np.random.Generator) -> Tensor:
        noisy, clean = (
            stft(torch.from_numpy(x).to(device)) for x in world.batch(rng, recipe.batch)
        )
        given = model.prepare(noisy)
        made = model.whole_spectrum(noisy, model.expand(given.estimate, given), given)
        scale = (power(clean[..., :BINS]).mean((1, 2), keepdim=True) + 1e-20).rsqrt()
        return _top_band_error(made[..., BINS:] * scale, clean[..., BINS:] * scale)

    return [recipe.stage("top_band", model.top_band, loss)]


def _top_band_error(made: Tensor, wanted: Tensor) -> Tensor:
    """Both are scaled so that the speech below 8 kHz has a power of one.

    Compressed magnitudes count the hiss between words. The error's share of the top band's own
    power counts the sibilants, however quiet a voice is up there.
    """
    powers = power(made) + 1e-8, power(wanted) + 1e-8
    shortfall = powers[1] ** (EXPONENT / 2) - powers[0] ** (EXPONENT / 2)
    magnitudes = (shortfall.square() + shortfall.relu().square()).mean()
    share = power(made - wanted).mean((1, 2)) / (powers[1].mean((1, 2)) + 1e-5)
    return 30 * magnitudes + 0.4 * (share + 3e-3).log10().mean() + 1
