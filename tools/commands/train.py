"""`hopline train` and `hopline compress`"""

from __future__ import annotations

import dataclasses
import shlex
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hopline.errors import HoplineError, HoplineWarning, suggest
from hopline.tools import console
from hopline.tools.commands import options
from hopline.tools.train.recipes import RECIPES, Recipe

if TYPE_CHECKING:
    from hopline.tools.train.courses import Data
    from hopline.tools.train.trainer import Stage


def _path(purpose: str, *flags: str) -> Any:
    return typer.Option(*flags, help=purpose, show_default=False)


def _count(purpose: str, least: int = 0) -> Any:
    return typer.Option(min=least, help=f"{purpose} Default: the task's.", show_default=False)


Speech = Annotated[Path | None, _path("A folder of clean speech, in any format.")]
Noise = Annotated[Path | None, _path("A folder of noise, for the tasks that need one.")]
Rooms = Annotated[Path | None, _path("dereverb: a folder of impulse responses.")]
Sofa = Annotated[Path | None, _path("binaural: a SOFA file to render pairs from.")]
Pairs = Annotated[Path | None, _path("binaural: a folder of recorded pairs, instead.")]
Output = Annotated[Path | None, _path("The weights to write.", "-o", "--output")]
Batch = Annotated[int | None, _count("Clips in a step, on each process.", 1)]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], typer.Option(help="auto takes a GPU if there is one.")
]
Seed = Annotated[int, typer.Option(min=0)]
_FINE_TUNING_PACE, _SOLVER_STEPS = 0.25, 100


def train(
    task: Annotated[str, typer.Argument(help=f"{', '.join(RECIPES)}, or solver.")],
    speech: Speech = None,
    noise: Noise = None,
    rooms: Rooms = None,
    sofa: Sofa = None,
    pairs: Pairs = None,
    video: Annotated[Path | None, _path("upscale, video-denoise: a folder of videos.")] = None,
    words: Annotated[Path | None, _path("keywords: a folder with a folder for each word.")] = None,
    output: Output = None,
    start: Annotated[
        str | None, _path("Fine-tune this model: a shipped name, or a file.", "--from")
    ] = None,
    steps: Annotated[int | None, _count("Steps of the task's first stage.")] = None,
    polish_steps: Annotated[int | None, _count("Steps with a perceptual loss.")] = None,
    flow_steps: Annotated[int | None, _count("Steps of flow matching.")] = None,
    calls: Annotated[int, typer.Option(min=2, max=16, help="solver: its network calls.")] = 5,
    batch: Batch = None,
    seed: Seed = 0,
    size: Annotated[Literal["small", "full"], typer.Option(help="full is for a GPU.")] = "small",
    backbone: Annotated[
        Literal["conv", "transformer"], typer.Option(help="The flow network's.")
    ] = "conv",
    device: Device = "auto",
    force: options.Force = False,
) -> None:
    """Train or fine-tune a model on your own folders. The same command resumes a stopped run."""
    if task not in (*RECIPES, "solver"):
        raise HoplineError(f"there is no task '{task}'.\n{suggest(task, [*RECIPES, 'solver'])}")
    if task == "solver" and not start:
        raise HoplineError("a solver is learned for one model.\nName it:  --from rephase")
    if start and (size, backbone) != ("small", "conv"):
        raise HoplineError("a model keeps its size and backbone.\nRemove those, or --from.")
    import torch

    from hopline.tools.train import courses

    torch.manual_seed(seed)
    data = courses.Data(speech, noise, rooms, sofa, pairs, video, words)
    if start:
        model = _load(start, "flow" if task == "solver" else None)
    else:
        data.require(task, RECIPES[task])
        model = courses.new_model(task, RECIPES[task], data, size, backbone)
    own = courses.task_of(model)
    if task not in (own, "solver"):
        raise HoplineError(f"{start} is a model for {own}.\nRun:  hopline train {own}")
    recipe = _recipe(RECIPES[own], bool(start), steps, polish_steps, flow_steps, batch)
    data.require(own, recipe)
    identity = f"{task} " + (f"--from {start}" if start else f"--size {size} --backbone {backbone}")
    output = output or Path(f"{own}.safetensors")
    run = _Run(model, start, data, recipe.batch, output, device, seed, force)
    if task == "solver":
        run.learn_solver(data, recipe, calls, _SOLVER_STEPS if steps is None else steps, identity)
    else:
        run.train(lambda: courses.stages_for(model, data, recipe), identity)


def compress(
    model: Annotated[str, typer.Argument(help="A shipped flow model, or a file.")],
    speech: Speech = None,
    noise: Noise = None,
    rooms: Rooms = None,
    sofa: Sofa = None,
    pairs: Pairs = None,
    output: Output = None,
    rank: Annotated[int, typer.Option(min=1, help="Components kept for each input channel.")] = 4,
    steps: Annotated[int, typer.Option(min=0, help="Steps of fine-tuning.")] = 200,
    batch: Batch = None,
    seed: Seed = 0,
    device: Device = "auto",
    force: options.Force = False,
) -> None:
    """Factor a flow network's convolutions by SVD, then fine-tune it."""
    from hopline.models.flow.factoring import factor
    from hopline.tools.train import courses
    from hopline.tools.train.trainer import Stage

    loaded, data = _load(model, "flow"), courses.Data(speech, noise, rooms, sofa, pairs)
    task = loaded.config.task
    recipe = _recipe(RECIPES[task], False, None, None, None, batch)
    data.require(task, recipe)
    if loaded.config.rank:
        raise HoplineError(f"{model} is compressed already.\nStart from the original.")
    if not factor(loaded.flow, rank):
        raise HoplineError(f"rank {rank} makes no layer of {model} cheaper.\nLower --rank.")
    loaded.config = dataclasses.replace(loaded.config, rank=rank)

    def stages() -> list[Stage]:
        losses = courses.flow_losses(loaded, data, recipe)
        return [Stage("polish", steps, 1.5e-3, loaded.flow, losses.solved)]

    output = output or Path(f"{task}-rank{rank}.safetensors")
    run = _Run(loaded, model, data, recipe.batch, output, device, seed, force)
    run.train(stages, f"compress {model} --rank {rank}")


