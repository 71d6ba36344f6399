"""`hopline train` and `hopline compress`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hopline.errors import HoplineError
from hopline.tools.commands import options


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
_SOLVER_STEPS = 100


def train(
    task: Annotated[
        str, typer.Argument(help="The name of a shipped model, such as denoise. Or solver.")
    ],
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
    module: Annotated[
        str | None, _path("Train your own module for the task, such as net.py:Net.")
    ] = None,
    layout: Annotated[
        str | None, _path("Your module's axes. Default: BCT. With F, it takes a spectrum.")
    ] = None,
    rate: Annotated[
        int | None, typer.Option(min=8000, max=96000, help="Your module's rate. Default: 16000.")
    ] = None,
    steps: Annotated[int | None, _count("Steps of the task's first stage.")] = None,
    polish_steps: Annotated[int | None, _count("Steps with a perceptual loss.")] = None,
    flow_steps: Annotated[int | None, _count("Steps of flow matching.")] = None,
    top_band_steps: Annotated[int | None, _count("denoise: steps for above 8 kHz.")] = None,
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
    if task == "solver" and not start:
        raise HoplineError("a solver is learned for one model.\nName it:  --from rephase")
    if (start or module) and (size, backbone) != ("small", "conv"):
        given = "--module" if module else "--from"
        raise HoplineError(f"a model keeps its size and backbone.\nRemove those, or {given}.")
    if (layout or rate) and not module:
        raise HoplineError("--layout and --rate describe your own module.\nGive it with --module.")
    import torch

    from hopline.tools.train import jobs

    torch.manual_seed(seed)
    paths = {"speech": speech, "noise": noise, "rooms": rooms, "sofa": sofa, "pairs": pairs}
    paths |= {"video": video, "words": words}
    request = jobs.Request(paths, start, output, batch, device, seed, force)
    stage_steps = jobs.StageSteps(steps, polish_steps, flow_steps, top_band_steps)
    if module:
        jobs.train_own_module(module, task, layout or "BCT", rate or 16000, stage_steps, request)
    elif task == "solver":
        jobs.learn_solver(calls, _SOLVER_STEPS if steps is None else steps, request)
    else:
        jobs.train_task(task, size, backbone, stage_steps, request)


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
    from hopline.tools.train import jobs

    paths = {"speech": speech, "noise": noise, "rooms": rooms, "sofa": sofa, "pairs": pairs}
    jobs.compress(rank, steps, jobs.Request(paths, model, output, batch, device, seed, force))
