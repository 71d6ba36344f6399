"""Trains the voice detector and the keyword spotter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.errors import HoplineError
from hopline.models.spectral import power
from hopline.models.speech.configs import HOP
from hopline.models.speech.detectors import (
    KEYWORD_FRAMES,
    VOICE_LOOK_AHEAD,
    KeywordSpotter,
    VoiceDetector,
)
from hopline.tools.train.data import Data
from hopline.tools.train.excerpts import Signal
from hopline.tools.train.mixer import Mixer
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.trainer import Stage
from hopline.tools.train.voices import RATE, from_db, rms
from hopline.tools.train.words import OTHER, read_words

_SPEECH_DB = -27  # a frame counts as speech from this far under its clip's loudest ones


def voice_stages(model: VoiceDetector, data: Data, recipe: Recipe) -> list[Stage]:
    """The labels are not a person's: they come from the level of the clean speech."""
    mixer = Mixer(data.recordings("speech"), data.recordings("noise"), recipe.frames * HOP)

    def loss(rng: np.random.Generator) -> Tensor:
        noisy, clean = (
            torch.from_numpy(x).to(model.head.weight.device) for x in mixer.batch(rng, recipe.batch)
        )
        # More examples from the same clips: each voice under another's noise, and noise alone.
        noise = noisy - clean
        others = noise.roll(1, 0) * (clean.std(1) / noisy.roll(1, 0).std(1))[:, None]
        alone = others[: len(others) // 2 + 1]
        heard = torch.cat([noisy, clean + others, alone * 3 * torch.rand_like(alone[:, :1])])
        energy = power(model.mel.stft(clean))[..., 3:].sum(-1)
        loudest = energy.quantile(0.95, 1, keepdim=True)
        speaking = (energy > loudest * float(from_db(2 * _SPEECH_DB))).float()
        labels = torch.cat([speaking, speaking, 0 * speaking[: len(alone)]])
        known = (..., slice(-VOICE_LOOK_AHEAD))
        return F.binary_cross_entropy_with_logits(model(heard)[known], labels[known])

    return [recipe.stage("predictor", model, loss)]


class _Examples:
    """Draws a noisy clip and its class: a word, or else other speech or nothing, which are 0."""

    def __init__(self, words: Sequence[str], data: Data) -> None:
        everything = data.load(read_words, "words")
        said = [each for each in everything if not each.is_kept_back]
        self._classes = {word: index for index, word in enumerate((OTHER, *words))}
        if missing := sorted(set(words) - {each.word for each in said}):
            raise HoplineError(f"too few speakers say '{missing[0]}'.\nRecord more of them.")
        if foreign := sorted({each.word for each in everything} - self._classes.keys()):
            raise HoplineError(f"this model has no word '{foreign[0]}'.\nTrain without --from.")
        self._said = data.share_of(said)
        self._speech, self._noise = data.recordings("speech"), data.recordings("noise")

    def __call__(self, rng: np.random.Generator) -> tuple[Signal, int]:
        length, kind = (KEYWORD_FRAMES - 1) * HOP, rng.random()
        voice, label = np.zeros(length, np.float32), 0
        if kind < 0.3:
            voice = self._speech.excerpt(rng, length)
        elif kind < 0.96:
            said = self._said[int(rng.integers(len(self._said)))]
            times = (np.arange(length) - RATE / 2) * rng.uniform(0.85, 1.15) + RATE / 2
            places = (times + rng.uniform(-0.12, 0.12) * RATE).clip(0, RATE - 1.01)
            whole, part = places.astype(int), places % 1
            voice = said.samples[whole] * (1 - part) + said.samples[whole + 1] * part
            label = self._classes[said.word]
        noise = self._noise.excerpt(rng, length)
        heard = voice / rms(voice) + noise / (rms(noise) + 1e-4) * from_db(-rng.uniform(4, 60))
        return heard * from_db(rng.uniform(-46, -16)), label


def _recoloured(bands: Tensor) -> Tensor:
    """Each clip gets a random tone colour, and a few neighbouring bands are hidden."""
    (count, height, _), device = bands.shape, bands.device
    tone = F.interpolate(0.4 * torch.randn(count, 1, 6, device=device), height, mode="linear")
    centres = torch.randint(height, (count, 1, 1), device=device)
    distances = (torch.arange(height, device=device)[:, None] - centres).abs()
    hidden = distances < torch.randint_like(centres, 4)
    return torch.where(hidden, bands.mean((1, 2), keepdim=True), bands + tone.mT)


def keyword_stages(model: KeywordSpotter, data: Data, recipe: Recipe) -> list[Stage]:
    examples, device = _Examples(model.config.words, data), model.head.weight.device

    def loss(rng: np.random.Generator) -> Tensor:
        clips, labels = zip(*(examples(rng) for _ in range(recipe.batch)), strict=True)
        bands = model.mel(torch.from_numpy(np.stack(clips)).float().to(device)).mT
        bands = _recoloured(bands)
        wanted = torch.tensor(labels, device=device)
        return F.cross_entropy(model.classify(bands)[..., 0], wanted, label_smoothing=0.02)

    return [recipe.stage("predictor", model, loss, keeps_statistics=False)]
