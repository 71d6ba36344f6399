"""Trains the denoiser: the predictor first, then the flow over the frozen predictor."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hopline import HoplineError
from hopline.files import write_atomically
from hopline.models import storage
from hopline.models.denoiser import EXPONENT, HOP, Denoiser
from hopline.models.predictor import BINS
from hopline.models.spectral import compress
from hopline.tools.train.losses import SpeechLoss
from hopline.tools.train.mixer import Mixer, Signal
from hopline.tools.train.optimiser import Optimiser

CHECKPOINT_VERSION = 1
CHECKPOINT_EVERY = 50
CLIP_SAMPLES = 160 * HOP


@dataclass(frozen=True)
class Recipe:
    predictor_steps: int
    flow_steps: int
    batch: int
    seed: int
    learning_rate: float = 5e-3


def _schedule(step: int, steps: int) -> float:
    """Warm up, hold, then fall to zero. A run can be lengthened until the fall begins."""
    return min((step + 1) / 60, 1.0, (steps - step) / (0.5 * steps))


class Trainer:
    def __init__(
        self, speech: Sequence[Signal], noise: Sequence[Signal], recipe: Recipe, device: str
    ) -> None:
        torch.manual_seed(recipe.seed)
        self.recipe, self.device = recipe, device
        self.model = Denoiser().to(device)
        self.done = {"predictor": 0, "flow": 0}
        self._mixer = Mixer(speech, noise, CLIP_SAMPLES)
        self._loss = SpeechLoss().to(device)
        self._optimisers = {stage: Optimiser(getattr(self.model, stage)) for stage in self.done}

    def run(self, output: Path, report: Callable[[str, int, float], None]) -> None:
        """Train on from the checkpoint beside `output`, if there is one, and write the weights."""
        checkpoint = checkpoint_path(output)
        if checkpoint.exists():
            self._resume(checkpoint)
        totals = {"predictor": self.recipe.predictor_steps, "flow": self.recipe.flow_steps}
        for stage, steps in totals.items():
            self.model.train(stage == "predictor")
            while self.done[stage] < steps:
                loss = self._step(stage, steps)
                if self.done[stage] % CHECKPOINT_EVERY == 0 or self.done[stage] == steps:
                    self._save(checkpoint)
                report(stage, self.done[stage], loss)
        write_atomically(output, storage.serialise(self.model))

    def _step(self, stage: str, steps: int) -> float:
        step = self.done[stage]
        # Seeding each step makes a resumed run the same as an unbroken one.
        rng = np.random.default_rng([self.recipe.seed, stage == "flow", step])
        torch.manual_seed(int(rng.integers(2**62)))
        batch = self._mixer.batch(rng, self.recipe.batch)
        noisy, clean = (torch.from_numpy(part).to(self.device) for part in batch)
        loss = (self._predictor_loss if stage == "predictor" else self._flow_loss)(noisy, clean)
        if not loss.isfinite():
            raise HoplineError(f"the loss is not finite at {stage} step {step}. Check the data.")
        loss.backward()  # type: ignore[no-untyped-call]
        self._optimisers[stage].step(self.recipe.learning_rate * _schedule(step, steps))
        self.done[stage] += 1
        return loss.item()

    def _predictor_loss(self, noisy: Tensor, clean: Tensor) -> Tensor:
        prediction = self.model.predict(self._loss.stft(noisy))
        loss: Tensor = self._loss(self.model.expand(prediction.estimate, prediction.level), clean)
        return loss

    def _flow_loss(self, noisy: Tensor, clean: Tensor) -> Tensor:
        """Flow matching on a straight path, with the loss on the predicted end point."""
        with torch.no_grad():
            given = self.model.predict(self._loss.stft(noisy))
            end = compress(self._loss.stft(clean)[..., :BINS] / given.level, EXPONENT)
            start = given.estimate + self.model.config.sigma * torch.randn_like(end)
            # Every solver starts at time 0, so that point gets extra weight.
            time = (1.4 * torch.rand(len(end), device=self.device) - 0.5).clamp(min=0)
            point = start + (end - start) * time[:, None, None]
        condition = self.model.flow.condition(given.noisy, given.estimate, given.hidden)
        predicted = self.model.flow(point, time, condition)
        loss: Tensor = self._loss(self.model.expand(predicted, given.level), clean)
        return loss

    def _save(self, checkpoint: Path) -> None:
        state = {
            "version": CHECKPOINT_VERSION,
            "seed": self.recipe.seed,
            "done": self.done,
            "model": self.model.state_dict(),
            "optimisers": {stage: each.state_dict() for stage, each in self._optimisers.items()},
        }
        content = io.BytesIO()
        torch.save(state, content)
        write_atomically(checkpoint, content.getvalue())

    def _resume(self, checkpoint: Path) -> None:
        restart = "Delete it to start again, or choose another output."
        try:
            state = torch.load(checkpoint, map_location=self.device, weights_only=True)
            version, seed = state["version"], state["seed"]
        except Exception as error:  # torch raises many kinds for a damaged file
            raise HoplineError(f"{checkpoint} is not a readable checkpoint.\n{restart}") from error
        if version > CHECKPOINT_VERSION:
            raise HoplineError(f"{checkpoint} has checkpoint format {version}. Upgrade Hopline.")
        if seed != self.recipe.seed:
            raise HoplineError(f"{checkpoint} was started with --seed {seed}.\n{restart}")
        self.model.load_state_dict(state["model"])
        self.done = state["done"]
        for stage, optimiser in self._optimisers.items():
            optimiser.load_state_dict(state["optimisers"][stage])


def checkpoint_path(output: Path) -> Path:
    return output.with_name(output.name + ".checkpoint")
