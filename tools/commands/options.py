"""The arguments that several commands take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError, suggest

if TYPE_CHECKING:
    from hopline.graph.graph import Graph
    from hopline.graph.plan import Plan

GraphName = Annotated[
    str, typer.Argument(metavar="GRAPH", help="A YAML file, or a name from `hopline graphs`.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "-i", "--input", help="A file, - or mic[:NAME]. With several inputs, NAME=TARGET."
    ),
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", help="PARAM=VALUE or NODE.PARAM=VALUE.")
]
Backend = Annotated[str, typer.Option(help="auto, native, onnx, onnx-cuda, torch or cuda.")]
Rate = Annotated[str, typer.Option(help="The input's sample rate, without -i.")]
Channels = Annotated[int, typer.Option(help="The input's channels, without -i.")]
Force = Annotated[bool, typer.Option("--force", help="Replace outputs that exist.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load_graph(name: str, settings: Sequence[str] | None) -> Graph:
    from hopline.graph.graph import load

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


def by_port(given: Sequence[str] | None, ports: Sequence[str], flag: str) -> dict[str, str]:
    """A target for each of the graph's ports."""
    targets: dict[str, str] = {}
    for text in given or ():
        name, equals, target = text.partition("=")
        if not equals or name not in ports:
            if len(ports) > 1:
                fix = suggest(name, ports) if equals else f"Write {flag} {ports[0]}={text}."
                raise HoplineError(f"{flag} {text} names none of the graph's ports.\n{fix}")
            name, target = ports[0], text
        if name in targets:
            raise HoplineError(f"{flag} is given twice for '{name}'.\nGive it once.")
        targets[name] = target
    for name in (name for name in ports if name not in targets):
        raise HoplineError(
            f"nothing is bound to '{name}'.\nAdd {flag} {f'{name}=' * (len(ports) > 1)}FILE."
        )
    return {name: targets[name] for name in ports}


def plan_for(
    graph: Graph, inputs: Sequence[str] | None, rate: str, channels: int, backend: str
) -> tuple[Plan, bool]:
    """The plan, and whether it would run live."""
    if not inputs:
        return graph._plan(rate, channels, backend), True
    from hopline.nodes.media import devices
    from hopline.nodes.media.reader import AudioReader

    specs, targets = {}, by_port(inputs, graph.inputs, "-i")
    for name, target in targets.items():
        if devices.is_microphone(target):
            specs[name] = devices.Microphone(target).spec
        else:
            reader = AudioReader(target)
            reader.close()
            specs[name] = reader.spec
    return graph._plan_for(specs, backend), any(map(devices.is_microphone, targets.values()))
