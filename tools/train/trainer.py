"""The one trainer: stages in order, checkpoints, and any number of processes under torchrun."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn

from hopline import HoplineError
from hopline.files import write_atomically
from hopline.tools import console
from hopline.tools.train.optimiser import Optimiser

CHECKPOINT_VERSION = 2
CHECKPOINT_EVERY = 50


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    trained: nn.Module
    loss: Callable[[np.random.Generator], Tensor]
    keeps_statistics: bool = True
    """Whether batch norms stay as they are."""


@contextmanager
def processes(device: str) -> Iterator[tuple[str, int]]:
    """This process's device and rank. Under torchrun, it joins the others."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device, 0
        return
    if device == "cuda":
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        yield device, distributed.get_rank()
    finally:
        distributed.destroy_process_group()


def _average_gradients(module: nn.Module) -> None:
    parameters = list(module.parameters())
    for parameter in (each for each in parameters if each.grad is None):
        parameter.grad = torch.zeros_like(parameter)
    gradients = [each.grad for each in parameters if each.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(flat)
    for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(total.view(gradient.shape) / distributed.get_world_size())


def _schedule(step: int, steps: int) -> float:
    """Warm up, hold, then fall to zero. A run can be lengthened until the fall begins."""
    return min((step + 1) / min(60, steps / 8), 1.0, (steps - step) / (0.5 * steps))


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        stages: Sequence[Stage],
        seed: int,
        identity: str,
        inputs: Mapping[str, str],
    ) -> None:
        """`model` holds all that trains. A checkpoint resumes only under the same `identity`, and
        with the same `inputs`: for each option, its value or a digest of its files.
        """
        self.model, self.stages, self._seed, self._inputs = model, stages, seed, dict(inputs)
        self._identity = f"{identity} --seed {seed}"
        self._rank = distributed.get_rank() if distributed.is_initialized() else 0
        self.done = {stage.name: 0 for stage in stages}
        self._optimisers = {stage.trained: Optimiser(stage.trained) for stage in stages}

    def run(self, checkpoint: Path, report: Callable[[str, int, float], None]) -> None:
        if checkpoint.exists():
            self._resume(checkpoint)
        for stage in self.stages:
            self.model.train(not stage.keeps_statistics).requires_grad_(False)
            stage.trained.requires_grad_(True)
            while self.done[stage.name] < stage.steps:
                loss, step = self._step(stage), self.done[stage.name]
                if not self._rank and (step % CHECKPOINT_EVERY == 0 or step == stage.steps):
                    self._save(checkpoint)
                report(stage.name, step, loss)
        self.model.eval()

    def _step(self, stage: Stage) -> float:
        step = self.done[stage.name]
        # Seeding each step makes a resumed run the same as an unbroken one.
        rng = np.random.default_rng([self._seed, self.stages.index(stage), step, self._rank])
        torch.manual_seed(int(rng.integers(2**62)))
        loss = stage.loss(rng)
        if not loss.isfinite():
            raise HoplineError(
                f"the loss is not finite at {stage.name} step {step}.\nCheck the data."
            )
        loss.backward()
        if distributed.is_initialized():
            _average_gradients(stage.trained)
        self._optimisers[stage.trained].step(stage.learning_rate * _schedule(step, stage.steps))
        self.done[stage.name] += 1
        return loss.item()

    def _save(self, checkpoint: Path) -> None:
        state = {
            "version": CHECKPOINT_VERSION,
            "started_with": self._identity,
            "inputs": self._inputs,
            "done": self.done,
            "model": self.model.state_dict(),
            "optimisers": [each.state_dict() for each in self._optimisers.values()],
        }
        content = io.BytesIO()
        torch.save(state, content)
        write_atomically(checkpoint, content.getvalue())

    def _resume(self, checkpoint: Path) -> None:
        restart = "Delete it to start again, or choose another output."
        try:
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
            version, started_with = state["version"], state["started_with"]
        except Exception as error:  # torch raises many kinds for a damaged file
            raise HoplineError(f"{checkpoint} is not a readable checkpoint.\n{restart}") from error
        if version > CHECKPOINT_VERSION:
            raise HoplineError(f"{checkpoint} has checkpoint format {version}. Upgrade Hopline.")
        if started_with != self._identity:
            raise HoplineError(f"{checkpoint} was started with {started_with}.\n{restart}")
        if version == 1:
            console.say(f"{checkpoint} does not record its data, which is taken to be this run's.")
        elif changed := state["inputs"].items() ^ self._inputs.items():
            options = " and ".join(sorted({option for option, _ in changed}))
            raise HoplineError(
                f"{checkpoint} is from a run with something else under {options}.\n{restart}"
            )
        for stage in self.stages:
            if (done := state["done"][stage.name]) > stage.steps:
                raise HoplineError(
                    f"{checkpoint} is at {stage.name} step {done}, past the {stage.steps} asked "
                    f"for.\n{restart}"
                )
        self.model.load_state_dict(state["model"])
        self.done = state["done"]
        for optimiser, saved in zip(self._optimisers.values(), state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)


def checkpoint_path(output: Path) -> Path:
    return output.with_name(output.name + ".checkpoint")
