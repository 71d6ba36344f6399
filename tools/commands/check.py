"""`hopline check`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.plan.plan import Plan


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
    shape: Annotated[str, typer.Option(help="A module's input, with T for time.")] = "1,1,T",
) -> None:
    """Check causality, delay, chunking, reset and the agreement of backends."""
    if Path(subject).suffix.lower() in options.SAVED_MODELS:
        _show_checks(_saved(subject, settings), *_example(shape))
    elif subject.rpartition(":")[2].isidentifier() and ":" in subject:
        made = _made(subject, options.parse_settings(settings))
        _show_checks(made, *_example(shape), rate=rate, channels=channels)
    else:
        graph = options.load_graph(subject, settings)
        plan, live = options.plan_for(graph, inputs, rate, channels, "native", size, fps)
        plan.check_budget(live)
        _check_graph(plan)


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

    sizes = shape.upper().replace(" ", "").split(",")
    if sizes.count("T") != 1 or not all(size == "T" or size.isdecimal() for size in sizes):
        raise HoplineError(f"cannot read --shape {shape}.\nWrite it as 1,80,T.")
    steps = 4096 if set(sizes) <= {"T", "1", "2"} else 64  # samples, or frames
    return torch.zeros([steps if size == "T" else int(size) for size in sizes]), sizes.index("T")
