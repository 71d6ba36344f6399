"""The arguments that several commands take."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError

if TYPE_CHECKING:
    from hopline.api.graph import Graph
    from hopline.plan.plan import Plan

SAVED_MODELS = (".onnx", ".pt2", ".pt", ".pth", ".ts", ".jit")

GraphName = Annotated[
    str, typer.Argument(metavar="GRAPH", help="A YAML file, or a name from `hopline graphs`.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "-i",
        "--input",
        help="A file, a folder, -, a URL, mic[:NAME], monitor[:NAME] or camera[:N]."
        " With several, NAME=TARGET.",
    ),
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", help="PARAM=VALUE or NODE.PARAM=VALUE.")
]
Backend = Annotated[
    str,
    typer.Option(help="auto, native, onnx, onnx-cuda, torch, cuda or opencl; or as cuda:1+fp16."),
]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1, help="The most that work on a hop. Default: all cores for files, and live as needed."
    ),
]
Rate = Annotated[str, typer.Option(help="The input's sample rate, without -i.")]
Channels = Annotated[int, typer.Option(help="The input's channels, without -i.")]
DEFAULT_SIZE = "640x360"
Size = Annotated[str, typer.Option(help="The frames' size, without -i.")]
Fps = Annotated[str, typer.Option(help="Frames a second, without -i.")]
Force = Annotated[bool, typer.Option("--force", help="Replace outputs that exist.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this Ray cluster: HOST:PORT, or auto.")
]


class MisplacedOptions(HoplineError):
    """Options that mean nothing for this kind of run."""

    def __init__(self, flags: Sequence[str], reason: str) -> None:
        super().__init__(f"{flags[0]} {reason}")
        self.flags = flags


def parsed(parse: Callable[[str], Any], flag: str, text: str | None) -> Any:
    """None if the option was not given."""
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise HoplineError(f"{flag}: {error}.") from None


def _is_recording(word: str) -> bool:
    if (suffix := Path(word).suffix.lower()) in ("", ".yaml", ".yml"):
        return False  # so that naming a graph does not load FFmpeg
    from hopline.media.formats import FORMATS

    return suffix in FORMATS


def is_model(word: str) -> bool:
    """A saved one, or `net.py:Net`. Outside `hopline check`, a `.ts` file is more likely a film."""
    return (word.lower().endswith(SAVED_MODELS) or ".py:" in word) and not _is_recording(word)


def load_graph(name: str, settings: Sequence[str] | None) -> Graph:
    from hopline.api.graph import load

    if _is_recording(name):
        raise HoplineError(f"{name} is a recording, not a graph.\nName one from `hopline graphs`.")
    if is_model(name):
        raise HoplineError(
            f"{name} is a model, not a graph.\n"
            "To run it, write a graph with a `torch` node: see docs/torch-node.md."
        )
    return load(name, **parse_settings(settings))


def parse_settings(settings: Sequence[str] | None) -> dict[str, Any]:
    from hopline.graph import document

    values: dict[str, Any] = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise HoplineError(f"cannot read --set {setting}.\nWrite it as --set strength=0.5.")
        values[key.strip()] = document.read_value(value)
    return values


def channel_numbers(text: str) -> list[int]:
    numbers = [number.strip() for number in text.split(",")]
    if not all(number.isdecimal() for number in numbers):
        raise ValueError("count channels from 1, and write them as 2 or as 1,2")
    return [int(number) for number in numbers]


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*[x×]\s*(\d{1,6})\s*", text.lower())):
        raise HoplineError(f"cannot read --size {text}.\nWrite it as 640x360.")
    return int(match[1]), int(match[2])


def plan_for(
    graph: Graph,
    inputs: Sequence[str] | None,
    rate: str,
    channels: int,
    backend: str,
    size: str = DEFAULT_SIZE,
    fps: str = "30",
) -> tuple[Plan, bool]:
    """The plan, and whether it would run live."""
    if not inputs or graph.takes_text:
        filmed = [port for port in graph.inputs if graph.kinds(port) == ("video",)]
        rates = {port: fps if port in filmed else rate for port in graph.inputs}
        sizes = dict.fromkeys(filmed, parse_size(size))
        return graph.plan_at(rates, channels, backend, sizes), True
    from hopline.media.targets import is_live
    from hopline.run.binding import bind
    from hopline.run.inputs import InputOptions, Inputs

    bound = bind(graph, inputs, "input")
    with ExitStack() as closing:
        plan = Inputs(graph, bound, {}, InputOptions(), closing).plan(backend)
    return plan, any(map(is_live, bound.values()))
