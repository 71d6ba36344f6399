"""Trains the denoiser: the predictor, its perceptual polish, then the flow over both."""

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
from hopline.models.denoiser import EXPONENT, HOP, Denoiser, DenoiserConfig
from hopline.models.predictor import BINS
from hopline.models.spectral import compress
from hopline.tools.train.losses import AudibleError, SpeechLoss
from hopline.tools.train.mixer import Mixer, Signal
from hopline.tools.train.optimiser import Optimiser

CHECKPOINT_VERSION = 1
CHECKPOINT_EVERY = 50
CLIP_SAMPLES = 160 * HOP
_NETWORKS = {"predictor": "predictor", "polish": "predictor", "flow": "flow"}  # by stage
_LEARNING_RATES = {"predictor": 5e-3, "polish": 1.2e-3, "flow": 4e-3}
_AUDIBLE_WEIGHT = 0.2


@dataclass(frozen=True)
class Recipe:
    predictor_steps: int
    polish_steps: int
    flow_steps: int
    batch: int
    seed: int
    backbone: str = "conv"

    @property
    def stages(self) -> dict[str, int]:
        steps = (self.predictor_steps, self.polish_steps, self.flow_steps)
        return dict(zip(_NETWORKS, steps, strict=True))


def _schedule(step: int, steps: int) -> float:
    """Warm up, hold, then fall to zero. A run can be lengthened until the fall begins."""
    return min((step + 1) / 60, 1.0, (steps - step) / (0.5 * steps))


class Trainer:
    def __init__(
        self, speech: Sequence[Signal], noise: Sequence[Signal], recipe: Recipe, device: str
    ) -> None:
        torch.manual_seed(recipe.seed)
        self.recipe, self.device = recipe, device
        self.model = Denoiser(DenoiserConfig(flow_backbone=recipe.backbone)).to(device)
        self._started_with = f"--seed {recipe.seed} --backbone {recipe.backbone}"
        self.done = dict.fromkeys(_NETWORKS, 0)
        self._mixer = Mixer(speech, noise, CLIP_SAMPLES)
        self._loss, self._audible = SpeechLoss().to(device), AudibleError().to(device)
        self._optimisers = {
            name: Optimiser(getattr(self.model, name)) for name in ("predictor", "flow")
        }

    def run(self, output: Path, report: Callable[[str, int, float], None]) -> None:
        """Train on from the checkpoint beside `output`, if there is one, and write the weights."""
        checkpoint = checkpoint_path(output)
        if checkpoint.exists():
            self._resume(checkpoint)
        for stage, steps in self.recipe.stages.items():
            self.model.train(stage == "predictor")  # later stages keep its batch statistics
            while self.done[stage] < steps:
                loss = self._step(stage, steps)
                if self.done[stage] % CHECKPOINT_EVERY == 0 or self.done[stage] == steps:
                    self._save(checkpoint)
                report(stage, self.done[stage], loss)
        write_atomically(output, storage.serialise(self.model))

    def _step(self, stage: str, steps: int) -> float:
        step = self.done[stage]
        # Seeding each step makes a resumed run the same as an unbroken one.
        rng = np.random.default_rng([self.recipe.seed, list(_NETWORKS).index(stage), step])
        torch.manual_seed(int(rng.integers(2**62)))
        batch = self._mixer.batch(rng, self.recipe.batch)
        noisy, clean = (torch.from_numpy(part).to(self.device) for part in batch)
        spectrum = self._flow_end(noisy, clean) if stage == "flow" else self._estimate(noisy)
        loss: Tensor = self._loss(spectrum, clean)
        if stage != "predictor":
            loss = loss + _AUDIBLE_WEIGHT * self._audible(spectrum, clean)
        if not loss.isfinite():
            raise HoplineError(f"the loss is not finite at {stage} step {step}. Check the data.")
        loss.backward()
        self._optimisers[_NETWORKS[stage]].step(_LEARNING_RATES[stage] * _schedule(step, steps))
        self.done[stage] += 1
        return loss.item()

    def _estimate(self, noisy: Tensor) -> Tensor:
        prediction = self.model.predict(self._loss.stft(noisy))
        return self.model.expand(prediction.estimate, prediction.level)

    def _flow_end(self, noisy: Tensor, clean: Tensor) -> Tensor:
        """Flow matching: from a random point on the straight path, predict where it ends."""
        with torch.no_grad():
            given = self.model.predict(self._loss.stft(noisy))
            end = compress(self._loss.stft(clean)[..., :BINS] / given.level, EXPONENT)
            start = given.estimate + self.model.config.sigma * torch.randn_like(end)
            # Every solver starts at time 0, so that point gets extra weight.
            time = (1.4 * torch.rand(len(end), device=self.device) - 0.5).clamp(min=0)
            point = start + (end - start) * time[:, None, None]
        condition = self.model.flow.condition(given.noisy, given.estimate, given.hidden)
        return self.model.expand(self.model.flow(point, time, condition), given.level)

    def _save(self, checkpoint: Path) -> None:
        state = {
            "version": CHECKPOINT_VERSION,
            "started_with": self._started_with,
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
            version, started_with = state["version"], state["started_with"]
        except Exception as error:  # torch raises many kinds for a damaged file
            raise HoplineError(f"{checkpoint} is not a readable checkpoint.\n{restart}") from error
        if version > CHECKPOINT_VERSION:
            raise HoplineError(f"{checkpoint} has checkpoint format {version}. Upgrade Hopline.")
        if started_with != self._started_with:
            raise HoplineError(f"{checkpoint} was started with {started_with}.\n{restart}")
        self.model.load_state_dict(state["model"])
        self.done = state["done"]
        for stage, optimiser in self._optimisers.items():
            optimiser.load_state_dict(state["optimisers"][stage])


def checkpoint_path(output: Path) -> Path:
    return output.with_name(output.name + ".checkpoint")
