"""The numbers of a training run: what data it takes, and how long and how fast it trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from hopline.errors import HoplineError
from hopline.tools.train.trainer import Stage

_FINE_TUNING_SHARE = 0.25  # of the steps, and of the learning rate


class Pace(NamedTuple):
    """How long and how fast one stage trains."""

    steps: int
    learning_rate: float


@dataclass(frozen=True)
class Recipe:
    """A task's defaults, which the command's options may change."""

    needs: tuple[str, ...]
    """The options that name its data."""
    stages: Mapping[str, Pace]
    """By name, in the order in which they run."""
    batch: int = 4
    frames: int = 160
    """The length of a clip."""
    may_use: tuple[str, ...] = ()
    """Options for more data, which it can do without."""

    def stage(
        self,
        name: str,
        trained: nn.Module,
        loss: Callable[[np.random.Generator], Tensor],
        keeps_statistics: bool = True,
    ) -> Stage:
        return Stage(name, *self.stages[name], trained, loss, keeps_statistics)

    def for_fine_tuning(self) -> Recipe:
        stages = {
            name: Pace(int(steps * _FINE_TUNING_SHARE), rate * _FINE_TUNING_SHARE)
            for name, (steps, rate) in self.stages.items()
        }
        return replace(self, stages=stages)

    def with_options(self, batch: int | None, first: int | None, **others: int | None) -> Recipe:
        """`first` is the steps of the first stage, and `others` are those of stages by name."""
        stages = dict(self.stages)
        for name, steps in [(next(iter(stages)), first), *others.items()]:
            if steps is None:
                continue
            if name not in stages:
                option = f"--{name.replace('_', '-')}-steps"
                raise HoplineError(f"this task has no {option}.\nUse --steps.")
            stages[name] = stages[name]._replace(steps=steps)
        return replace(self, stages=stages, batch=batch or self.batch)
