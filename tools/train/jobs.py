"""The four things that can be trained: a task's model, a user's module, a solver, a compression."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from hopline.errors import HoplineError, suggest
from hopline.media.output_file import OutputFile
from hopline.models import storage
from hopline.models.flow.factoring import factor
from hopline.models.flow.tasks import VelocityConfig
from hopline.models.header import read_header, shipped_models
from hopline.models.migrations import task_in_version_1, weights_in_version_1
from hopline.tools import console
from hopline.tools.train import tableau
from hopline.tools.train.checkpoints import began_in_version_1, checkpoint_path
from hopline.tools.train.data import Data
from hopline.tools.train.own_module import OwnModule
from hopline.tools.train.pairs import BorrowedTask
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.run import Run, training_data
from hopline.tools.train.tasks import TASKS, FlowTask, graph_of, task_of
from hopline.tools.train.trainer import Stage


class StageSteps(NamedTuple):
    """The steps that the user asks of each stage. None stands for the recipe's own number."""

    first: int | None = None
    polish: int | None = None
    flow: int | None = None
    top_band: int | None = None


@dataclass(frozen=True)
class Request:
    """The options that every job takes."""

    paths: Mapping[str, Path | None]
    start: str | None
    output: Path | None
    batch: int | None
    device: str
    seed: int
    force: bool

    def recipe(self, usual: Recipe, steps: StageSteps) -> Recipe:
        recipe = usual.for_fine_tuning() if self.start else usual
        return recipe.with_options(self.batch, **steps._asdict())

    def data(self, output: Path, task: str, recipe: Recipe) -> Data:
        data = training_data(self.paths, output)
        data.require(task, recipe)
        return data

    def run(self, data: Data, output: Path, recipe: Recipe) -> Run:
        return Run(data, self.start, output, recipe.batch, self.device, self.seed, self.force)


def weights_file(name: str) -> Path:
    path = shipped_models().get(name, Path(name))
    if not path.is_file():
        raise HoplineError(f"there is no model '{name}'.\n{suggest(name, shipped_models())}")
    return path


def factor_once(network: nn.Module, former_rank: int, rank: int, name: str | None) -> None:
    if former_rank:
        raise HoplineError(f"{name} is compressed already.\nStart from the original.")
    if not factor(network, rank):
        raise HoplineError(f"rank {rank} makes no layer of {name} cheaper.\nLower --rank.")


def _load(name: str, kind: str | None, output: Path | None = None) -> Any:
    """The model that `name` meant when the run for `output` began."""
    path = weights_file(name)
    if read_header(path)[0] == VelocityConfig.kind:
        raise HoplineError(f"{name} holds a velocity network.\nName its graph with --graph.")
    if output and began_in_version_1(checkpoint_path(output)):
        path = Path(weights_in_version_1(str(path)))
    return storage.load(path, kind)


def _load_flow(request: Request, suffix: str = "") -> tuple[Any, FlowTask, Path]:
    """The flow model that a job starts from, its task, and the job's output."""
    start = request.start or ""
    output = request.output or Path(f"{graph_of(_load(start, 'flow'))}{suffix}.safetensors")
    model = _load(start, "flow", output)
    task = TASKS[task_of(model)]
    assert isinstance(task, FlowTask)
    return model, task, output


def _write(run: Run, model: Any, output: Path) -> None:
    run.write(storage.serialise(model))
    use = f"hopline run {graph_of(model)} --set {shlex.quote(f'model={output}')}"
    console.say(f"Wrote {output}. Use it with:  {use}")


def train_task(name: str, size: str, backbone: str, steps: StageSteps, request: Request) -> None:
    if name not in TASKS:
        raise HoplineError(f"there is no task '{name}'.\n{suggest(name, [*TASKS, 'solver'])}")
    output = request.output or Path(f"{name}.safetensors")
    if request.start:
        model = _load(request.start, None, output)
        if name not in (graph_of(model), own := task_of(model)):
            raise HoplineError(f"{request.start} is a model for {own}.\nRun:  hopline train {own}")
        task, identity = TASKS[own], f"{name} --from {request.start}"
    else:
        is_old = began_in_version_1(checkpoint_path(output))
        task = TASKS[task_in_version_1(name) if is_old else name]
        identity = f"{name} --size {size} --backbone {backbone}"
    recipe = request.recipe(task.recipe, steps)
    data = request.data(output, name, recipe)
    if not request.start:
        model = task.new_model(data, size, backbone)
    run = request.run(data, output, recipe)
    if run.train(model, lambda part: task.stages(model, part, recipe), identity):
        _write(run, model, output)


def train_own_module(
    reference: str, task: BorrowedTask, layout: str, steps: StageSteps, request: Request
) -> None:
    own = OwnModule(reference, task, layout.upper())
    output = request.output or Path(f"{reference.rpartition(':')[2]}.safetensors")
    if output.suffix != ".safetensors":
        raise HoplineError(f"the weights cannot be named {output}.\nEnd the name in .safetensors.")
    recipe = request.recipe(own.recipe, steps)
    data = request.data(output, task.name, recipe)
    model = own.load(Path(request.start) if request.start else None)
    run = request.run(data, output, recipe)
    identity = f"{task.name} --module {reference} --layout {own.layout} --rate {task.rate}"
    if not run.train(model, lambda part: own.stages(model, part, recipe), identity):
        return
    run.write(own.serialise(model))
    graph, text = output.with_suffix(".yaml"), own.graph_text(output)
    if not graph.exists():
        OutputFile(graph, force=False).write(text.encode())
    if graph.read_bytes() == text.encode():
        console.say(f"Wrote {output}. Use it with:  hopline run {shlex.quote(str(graph))}")
    else:
        console.say(f"Wrote {output}, and left {graph} as it was. This graph runs it:\n{text}")


def learn_solver(calls: int, steps: int, request: Request) -> None:
    model, task, output = _load_flow(request)
    recipe = task.recipe.with_options(request.batch, None)
    data = request.data(output, task_of(model), recipe)
    run, learned = request.run(data, output, recipe), tableau.LearnedTableau(calls)

    def stages_on(part: Data) -> list[Stage]:
        return [tableau.tableau_stage(task.losses(model, part, recipe).trial, learned, steps)]

    if not run.train(model, stages_on, f"solver --from {request.start} --calls {calls}", learned):
        return
    trial = task.losses(model, data, recipe).trial
    solver = tableau.default_solver(trial, learned(), model.config.solver)
    model.config = replace(model.config, learned=learned(), solver=solver)
    _write(run, model, output)


def compress(rank: int, steps: int, request: Request) -> None:
    model, task, output = _load_flow(request, f"-rank{rank}")
    recipe = task.recipe.with_options(request.batch, None)
    data = request.data(output, task_of(model), recipe)
    factor_once(model.flow, model.config.rank, rank, request.start)
    model.config = replace(model.config, rank=rank)

    def stages_on(part: Data) -> list[Stage]:
        return [Stage("polish", steps, 1.5e-3, model.flow, task.losses(model, part, recipe).solved)]

    run = request.run(data, output, recipe)
    if run.train(model, stages_on, f"compress {request.start} --rank {rank}"):
        _write(run, model, output)
