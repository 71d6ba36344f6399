"""`hopline check`"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError, suggest
from hopline.tools import console
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.plan.plan import Plan

_STREAMIFY_OPTIONS = ("hop", "max_context", "probe_steps", "running_stats", "sinks", "sliding")


def check(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="GRAPH|FILE.py:CLASS|MODEL",
            help="A graph, a module, a node, or an ONNX, .pt2 or TorchScript file.",
        ),
    ],
    inputs: options.Inputs = None,
    rate: options.Rate = "48000",
    channels: options.Channels = 1,
    size: options.Size = "160x90",
    fps: options.Fps = "30",
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="A graph's setting, or a class's argument.")
    ] = None,
    shape: Annotated[
        str, typer.Option(help="A module's input, with T or T=100 for time.")
    ] = "1,1,T",
    option: Annotated[
        list[str] | None, typer.Option(help="One of streamify's, for a module: running_stats=True.")
    ] = None,
) -> None:
    """Check causality, delay, chunking, reset and the agreement of backends."""
    if Path(subject).suffix.lower() in options.SAVED_MODELS:
        _check_model(_saved(subject, settings), shape, option)
    elif subject.rpartition(":")[2].isidentifier() and ":" in subject:
        made = _made(subject, options.parse_settings(settings))
        _check_model(made, shape, option, rate=rate, channels=channels)
    elif option:
        raise HoplineError("--option is for a module.\nIn a graph, use --set NODE.PARAM=VALUE.")
    else:
        graph = options.load_graph(subject, settings)
        plan, live = options.plan_for(graph, inputs, rate, channels, "native", size, fps)
        plan.check_budget(live)
        _check_graph(plan)


def _check_model(model: Any, shape: str, option: list[str] | None, **signal: Any) -> None:
    from hopline.graph.node import Node

    chosen = options.parse_settings(option)
    if unknown := next((name for name in chosen if name not in _STREAMIFY_OPTIONS), None):
        raise HoplineError(
            f"there is no option '{unknown}'.\n{suggest(unknown, _STREAMIFY_OPTIONS)}"
        )
    if chosen and isinstance(model, Node):
        raise HoplineError("--option is for a module.\nGive a node its parameters with --set.")
    example = _example(shape)
    try:
        _show_checks(model, *example, **signal, **chosen)
    except HoplineError as error:
        if isinstance(model, Node):
            raise
        here = f"Here the example is --shape {shape}, and an option goes as --option NAME=VALUE."
        raise HoplineError(f"{error}\n{here}") from error


def _show_checks(subject: Any, *example: Any, **signal: Any) -> None:
    from hopline import testing

    try:
        results = testing.check(subject, *example, **signal)
    except testing.CheckFailed as failure:
        print(failure)
        raise typer.Exit(1) from None
    console.show("\n".join(f"ok      {name}: {said}" for name, said in results.items()))


def _check_graph(plan: Plan) -> None:
    """Sound and pictures have a clock each, so a graph with both is checked in two parts."""
    from hopline.api.graph import Graph
    from hopline.plan.parts import by_kind

    is_mixed = len({spec.kind for spec in plan.inputs.values()}) > 1
    for part in by_kind(plan).values() if is_mixed else [plan]:
        if is_mixed and len(part.inputs) > 1:
            console.say(f"warning: the part that reads {' and '.join(part.inputs)} is not checked.")
            continue
        spec = next(iter(part.inputs.values()))
        form = {"size": spec.size} if spec.kind == "video" else {"channels": spec.channels}
        _show_checks(Graph(part.definition), rate=str(spec.rate), **form)


def _saved(path: str, settings: list[str] | None) -> Any:
    from hopline.compiler.importers import load_model

    if settings:
        raise HoplineError("a saved model takes no arguments.\nLeave out --set.")
    return load_model(path)


def _made(reference: str, settings: dict[str, Any]) -> Any:
    from hopline.graph.definition import build_node
    from hopline.graph.node import Node
    from hopline.graph.outline import Given
    from hopline.graph.registry import load_object
    from hopline.nodes.user_parameters import load_model

    found = load_object(reference)
    if isinstance(found, type) and issubclass(found, Node):
        given = {key: Given(value, "--set", Path()) for key, value in settings.items()}
        return build_node(found, "node", given, reference)
    return load_model(reference, settings, None)


def _example(shape: str) -> tuple[Any, int]:
    import torch

    written = shape.upper().replace(" ", "")
    if not (parts := re.fullmatch(r"((?:\d+,)*)T(?:=(\d+))?((?:,\d+)*)", written)):
        raise HoplineError(f"cannot read --shape {shape}.\nWrite it as 1,80,T, or 1,80,T=100.")
    before, after = ([int(size) for size in re.findall(r"\d+", parts[n])] for n in (1, 3))
    usual_steps = 4096 if {*before, *after} <= {1, 2} else 64  # samples, or frames
    return torch.zeros([*before, int(parts[2] or usual_steps), *after]), len(before)
