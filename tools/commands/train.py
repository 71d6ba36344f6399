"""`hopline train`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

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
    flow_steps: Annotated[int, typer.Option(min=0, help="Training steps of the flow.")] = 2500,
    batch: Annotated[int, typer.Option(min=1, help="Clips of 2.56 s in a step.")] = 4,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    device: Annotated[
        str, typer.Option(help="cpu, cuda, or auto for a GPU if there is one.")
    ] = "auto",
    force: options.Force = False,
) -> None:
    """Train a model on your own folders. The same command resumes an interrupted run."""
    if task != "denoise":
        raise HoplineError(f"there is no task '{task}'.\n{suggest(task, ['denoise'])}")
    if device not in ("auto", "cpu", "cuda"):
        raise HoplineError(
            f"there is no device '{device}'.\n{suggest(device, ['auto', 'cpu', 'cuda'])}"
        )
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
        Recipe(steps, flow_steps, batch, seed),
        device,
    )
    console.say(f"Training on {device}. Progress is kept in {checkpoint_path(output)}.")
    with console.progress_bar() as bar:
        progress = bar.add_task("", total=steps + flow_steps)

        def report(stage: str, step: int, loss: float) -> None:
            line = f"{stage} step {step}, loss {loss:.3f}"
            bar.update(progress, completed=sum(trainer.done.values()), description=line)
            if bar.disable and step % 100 == 0:
                console.say(line)

        trainer.run(output, report)
    console.say(f"Wrote {output}. Use it with:  hopline run denoise --set model={output}")