def _load(name: str, kind: str | None) -> Any:
    from hopline.models import storage
    from hopline.models.header import shipped_models

    path = shipped_models().get(name, Path(name))
    if not path.is_file():
        raise HoplineError(f"there is no model '{name}'.\n{suggest(name, shipped_models())}")
    return storage.load(path, kind)


def _recipe(recipe: Recipe, fine_tunes: bool, *given: int | None) -> Recipe:
    """Fine-tuning takes a quarter of the steps, at a quarter of the pace."""
    first = "predictor_steps" if recipe.predictor_steps else "flow_steps"
    changes: dict[str, Any] = {}
    if fine_tunes:
        changes = {name: x // 4 for name, x in vars(recipe).items() if name.endswith("_steps")}
        changes["pace"] = recipe.pace * _FINE_TUNING_PACE
    names = (first, "polish_steps", "flow_steps", "batch")
    for name, value in zip(names, given, strict=True):
        if (
            value is not None
            and not getattr(recipe, name)
            and not ((recipe.predictor_steps and recipe.flow_steps) or recipe.polish_steps)
        ):
            raise HoplineError(f"this task has no --{name.replace('_', '-')}.\nUse --steps.")
        changes |= {} if value is None else {name: value}
    return dataclasses.replace(recipe, **changes)


def _device(asked: str) -> str:
    from hopline import gpu

    if asked == "cpu":
        return "cpu"
    reason = gpu.why_unusable()
    if reason and asked == "cuda":
        raise HoplineError(f"cannot train on cuda: {reason}.\nPass --device cpu.")
    if reason and gpu.identity():
        warnings.warn(f"{reason}, so this trains on the CPU", HoplineWarning, stacklevel=2)
    return "cpu" if reason else "cuda"


class _Run:
    def __init__(
        self,
        model: Any,
        start: str | None,
        data: Data,
        batch: int,
        output: Path,
        device: str,
        seed: int,
        force: bool,
    ) -> None:
        """`start` names what `model` was loaded from."""
        from hopline.files import digest
        from hopline.media.output_file import OutputFile
        from hopline.models.header import shipped_models
        from hopline.run.clashes import identity

        self._device = _device(device)
        self._model, self._output, self._seed, self._force = model, output, seed, force
        read = [file for files in data.files().values() for file in files]
        read += [shipped_models().get(start, Path(start))] if start else []
        if identity(output) in map(identity, read):
            raise HoplineError(f"{output} is an input too.\nWrite to another name, with -o.")
        OutputFile(output, force).discard()  # finds out now, not in an hour, that it is writable
        self._inputs = data.digests() | {"--batch": str(batch)}
        if start and start not in shipped_models():  # a run outlasts an upgrade of those
            self._inputs["--from"] = digest(start)

    def learn_solver(
        self, data: Data, recipe: Recipe, calls: int, steps: int, identity: str
    ) -> None:
        from hopline.tools.train import courses, tableau

        model, learned, losses = self._model, tableau.LearnedTableau(calls), []

        def stages() -> list[Stage]:
            losses.append(courses.flow_losses(model, data, recipe))
            return [tableau.tableau_stage(losses[0], learned, steps)]

        def adopt() -> None:
            ours, eulers = tableau.against_euler(losses[0], found := learned())
            solver = "learned" if ours < eulers else model.config.solver.replace("learned", "euler")
            model.config = dataclasses.replace(model.config, learned=found, solver=solver)
            console.say(f"Loss {ours:.4f}, and Euler's {eulers:.4f}. The default is {solver}.")

        self.train(stages, f"{identity} --calls {calls}", learned, adopt)

    def train(
        self,
        make_stages: Callable[[], Sequence[Stage]],
        identity: str,
        trained: Any = None,
        before_writing: Callable[[], None] = lambda: None,
    ) -> None:
        import torch

        from hopline.media.output_file import OutputFile
        from hopline.models import storage
        from hopline.tools.train.courses import task_of
        from hopline.tools.train.trainer import Trainer, checkpoint_path, processes

        torch.set_flush_denormal(True)
        checkpoint = checkpoint_path(self._output)
        with processes(self._device) as (device, rank):
            self._model.to(device)
            trainer = Trainer(
                (trained or self._model).to(device),
                make_stages(),
                self._seed,
                identity,
                self._inputs,
            )
            if rank:
                trainer.run(checkpoint, lambda *_: None)
                return
            console.say(f"Training on {device}. Progress is kept in {checkpoint}.")
            with console.progress_bar() as bar:
                progress = bar.add_task("", total=sum(stage.steps for stage in trainer.stages))
                recent: list[float] = []

                def report(stage: str, step: int, loss: float) -> None:
                    recent[:] = [*recent[-min(step, 50) + 1 :], loss] if step > 1 else [loss]
                    line = f"{stage} step {step}, loss {sum(recent) / len(recent):.3f}"
                    bar.update(progress, completed=sum(trainer.done.values()), description=line)
                    if bar.disable and step % 50 == 0:
                        console.say(line)

                trainer.run(checkpoint, report)
        before_writing()
        OutputFile(self._output, self._force).write(storage.serialise(self._model))
        use = f"hopline run {task_of(self._model)} --set {shlex.quote(f'model={self._output}')}"
        console.say(f"Wrote {self._output}. Use it with:  {use}")
