"""`hopline demo`"""

from __future__ import annotations

import hashlib
import importlib.resources
import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hopline.errors import HoplineError
from hopline.files import make_folder
from hopline.tools import console
from hopline.tools.commands import options
from hopline.tools.commands.plan import show_plan

if TYPE_CHECKING:
    from hopline.program.value import Array

CLIP = Path(str(importlib.resources.files("hopline.serve"))) / "studio" / "sample.flac"
_SOUNDS, _PICTURE = ("before.wav", "after.wav"), "spectrogram.png"


def demo(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("-o", "--output", help="Where to write.")] = Path(
        "hopline-demo"
    ),
    force: options.Force = False,
) -> None:
    """Clean a bundled clip of noisy speech. `mic` cleans your own voice, and `webcam` your picture.

    The clip needs no network and no sound device.
    """
    if context.invoked_subcommand:
        return
    from hopline.api.graph import load
    from hopline.engine.measured_plan import MeasuredPlan
    from hopline.media.output_file import OutputFile
    from hopline.run.files import run_files
    from hopline.tools.picture import spectrograms, stacked
    from hopline.tools.recordings import read_mono

    make_folder(folder)
    graph = load("denoise")
    plan, _ = options.plan_for(graph, [str(CLIP)], "", 1, "auto")
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (Path(scratch, name) for name in _SOUNDS)
        run_files(load("copy"), {"input": str(CLIP)}, {"output": str(before)})
        report = run_files(graph, {"input": str(CLIP)}, {"output": str(after)})
        rate = int(plan.inputs["input"].rate)
        pixels = stacked(spectrograms([read_mono(path, rate) for path in (before, after)]))
        files = {path.name: path.read_bytes() for path in (before, after)}
    files[_PICTURE] = _picture_with_record(pixels, files)
    if not force:
        _refuse_to_replace_others(folder, files)
    for name, content in files.items():
        OutputFile(folder / name, force=True).write(content)
    show_plan(plan, MeasuredPlan(plan))
    before, after, picture = (folder / name for name in files)
    console.show(
        f"\nCleaned {report['seconds']:.1f} s of speech at {report['speed']:.0f}× real time.\n"
        f"  {before}  the noisy clip\n"
        f"  {after}  the same, cleaned\n"
        f"  {picture}  both as pictures, the one above the other\n\n"
        "Listen to them in any player, or with:\n"
        f"  {console.as_typed(['run', 'copy', '-i', str(after), '-o', 'speaker'])}\n\n"
        "Try next:\n"
        "  hopline run denoise -i YOUR-FILE -o clean.wav   clean a recording of your own\n"
        "  hopline demo mic                                hear your own voice cleaned\n"
        "  hopline graphs                                  see what else is shipped"
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _picture_with_record(pixels: Array, sounds: Mapping[str, bytes]) -> bytes:
    """Its text holds digests of the sounds and of its own pixels, for the next demo to check."""
    from PIL import Image, PngImagePlugin

    image, record = Image.fromarray(pixels.astype("uint8")), PngImagePlugin.PngInfo()
    for name, content in {**sounds, _PICTURE: image.tobytes()}.items():
        record.add_text(name, _digest(content))
    image.save(picture := io.BytesIO(), "png", pnginfo=record)
    return picture.getvalue()


def _written_earlier(folder: Path) -> set[str]:
    """The names of the files that are still as an earlier demo left them."""
    from PIL import Image

    try:
        with Image.open(folder / _PICTURE) as image:
            record, contents = image.info, {_PICTURE: image.tobytes()}
    except OSError:
        return set()
    contents |= {
        name: (folder / name).read_bytes() for name in _SOUNDS if (folder / name).is_file()
    }
    return {name for name, content in contents.items() if record.get(name) == _digest(content)}


def _refuse_to_replace_others(folder: Path, files: Mapping[str, bytes]) -> None:
    ours = _written_earlier(folder)
    for name, content in files.items():
        path = folder / name
        if name not in ours and path.is_file() and path.read_bytes() != content:
            raise HoplineError(
                f"{path} exists, and nothing shows that the demo wrote it.\n"
                "Choose another folder with -o, or pass --force to replace it."
            )
