"""`hopline train`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from hopline.errors import HoplineError, suggest
from hopline.tools import console
from hopline.tools.commands import options


def train(
    task: Annotated[str, typer.Argument(help="What to train: denoise.")],
    speech: Annotated[Path, typer.Option(help="A folder of clean speech, in any format.")],
    noise: Annotated[Path, typer.Option(help="A folder of noise.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The weights to write.")] = Path(
        "denoise.safetensors"
    ),
    steps: Annotated[int, typer.Option(min=1, help="Training steps of the predictor.")] = 10000,
    polish_steps: Annotated[
        int, typer.Option(min=0, help="Further steps, with a perceptual loss.")
    ] = 2400,
    flow_steps: Annotated[int, typer.Option(min=0, help="Training steps of the flow.")] = 2000,
    batch: Annotated[int, typer.Option(min=1, help="Clips of 2.56 s in a step.")] = 4,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    backbone: Annotated[
        Literal["conv", "transformer"], typer.Option(help="The flow network's.")
    ] = "conv",
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="auto takes a GPU if there is one.")
    ] = "auto",
    force: options.Force = False,
) -> None:
    """Train a model on your own folders. The same command resumes an interrupted run."""
    if task != "denoise":
        raise HoplineError(f"there is no task '{task}'.\n{suggest(task, ['denoise'])}")
    import torch

    from hopline.backends.cuda_backend import why_unusable
    from hopline.models.denoiser import RATE
    from hopline.nodes.media.output_file import OutputFile
    from hopline.tools.train.corpus import read_folder
    from hopline.tools.train.denoise import Recipe, Trainer, checkpoint_path

    if device == "cuda" and (reason := why_unusable()):
        raise HoplineError(f"cannot train on cuda: {reason}.\nPass --device cpu.")
    device = device if device != "auto" else "cpu" if why_unusable() else "cuda"
    OutputFile(output, force).discard()  # finds out now, not in an hour, that it cannot be written
    torch.set_flush_denormal(True)
    trainer = Trainer(
        read_folder(speech, RATE),
        read_folder(noise, RATE),
        Recipe(steps, polish_steps, flow_steps, batch, seed, backbone),
        device,
    )
    console.say(f"Training on {device}. Progress is kept in {checkpoint_path(output)}.")
    with console.progress_bar() as bar:
        progress = bar.add_task("", total=sum(trainer.recipe.stages.values()))

        def report(stage: str, step: int, loss: float) -> None:
            line = f"{stage} step {step}, loss {loss:.3f}"
            bar.update(progress, completed=sum(trainer.done.values()), description=line)
            if bar.disable and step % 100 == 0:
                console.say(line)

        trainer.run(output, report)
    console.say(f"Wrote {output}. Use it with:  hopline run denoise --set model={output}")
