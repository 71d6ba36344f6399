"""`hopline train` and `hopline compress`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hopline.errors import HoplineError
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.tools.train.own_flow_jobs import OwnFlow


def _path(purpose: str, *flags: str) -> Any:
    return typer.Option(*flags, help=purpose, show_default=False)


def _count(purpose: str, least: int = 0) -> Any:
    return typer.Option(min=least, help=f"{purpose} Default: the task's.", show_default=False)


Speech = Annotated[Path | None, _path("A folder of clean speech, in any format.")]
Noise = Annotated[Path | None, _path("A folder of noise, for the tasks that need one.")]
Rooms = Annotated[Path | None, _path("denoise, dereverb: a folder of impulse responses.")]
Sofa = Annotated[Path | None, _path("binaural: a SOFA file to render pairs from.")]
Pairs = Annotated[Path | None, _path("binaural: a folder of recorded pairs, instead.")]
Output = Annotated[Path | None, _path("The weights to write.", "-o", "--output")]
Batch = Annotated[int | None, _count("Clips in a step, on each process.", 1)]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], typer.Option(help="auto takes a GPU if there is one.")
]
Seed = Annotated[int, typer.Option(min=0)]
Video = Annotated[Path | None, _path("upscale and the video denoisers: a folder of videos.")]
Graph = Annotated[str | None, _path("Your own graph, for the velocity network in its flow node.")]
Task = Annotated[str | None, _path("With --graph: the task that your flow is for.", "--task")]
Target = Annotated[str | None, _path("With --graph: the node that gives the end of the path.")]
Rate = Annotated[
    int | None, typer.Option(min=8000, max=96000, help="Your own network's rate. Default: 16000.")
]
_SOLVER_STEPS, _SOLVER_CALLS = 100, 5


def _own_flow(graph: str, task: str | None, rate: int | None, target: str | None) -> OwnFlow:
    if not task:
        raise HoplineError("your flow needs a task's examples.\nName one, as in:  --task denoise")
    from hopline.tools.train.own_flow_jobs import OwnFlow
    from hopline.tools.train.pairs import BorrowedTask

    return OwnFlow(graph, BorrowedTask(task, rate or 16000), target)


def train(
    task: Annotated[
        str, typer.Argument(help="The name of a shipped model, such as denoise. Or solver.")
    ],
    speech: Speech = None,
    noise: Noise = None,
    rooms: Rooms = None,
    sofa: Sofa = None,
    pairs: Pairs = None,
    video: Video = None,
    words: Annotated[Path | None, _path("keywords: a folder with a folder for each word.")] = None,
    output: Output = None,
    start: Annotated[
        str | None, _path("Fine-tune this model: a shipped name, or a file.", "--from")
    ] = None,
    module: Annotated[
        str | None, _path("Train your own module for the task, such as net.py:Net.")
    ] = None,
    layout: Annotated[
        str | None, _path("Your module's axes. Default: BCT. With F, it takes a spectrum.")
    ] = None,
    graph: Graph = None,
    own_task: Task = None,
    target: Target = None,
    rate: Rate = None,
    steps: Annotated[int | None, _count("Steps of the task's first stage.")] = None,
    polish_steps: Annotated[int | None, _count("Steps with a perceptual loss.")] = None,
    flow_steps: Annotated[int | None, _count("Steps of flow matching.")] = None,
    top_band_steps: Annotated[int | None, _count("denoise: steps for above 8 kHz.")] = None,
    calls: Annotated[
        int | None, typer.Option(min=2, max=16, help="solver: its network calls. Default: 5.")
    ] = None,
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
    if task == "solver" and not start:
        raise HoplineError("a solver is learned for one model.\nName it:  --from rephase")
    if module and graph:
        raise HoplineError("--module and --graph each name what to train.\nRemove one of them.")
    if (start or module or graph) and (size, backbone) != ("small", "conv"):
        given = "--module" if module else "--graph" if graph else "--from"
        raise HoplineError(f"a model keeps its size and backbone.\nRemove those, or {given}.")
    if not module and (layout or (rate and not graph)):
        raise HoplineError("--layout and --rate describe your own module.\nGive it with --module.")
    if (target and not graph) or (own_task and not (graph and task == "solver")):
        raise HoplineError("--target goes with --graph, and --task with its solver.\nRemove it.")
    if task == "solver" and (polish_steps, flow_steps, top_band_steps) != (None, None, None):
        raise HoplineError("a solver is learned in one stage.\nGive its length with --steps alone.")
    if calls and task != "solver":
        raise HoplineError("--calls is for `hopline train solver`.\nRemove it.")
    import torch

    from hopline.tools.train import jobs, own_flow_jobs
    from hopline.tools.train.pairs import BorrowedTask

    torch.manual_seed(seed)
    paths = {"speech": speech, "noise": noise, "rooms": rooms, "sofa": sofa, "pairs": pairs}
    paths |= {"video": video, "words": words}
    request = jobs.Request(paths, start, output, batch, device, seed, force)
    stage_steps = jobs.StageSteps(steps, polish_steps, flow_steps, top_band_steps)
    solver_steps = _SOLVER_STEPS if steps is None else steps
    if module:
        borrowed = BorrowedTask(task, rate or 16000)
        jobs.train_own_module(module, borrowed, layout or "BCT", stage_steps, request)
    elif graph and task == "solver":
        own = _own_flow(graph, own_task, rate, target)
        own_flow_jobs.learn_solver(own, calls or _SOLVER_CALLS, solver_steps, request)
    elif graph:
        own_flow_jobs.train(_own_flow(graph, task, rate, target), stage_steps, request)
    elif task == "solver":
        jobs.learn_solver(calls or _SOLVER_CALLS, solver_steps, request)
    else:
        jobs.train_task(task, size, backbone, stage_steps, request)


def compress(
    model: Annotated[str, typer.Argument(help="A shipped flow model, or a file.")],
    speech: Speech = None,
    noise: Noise = None,
    rooms: Rooms = None,
    sofa: Sofa = None,
    pairs: Pairs = None,
    video: Video = None,
    output: Output = None,
    graph: Graph = None,
    task: Task = None,
    target: Target = None,
    rate: Rate = None,
    rank: Annotated[int, typer.Option(min=1, help="Components kept for each input channel.")] = 4,
    steps: Annotated[int, typer.Option(min=0, help="Steps of fine-tuning.")] = 200,
    batch: Batch = None,
    seed: Seed = 0,
    device: Device = "auto",
    force: options.Force = False,
) -> None:
    """Factor a flow network's convolutions by SVD, then fine-tune it."""
    if (task or target or rate) and not graph:
        raise HoplineError("--task, --target and --rate describe your own flow.\nGive its --graph.")
    from hopline.tools.train import jobs, own_flow_jobs

    paths = {"speech": speech, "noise": noise, "rooms": rooms, "sofa": sofa, "pairs": pairs}
    request = jobs.Request(paths | {"video": video}, model, output, batch, device, seed, force)
    if graph:
        own_flow_jobs.compress(_own_flow(graph, task, rate, target), rank, steps, request)
    else:
        jobs.compress(rank, steps, request)
