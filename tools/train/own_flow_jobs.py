"""The three jobs on a user's velocity network: to train it, learn its solver, and compress it."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from hopline.models import storage
from hopline.models.flow.tasks import VelocityConfig
from hopline.tools import console
from hopline.tools.train import tableau
from hopline.tools.train.data import Data
from hopline.tools.train.jobs import Request, StageSteps, factor_once, weights_file
from hopline.tools.train.own_flow import GraphAroundFlow, OwnFlowLosses
from hopline.tools.train.pairs import BorrowedTask
from hopline.tools.train.recipes import Pace, Recipe
from hopline.tools.train.run import Run
from hopline.tools.train.trainer import Stage

_MATCHING = Pace(steps=3000, learning_rate=6e-3)
_AFTER_COMPRESSION_RATE = 1.5e-3


@dataclass(frozen=True)
class OwnFlow:
    """What the command line says about the network."""

    graph: str
    task: BorrowedTask
    target: str | None
    """The node that gives the end of the path, if the user has named one."""


class _Job:
    """What the jobs share: the graph with its starting weights, the data, and the output."""

    def __init__(self, own: OwnFlow, request: Request, steps: StageSteps, suffix: str = "") -> None:
        start = weights_file(request.start) if request.start else None
        self._own, self.graph = own, GraphAroundFlow(own.graph, start, own.task)
        self.config = VelocityConfig.of(start)
        self._output = request.output or Path(f"{Path(own.graph).stem}{suffix}.safetensors")
        self.recipe: Recipe = request.recipe(own.task.recipe(flow=_MATCHING), steps)
        self.data = request.data(self._output, own.task.name, self.recipe)
        self._run: Run = request.run(self.data, self._output, self.recipe)

    def losses(self, data: Data) -> OwnFlowLosses:
        device = next(self.graph.network.parameters()).device
        pairs = self._own.task.pairs(data, self.recipe, device)
        return OwnFlowLosses(self.graph, pairs, self.recipe.batch, self._own.target)

    def train(self, stage: Callable[[OwnFlowLosses], Stage], job: str, trained: nn.Module) -> bool:
        node, task = self.graph.node, self._own.task
        path = f"sigma: {node.sigma}, predicts: {node.predicts}, noise_shape: {node.noise_shape}"
        identity = f"{job} for {task.name} at {task.rate} Hz, of {node.velocity} with {path}"
        return self._run.train(self.graph, lambda x: [stage(self.losses(x))], identity, trained)

    def write(self, config: VelocityConfig) -> None:
        self._run.write(storage.serialise_velocity(self.graph.network, config))
        setting = f"{self.graph.bound.name}.weights={self._output}"
        use = shlex.join(["hopline", "run", self._own.graph, "--set", setting])
        console.say(f"Wrote {self._output}. Use it with:  {use}")


def train(own: OwnFlow, steps: StageSteps, request: Request) -> None:
    job = _Job(own, request, steps)
    network = job.graph.network

    def stage(losses: OwnFlowLosses) -> Stage:
        return job.recipe.stage("flow", network, losses.matching, keeps_statistics=False)

    if job.train(stage, "flow matching", network):
        job.write(job.config)


def learn_solver(own: OwnFlow, calls: int, steps: int, request: Request) -> None:
    job, learned = _Job(own, request, StageSteps(), "-solved"), tableau.LearnedTableau(calls)

    def stage(losses: OwnFlowLosses) -> Stage:
        return tableau.tableau_stage(losses.trial, learned, steps)

    if job.train(stage, f"a solver of {calls} calls", learned):
        solver = tableau.default_solver(job.losses(job.data).trial, learned(), job.config.solver)
        job.write(replace(job.config, learned=learned(), solver=solver))


def compress(own: OwnFlow, rank: int, steps: int, request: Request) -> None:
    job = _Job(own, request, StageSteps(), f"-rank{rank}")
    network = job.graph.network
    factor_once(network, job.config.rank, rank, request.start)

    def stage(losses: OwnFlowLosses) -> Stage:
        return Stage("flow", steps, _AFTER_COMPRESSION_RATE, network, losses.matching)

    if job.train(stage, f"compression to rank {rank}", network):
        job.write(replace(job.config, rank=rank))
