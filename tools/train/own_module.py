"""Trains a user's own module on a shipped task's examples, and writes a graph that runs it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from safetensors.torch import save
from torch import Tensor, nn

from hopline.errors import HoplineError
from hopline.models.spectral import Istft, Stft
from hopline.models.user.layouts import Adapter
from hopline.nodes.user_parameters import checked_layout, load_model
from hopline.tools.train.data import Data
from hopline.tools.train.pairs import REPAIRS, BorrowedTask
from hopline.tools.train.recipes import Pace, Recipe
from hopline.tools.train.trainer import Stage
from hopline.tools.train.voices import RATE

_PACE = Pace(steps=4000, learning_rate=2e-3)


@dataclass(frozen=True)
class OwnModule:
    """It takes damaged sound and gives it repaired: as samples, or as a spectrum if it has bins."""

    reference: str
    task: BorrowedTask
    layout: str

    def __post_init__(self) -> None:
        self.task.require_one_of(REPAIRS, "your own module")
        try:
            checked_layout(self.layout)
        except ValueError as error:
            raise HoplineError(f"{self.layout} is no layout.\nFor --layout, {error}.") from None

    @property
    def recipe(self) -> Recipe:
        return self.task.recipe(module=_PACE)

    def load(self, weights: Path | None) -> nn.Module:
        model = load_model(self.reference, {}, weights)
        if not list(model.parameters()):
            raise HoplineError(f"{self.reference} has no weights to train.\nGive it some layers.")
        return model

    def stages(self, model: nn.Module, data: Data, recipe: Recipe) -> list[Stage]:
        device, hop = next(model.parameters()).device, self.task.hop
        pairs = self.task.pairs(data, recipe, device)
        adapter = Adapter(model, self.layout, None, [1], 0)
        stft, istft = (kind(2 * hop, hop).to(device) for kind in (Stft, Istft))

        def loss(rng: np.random.Generator) -> Tensor:
            heard, clean = pairs.draw(rng, recipe.batch)
            given = stft(heard[:, 0]).mT if "F" in self.layout else heard[:, 0]
            made = self._call(adapter, given)
            sound = istft(made.mT)[:, : clean.shape[-1]] if "F" in self.layout else made
            return pairs.judge(sound[:, None], clean)

        return [recipe.stage("module", model, loss, keeps_statistics=False)]

    def _call(self, adapter: Adapter, given: Tensor) -> Tensor:
        kind = "a complex spectrum" if "F" in self.layout else "samples"
        fix = (
            f"It must take {kind} with the axes {self.layout}, and give the same. Or set --layout."
        )
        try:
            made: Tensor = adapter(given)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise HoplineError(f"{self.reference} failed: {error}\n{fix}") from error
        if (made.shape, made.is_complex()) != (given.shape, given.is_complex()):
            shapes = f"{given.dtype} {tuple(given.shape)} into {made.dtype} {tuple(made.shape)}"
            raise HoplineError(f"{self.reference} turns {shapes}.\n{fix}")
        return made.to(given.dtype)

    def serialise(self, model: nn.Module) -> bytes:
        # Cloning parts tied weights, which safetensors would refuse.
        return save({name: x.cpu().clone().contiguous() for name, x in model.state_dict().items()})

    def graph_text(self, weights: Path) -> str:
        """For a file beside `weights`."""
        where, _, name = self.reference.rpartition(":")
        if where.endswith(".py"):
            where = Path(os.path.relpath(where, weights.parent)).as_posix()
        model = {"module": f"{where}:{name}", "weights": weights.name, "layout": self.layout}
        middle = {"model": {"type": "torch", **model}}
        if "F" in self.layout:
            stft = {"type": "stft", "window": 2 * self.task.hop, "hop": self.task.hop}
            middle = {"stft": stft, **middle, "istft": {"type": "istft"}}  # type: ignore[dict-item]
        back = {"type": "resample", "like": "input"}
        nodes = {
            "input": {"type": "audio_in"},
            "at_rate": {"type": "resample", "rate": self.task.rate},
            **middle,
            "back": back | {"at_least": RATE} if self.task.name == "widen" else back,
            "output": {"type": "audio_out"},
        }
        graph = {"version": 1, "nodes": nodes}
        return yaml.safe_dump(graph, sort_keys=False, default_flow_style=None, width=200)
