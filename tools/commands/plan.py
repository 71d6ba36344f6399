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
    from hopline.engine.measured_plan import MeasuredPlan
    from hopline.plan.plan import Plan
    from hopline.plan.rows import NodePlan

_TAKE_USER_MODELS = ("torch", "flow")


def plan(
    graph: options.GraphName,
    inputs: options.Inputs = None,
    rate: options.Rate = "48000",
    channels: options.Channels = 1,
    size: options.Size = options.DEFAULT_SIZE,
    fps: options.Fps = "30",
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    svg: Annotated[
        bool, typer.Option("--svg", help="Print a drawing, with what a hop costs here.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Also print each region's Program and loop nests.")
    ] = False,
    measure: Annotated[
        bool, typer.Option(help="Run the nodes on noise for a second, to time them.")
    ] = True,
) -> None:
    """Show each node's rate, hop, delay, state, backend and time, and the latency sum."""
    from hopline.api.drawing import draw_plan
    from hopline.engine.measured_plan import MeasuredPlan
    from hopline.live.budget import require_fit

    if explain and (svg or as_json):
        raise HoplineError("--explain adds to the table.\nLeave out --json and --svg.")
    planned, live = options.plan_for(
        options.load_graph(graph, settings), inputs, rate, channels, backend, size, fps
    )
    measure &= not planned.takes_text  # text has no hop to time
    planned.check_budget(live and not measure)
    measured = MeasuredPlan(planned, threads) if measure else None
    if svg:
        drawing = draw_plan(planned, measured.node_seconds if measured else {})
        sys.stdout.buffer.write(drawing.encode())
    elif as_json:
        print(json.dumps((measured or planned).as_json(), indent=2))
    else:
        show_plan(planned, measured)
    if explain:
        from hopline.plan.explain import regions_text

        print(f"\n{regions_text(planned)}")
    if measured and live and planned.definition.budget is not None:
        for part in measured.parts:
            require_fit(part.engine, part.cost)


def _size(count: int) -> str:
    if not count:
        return "-"
    return f"{count} B" if count < 1024 else f"{count / 1024:.1f} KiB"


def _time(node: str, measured: MeasuredPlan | None) -> str:
    from hopline.units import compute_time

    seconds = measured.seconds_of(node) if measured else None
    return compute_time(seconds) if seconds else "-"


def show_plan(planned: Plan, measured: MeasuredPlan | None) -> None:
    numbers, rows = ("rate Hz", "hop", "delay", "state"), planned.rows()
    columns = ("node", "type", "gives", *numbers, "backend", "time")
    table = console.table(*columns, right=(*numbers, "time"))
    for row in rows:
        table.add_row(
            row.name,
            row.type,
            planned.spec(planned.nodes[row.name].edges[0]).form,
            f"{row.rate:g}",
            str(row.hop or "any"),
            str(row.delay),
            _size(row.state_bytes),
            row.backend + ("" if row.region is None else f" #{row.region + 1}"),
            _time(row.name, measured),
        )
    lines = ["", *(line for row in rows for line in _delay_lines(row))]
    for number, region in enumerate(planned.regions, 1):
        chosen = planned.backend_of(region)
        lines.append(f"Region #{number} runs on {chosen.name}: {chosen.why}.")
    if measured:
        lines += _time_lines(measured)
    console.show(table, "\n".join(lines + _latency_lines(planned, measured)))


def _delay_lines(row: NodePlan) -> list[str]:
    """Only for models of the user's: the layers of Hopline's own nodes would tell them nothing."""
    from hopline.nodes import TYPES
    from hopline.units import milliseconds

    if not row.added_delay_ms or (row.type in TYPES and row.type not in _TAKE_USER_MODELS):
        return []
    added = row.added_delay_ms.items()
    lines = [f"{milliseconds(ms / 1000):>12}  {source}" for source, ms in added]
    return [f"The delay of '{row.name}' comes from:", *lines]


def _time_lines(measured: MeasuredPlan) -> list[str]:
    from hopline.engine.keeping_up import keeps_up
    from hopline.live.budget import blame
    from hopline.units import compute_time, milliseconds

    lines = []
    for index, region in enumerate(measured.plan.regions):
        if measured.seconds_of(region.nodes[0].name) is None:
            time = compute_time(measured.seconds_of_region(index))
            lines.append(f"Region #{index + 1} takes {time}. Its backend cannot time single nodes.")
    for node, seconds in measured.worker_seconds.items():
        lines.append(f"'{node}' also takes {compute_time(seconds)} a hop on its worker.")
    for engine, cost in measured.parts:
        where = "here" if engine.threads == 1 else f"here on {engine.threads} threads"
        lines.append(
            f"A {'frame' if engine.plan.takes_video else 'hop'} of {milliseconds(engine.hop)} "
            f"takes {compute_time(cost.mean)} {where}, and nine in ten take under "
            f"{compute_time(cost.high)}."
        )
        if not keeps_up(engine, cost):
            _, heaviest = blame(engine.plan.definition, cost.heaviest)
            lines.append(f"That is too slow to keep up live. Most of it is in {heaviest}.")
    return lines


def _latency_lines(planned: Plan, measured: MeasuredPlan | None) -> list[str]:
    from hopline.units import milliseconds

    total = f"Total: {measured.latency.sum() if measured else planned.budgeted.sum()}"
    if budget := planned.definition.budget:
        total += f", of a {milliseconds(budget)} budget"
    lines = [f"Algorithmic latency: {planned.latency.sum(live=False)}", total]
    if planned.budgeted.hop < planned.latency.hop:
        lines.append("A frame arrives all at once, so the total leaves out its length.")
    if not measured:
        lines.append("Compute is assumed, not measured.")
    kinds = {sink.outputs["out"].kind for sink in planned.outputs.values()}
    if {"audio", "video"} <= kinds:
        held = {name: planned.held_for(name) for name in planned.outputs}
        lines += [f"'{n}' waits {milliseconds(t)} to keep in step." for n, t in held.items() if t]
    return lines
