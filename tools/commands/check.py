"""`hopline check`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options

_SAVED_MODELS = (".onnx", ".pt2", ".pt", ".pth", ".ts", ".jit")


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
    from hopline import testing
    from hopline.api.graph import Graph
    from hopline.plan.parts import by_kind

    cases: list[tuple[Any, tuple[Any, ...], dict[str, Any]]]
    if Path(subject).suffix.lower() in _SAVED_MODELS:
        cases = [(_saved(subject, settings), _example(shape), {})]
    elif subject.rpartition(":")[2].isidentifier() and ":" in subject:
        made = _made(subject, options.parse_settings(settings))
        cases = [(made, _example(shape), {"rate": rate, "channels": channels})]
    else:
        graph = options.load_graph(subject, settings)
        plan, live = options.plan_for(graph, inputs, rate, channels, "native", size, fps)
        plan.check_budget(live)
        is_mixed = len({spec.kind for spec in plan.inputs.values()}) > 1
        parts = by_kind(plan).values() if is_mixed else [plan]
        cases = [
            (Graph(part.definition), (), {"rate": str(spec.rate)} | _frame_of(spec))
            for part in parts
            if len(part.inputs) == 1 or not is_mixed
            for spec in list(part.inputs.values())[:1]
        ]
    for target, arguments, signal in cases:
        try:
            results = testing.check(target, *arguments, **signal)
        except testing.CheckFailed as failure:
            print(failure)
            raise typer.Exit(1) from None
        console.show("\n".join(f"ok      {name}: {said}" for name, said in results.items()))


def _frame_of(spec: Any) -> dict[str, Any]:
    return {"size": spec.size} if spec.kind == "video" else {"channels": spec.channels}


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
    from hopline.nodes.user_model import load_model

    found = load_object(reference)
    if isinstance(found, type) and issubclass(found, Node):
        return build_node(
            found,
            "node",
            {key: Given(x, "--set", Path()) for key, x in settings.items()},
            reference,
        )
    return load_model(reference, settings, None)


def _example(shape: str) -> tuple[Any, int]:
    import torch

    sizes = shape.upper().replace(" ", "").split(",")
    if sizes.count("T") != 1 or not all(size == "T" or size.isdecimal() for size in sizes):
        raise HoplineError(f"cannot read --shape {shape}.\nWrite it as 1,80,T.")
    steps = 4096 if set(sizes) <= {"T", "1", "2"} else 64  # samples, or frames
    return torch.zeros([steps if size == "T" else int(size) for size in sizes]), sizes.index("T")
