"""`hopline export`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options


def export(
    graph: options.GraphName,
    output: Annotated[Path, typer.Option("-o", "--output", help="The .onnx file to write.")],
    rate: Annotated[str, typer.Option(help="The input's sample rate.")] = "48000",
    channels: Annotated[int, typer.Option(help="The input's channels.")] = 1,
    region: Annotated[
        int | None,
        typer.Option(min=1, help="Its number in `hopline plan`. By default the heaviest."),
    ] = None,
    settings: options.Settings = None,
    force: options.Force = False,
) -> None:
    """Write one region as a stateful ONNX file, which runs without Hopline."""
    from hopline.export.onnx import exported
    from hopline.media.output_file import OutputFile
    from hopline.run.clashes import refuse_replacing

    loaded = options.load_graph(graph, settings)
    refuse_replacing(loaded, [], [str(output.absolute())])
    OutputFile(output, force).discard()
    plan = loaded.plan_at(rate, channels, "onnx")
    if not plan.regions or (region or 1) > len(plan.regions):
        raise HoplineError(
            f"the graph has {len(plan.regions)} compiled region(s).\nSee `hopline plan`."
        )
    heaviest = max(plan.regions, key=lambda each: each.lowered(plan.hop).program.multiply_adds)
    chosen = plan.regions[region - 1] if region else heaviest
    streaming = chosen.lowered(plan.hop)
    controls = chosen.control_values(streaming)
    OutputFile(output, force).write(exported(streaming, chosen.rate, controls))
    inside = [bound.name for bound in chosen.nodes]
    outside = [
        row.name
        for row in plan.rows()
        if row.name not in (*inside, *plan.inputs, *plan.outputs) and row.backend != "left out"
    ]
    left_out = f" Not in it: {', '.join(outside)}." if outside else ""
    console.say(f"Wrote {', '.join(inside)} to {output}.{left_out}")
