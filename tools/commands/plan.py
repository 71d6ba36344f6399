"""`hopline plan`"""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.plan.plan import Plan


def plan(
    graph: options.GraphName,
    inputs: options.Inputs = None,
    rate: options.Rate = "48000",
    channels: options.Channels = 1,
    size: options.Size = options.DEFAULT_SIZE,
    fps: options.Fps = "30",
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    as_json: options.Json = False,
    svg: Annotated[
        bool, typer.Option("--svg", help="Print a drawing, with what a hop costs here.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Also print each region's Program and loop nests.")
    ] = False,
) -> None:
    """Show each node's rate, hop, delay, state and backend, and the latency sum."""
    if explain and (svg or as_json):
        raise HoplineError("--explain adds to the table.\nLeave out --json and --svg.")
    planned, live = options.plan_for(
        options.load_graph(graph, settings), inputs, rate, channels, backend, size, fps
    )
    planned.check_budget(live)
    if svg:
        from hopline.engine import cost
        from hopline.engine.engine import Engine
        from hopline.export.drawing import draw

        sys.stdout.buffer.write(draw(planned, cost.measure(Engine(planned))).encode())
    elif as_json:
        print(json.dumps(planned.as_json(), indent=2))
    else:
        show_plan(planned)
    if explain:
        from hopline.plan.explain import regions_text

        print(f"\n{regions_text(planned)}")


def _size(count: int) -> str:
    if not count:
        return "-"
    return f"{count} B" if count < 1024 else f"{count / 1024:.1f} KiB"


def show_plan(planned: Plan) -> None:
    from hopline.units import milliseconds

    numbers = ("rate Hz", "hop", "delay", "state")
    rows = console.table("node", "type", "gives", *numbers, "backend", right=numbers)
    for row in planned.rows():
        rows.add_row(
            row.name,
            row.type,
            planned.spec(planned.nodes[row.name].edges[0]).form,
            f"{row.rate:g}",
            str(row.hop or "any"),
            str(row.delay),
            _size(row.state_bytes),
            row.backend + ("" if row.region is None else f" #{row.region + 1}"),
        )
    lines = [""]
    for number, region in enumerate(planned.regions, 1):
        chosen = planned.backend_of(region)
        lines.append(f"Region #{number} runs on {chosen.name}: {chosen.why}.")
    budget, latency = planned.definition.budget, planned.latency
    lines.append(f"Algorithmic latency: {latency.sum(live=False)}")
    lines.append(
        f"Total: {latency.sum()}" + (f", of a {milliseconds(budget)} budget" if budget else "")
    )
    kinds = {sink.outputs["out"].kind for sink in planned.outputs.values()}
    if {"audio", "video"} <= kinds:
        held = {name: planned.held_for(name) for name in planned.outputs}
        lines += [f"'{n}' waits {milliseconds(t)} to keep in step." for n, t in held.items() if t]
    console.show(rows, "\n".join(lines))
