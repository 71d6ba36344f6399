"""The stages that train a flow model, for any task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hopline.models.flow.model import FlowModel, Given
from hopline.models.flow.restorer import Restorer
from hopline.models.flow.solvers import SOLVERS, Schedule
from hopline.models.flow.tasks import MEL_BANDS, WINDOW
from hopline.models.spectral import MEL_FLOOR, Istft, Stft, mel_filters, power
from hopline.tools.train.data import Data
from hopline.tools.train.excerpts import Signal
from hopline.tools.train.losses import SoundLoss, Weights
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.tableau import Solver
from hopline.tools.train.top_band_stage import top_band_stages
from hopline.tools.train.trainer import Stage

_POLISH_CALLS = 5
_AS_HEARD = Weights(magnitude=3, envelope=0.5, adapted=0.5, octaves=0.1)


class Examples(Protocol):
    """Where a task's clips come from."""

    def batch(self, rng: np.random.Generator, size: int) -> list[Signal]:
        """What the model hears, the clean sound, and any further inputs."""


class FlowLosses:
    """Each method draws a batch, and gives the loss of one way to use the model."""

    def __init__(self, model: FlowModel, examples: Examples, batch: int, weights: Weights) -> None:
        self.model, self._examples, self._batch = model, examples, batch
        config, self._device = model.config.without_top_band(), next(model.parameters()).device
        self._stft = Stft(config.window, config.hop, config.synthesis).to(self._device)
        self._istft = Istft(config.window, config.hop, config.synthesis).to(self._device)
        mel = mel_filters(config.rate, WINDOW, MEL_BANDS, 0, config.rate / 2)
        self._mel = mel.T.to(self._device)
        self._loss, self._weights = SoundLoss().to(self._device), weights

    def _draw(self, rng: np.random.Generator, size: int) -> tuple[Tensor, Tensor, Given]:
        batch = self._examples.batch(rng, max(size, 1))
        heard, clean, *others = (torch.from_numpy(part).to(self._device) for part in batch)
        seen = spectrum = self._stft(heard)
        if self.model.task.takes != "spectrum":
            seen = spectrum.abs()
        if self.model.task.takes == "mel":
            seen = (seen @ self._mel + MEL_FLOOR).log()
        return spectrum, clean.flatten(0, -2), self.model.prepare(seen, *others)

    def _judge(
        self, point: Tensor, spectrum: Tensor, clean: Tensor, given: Given, weights: Weights
    ) -> Tensor:
        restored = self.model.whole_spectrum(spectrum, self.model.expand(point, given), given)
        # Off the model's own grid of frames, where faults between frames show too.
        span = slice(int(torch.randint(WINDOW // 2, ())), clean.shape[1])
        loss: Tensor = self._loss(self._istft(restored)[:, span], clean[:, span], weights)
        return loss

    def estimate(self, rng: np.random.Generator, weights: Weights | None = None) -> Tensor:
        spectrum, clean, given = self._draw(rng, self._batch)
        return self._judge(given.estimate, spectrum, clean, given, weights or self._weights)

    def matching(self, rng: np.random.Generator) -> Tensor:
        """Flow matching: from a random point on the straight path, predict where it ends."""
        model, (spectrum, clean, given) = self.model, self._draw(rng, self._batch)
        end = model.end(self._stft(clean), given)
        start = model.start(given, torch.randn_like(end))
        count = len(spectrum)
        time = (torch.randperm(count) + torch.rand(count)).to(self._device) / count
        if model.task.family == "restorer":  # every solver starts at 0, so that gets extra weight
            time = (1.4 * time - 0.5).clamp(min=0)
        else:  # neither end of the path teaches much
            time = 0.08 + 0.8 * time
        along = time.repeat_interleave(len(end) // count)[:, None, None]
        found = model.flow(start + (end - start) * along, time, model.flow.condition(given))
        if model.task.family == "restorer" and model.config.flow_backbone != "unet":
            return self._judge(found, spectrum, clean, given, self._weights)
        return 10 * (power(found - end) / (1.1 - along)).mean()

    def solved(self, rng: np.random.Generator, schedule: Schedule | None = None) -> Tensor:
        """Through the whole solve, as the model is used."""
        schedule = schedule or self.model.config.schedule
        schedule = replace(schedule, steps=schedule.steps or 1)  # a model may leave its flow out
        size = self._batch if len(schedule.call_times) < 3 else self._batch // 2
        spectrum, clean, given = self._draw(rng, size)
        point = self.model.solve(given, torch.randn_like(given.estimate), schedule)
        return self._judge(point, spectrum, clean, given, self._weights)

    def trial(self, rng: np.random.Generator, solvers: Sequence[Solver]) -> list[float]:
        """Each solver's loss on one batch, from the same noise."""
        weights = _AS_HEARD if self._weights.audible else self._weights
        with torch.no_grad():
            spectrum, clean, given = self._draw(rng, self._batch)
            noise, seed, losses = torch.randn_like(given.estimate), int(rng.integers(2**62)), []
            for solver in solvers:
                torch.manual_seed(seed)
                schedule = self.model.config.schedule_of(*solver)
                point = self.model.solve(given, noise, schedule)
                losses.append(float(self._judge(point, spectrum, clean, given, weights)))
        return losses


def stages(losses: FlowLosses, first_weights: Weights, data: Data, recipe: Recipe) -> list[Stage]:
    model = losses.model
    # Of the flow networks, only the full-size one has batch norms to learn.
    matching = recipe.stage(
        "flow", model.flow, losses.matching, model.config.flow_backbone != "unet"
    )
    if model.task.family == "rephaser":
        brief = Schedule(SOLVERS["euler"], _POLISH_CALLS)
        return [matching, recipe.stage("polish", model.flow, lambda x: losses.solved(x, brief))]
    predictor = model.get_submodule("predictor")
    first = recipe.stage(
        "predictor", predictor, lambda x: losses.estimate(x, first_weights), keeps_statistics=False
    )
    if not isinstance(model, Restorer):
        return [first, matching, recipe.stage("polish", model.flow, losses.solved)]
    polish = recipe.stage("polish", predictor, losses.estimate)
    return [first, polish, matching, *top_band_stages(model, data, recipe)]
