"""`hopline demo`"""

from __future__ import annotations

import importlib.resources
from pathlib import Path
from typing import Annotated

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options
from hopline.tools.commands.plan import show_plan

CLIP = Path(str(importlib.resources.files("hopline.tools"))) / "demo.flac"


def demo(
    folder: Annotated[Path, typer.Option("-o", "--output", help="Where to write.")] = Path(
        "hopline-demo"
    ),
) -> None:
    """Clean a bundled clip of noisy speech. It needs no network and no sound device."""
    from hopline.files import write_atomically
    from hopline.graph.graph import load
    from hopline.nodes.media.reader import read_mono
    from hopline.tools.picture import encoded, spectrograms, stacked
    from hopline.tools.running.files import run_files

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HoplineError(
            f"cannot make {folder}: {error.strerror}.\nChoose another with -o."
        ) from None
    before, after, picture = (
        folder / name for name in ("before.wav", "after.wav", "spectrogram.png")
    )
    graph = load("denoise")
    run_files(load("copy"), {"input": str(CLIP)}, {"output": str(before)}, force=True)
    report = run_files(graph, {"input": str(CLIP)}, {"output": str(after)}, force=True)
    plan, _ = options.plan_for(graph, [str(CLIP)], "", 1, "auto")
    rate = int(plan.inputs["input"].rate)
    panels = spectrograms([read_mono(path, rate) for path in (before, after)])
    write_atomically(picture, encoded(stacked(panels)))
    show_plan(plan)
    console.show(
        f"\nCleaned {report['seconds']:.1f} s of speech at {report['speed']:.0f}× real time.\n"
        f"Listen to {before} and {after}. {picture} shows the one above the other."
    )
