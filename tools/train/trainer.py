"""The one trainer: stages in order, validation, checkpoints, and any number of processes."""

from __future__ import annotations

import copy
import ctypes
import math
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn

from hopline import HoplineError
from hopline.tools import console
from hopline.tools.train.checkpoints import START_AGAIN, read_checkpoint, write_checkpoint
from hopline.tools.train.optimiser import Optimiser

CHECKPOINT_EVERY, VALIDATE_EVERY = 50, 250
_VALIDATION_BATCHES = 24

Loss = Callable[[np.random.Generator], Tensor]
"""Draws a batch with the generator, and gives the loss on it."""


@dataclass(frozen=True)
class Stage:
    """A stretch of training, in which one part of a model learns from one loss."""

    name: str
    steps: int
    learning_rate: float
    trained: nn.Module
    loss: Loss
    keeps_statistics: bool = True
    """Whether batch norms stay as they are."""
    validation: Loss | None = None
    """The same loss on held-out data. The stage ends with the weights that did best on it."""


class Best(NamedTuple):
    """The lowest validation loss of a stage so far."""

    stage: str
    step: int
    loss: float
    weights: dict[str, Tensor]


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


def tune_process() -> None:
    """Settings that make training on a CPU faster, for a process that does nothing else."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # By default every large tensor gets fresh pages, which takes a quarter of a step's time.
        trim_threshold, mmap_threshold = -1, -3
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 2**30)


def _average_gradients(module: nn.Module) -> None:
    parameters = [each for each in module.parameters() if each.requires_grad]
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


def _seeded(*key: int) -> np.random.Generator:
    """Seeding each step makes a resumed run the same as an unbroken one."""
    rng = np.random.default_rng(key)
    torch.manual_seed(int(rng.integers(2**62)))
    return rng


class Trainer:
    """Runs stages one after another, and can be stopped at any time."""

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
        self._frozen = {each for each in model.parameters() if not each.requires_grad}
        self._best: Best | None = None
        self._began_in_version_1 = False

    def run(self, checkpoint: Path, report: Callable[[str, int, float], None]) -> None:
        if checkpoint.exists():
            self._resume(checkpoint)
        for stage in self.stages:
            self.model.requires_grad_(False)
            for parameter in stage.trained.parameters():
                parameter.requires_grad_(parameter not in self._frozen)
            while self.done[stage.name] < stage.steps:
                loss = self._step(stage)
                step = self.done[stage.name]
                is_last = step == stage.steps
                report(stage.name, step, loss)
                # A stage with only one validation would have nothing to choose from.
                if stage.steps > VALIDATE_EVERY and (is_last or step % VALIDATE_EVERY == 0):
                    self._validate(stage, step)
                if is_last:
                    self._take_best_weights(stage)
                if not self._rank and (is_last or step % CHECKPOINT_EVERY == 0):
                    self._save(checkpoint)
        self.model.eval()

    def _step(self, stage: Stage) -> float:
        step = self.done[stage.name]
        self.model.train(not stage.keeps_statistics)
        loss = stage.loss(_seeded(self._seed, self.stages.index(stage), step, self._rank))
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

    def _validate(self, stage: Stage, step: int) -> None:
        """Always on the same examples, so that the losses can be compared."""
        if stage.validation is None:
            return
        self.model.eval()
        with torch.no_grad():
            batches = range(_VALIDATION_BATCHES)
            mean = torch.stack([stage.validation(_seeded(n, self._rank)) for n in batches]).mean()
        if distributed.is_initialized():  # so that all processes choose the same step
            distributed.all_reduce(mean)
            mean /= distributed.get_world_size()
        loss, best = mean.item(), self._best
        if loss < (best.loss if best and best.stage == stage.name else math.inf):
            self._best = Best(stage.name, step, loss, copy.deepcopy(self.model.state_dict()))
        self._say(f"{stage.name} step {step}, validation loss {loss:.4f}")

    def _take_best_weights(self, stage: Stage) -> None:
        if (best := self._best) and best.stage == stage.name and best.step != stage.steps:
            self.model.load_state_dict(best.weights)
            self._say(f"{stage.name} keeps the weights of step {best.step}, which did best.")

    def _say(self, message: str) -> None:
        if not self._rank:
            console.say(message)

    def _save(self, checkpoint: Path) -> None:
        state = {
            "started_with": self._identity,
            "began_in_version_1": self._began_in_version_1,
            "inputs": self._inputs,
            "done": self.done,
            "model": self.model.state_dict(),
            "best": self._best and tuple(self._best),
            "optimisers": [each.state_dict() for each in self._optimisers.values()],
        }
        write_checkpoint(checkpoint, state)

    def _resume(self, checkpoint: Path) -> None:
        state = read_checkpoint(checkpoint)
        if (started_with := state["started_with"]) != self._identity:
            raise HoplineError(f"{checkpoint} was started with {started_with}.\n{START_AGAIN}")
        if state["inputs"] is None:
            self._say(f"{checkpoint} does not record its data, which is taken to be this run's.")
        elif changed := state["inputs"].items() ^ self._inputs.items():
            options = " and ".join(sorted({option for option, _ in changed}))
            raise HoplineError(
                f"{checkpoint} is from a run with something else under {options}.\n{START_AGAIN}"
            )
        for stage in self.stages:
            if (done := state["done"][stage.name]) > stage.steps:
                raise HoplineError(
                    f"{checkpoint} is at {stage.name} step {done}, past the {stage.steps} asked "
                    f"for.\n{START_AGAIN}"
                )
        self.model.load_state_dict(state["model"])
        self.done, self._began_in_version_1 = state["done"], state["began_in_version_1"]
        self._best = state["best"] and Best(*state["best"])
        for optimiser, saved in zip(self._optimisers.values(), state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
