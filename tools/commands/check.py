"""`hopline check`"""

from __future__ import annotations

from typing import Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options


def check(
    subject: Annotated[
        str, typer.Argument(metavar="GRAPH|FILE.py:CLASS", help="A graph, a module or a node.")
    ],
    inputs: options.Inputs = None,
    rate: options.Rate = "48000",
    channels: options.Channels = 1,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="A graph's setting, or a class's argument.")
    ] = None,
    shape: Annotated[str, typer.Option(help="A module's input, with T for time.")] = "1,1,T",
) -> None:
    """Check causality, delay, chunking, reset and the agreement of backends."""
    from hopline import testing

    target: Any
    arguments: tuple[Any, ...]
    if subject.rpartition(":")[2].isidentifier() and ":" in subject:
        target, arguments = _made(subject, options.parse_settings(settings)), _example(shape)
    else:
        target, arguments = options.load_graph(subject, settings), ()
        plan, live = options.plan_for(target, inputs, rate, channels, "native")
        plan.check_budget(live)
        spec = next(iter(plan.inputs.values()))
        rate, channels = str(spec.rate), spec.channels
    try:
        results = testing.check(target, *arguments, rate=rate, channels=channels)
    except testing.CheckFailed as failure:
        print(failure)
        raise typer.Exit(1) from None
    console.show("\n".join(f"ok      {name}: {said}" for name, said in results.items()))


def _made(reference: str, settings: dict[str, Any]) -> Any:
    from pathlib import Path

    from hopline.graph.definition import Given, build_node
    from hopline.graph.node import Node
    from hopline.graph.registry import load_object
    from hopline.nodes.adapter import load_model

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
