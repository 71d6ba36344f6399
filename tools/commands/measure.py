"""`hopline eval` and `hopline bench`"""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Annotated

import typer

from hopline.errors import HoplineError, suggest
from hopline.tools import console
from hopline.tools.commands import options


def evaluate(
    graph: options.GraphName,
    clean: Annotated[Path, typer.Option(help="A folder of clean recordings.")],
    noisy: Annotated[
        Path | None, typer.Option(help="Their noisy forms. By default the clean ones go in.")
    ] = None,
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a graph: wide-band PESQ, STOI and SI-SDR, as means over files."""
    from hopline.tools import evaluation

    loaded, files = options.load_graph(graph, settings), evaluation.pairs(clean, noisy)
    with console.progress_bar() as bar:
        each = list(
            bar.track(evaluation.scores(loaded, files, backend), len(files), description="Scoring")
        )
    means = {
        side: {
            metric: statistics.fmean(row[metric] for row in rows) for metric in evaluation.METRICS
        }
        for side, rows in zip(("input", "output"), zip(*each, strict=True), strict=True)
    }
    if as_json:
        print(json.dumps({"files": len(files), **means}, indent=2))
        return
    columns = ("PESQ", "STOI", "SI-SDR dB")
    rows = console.table(f"{len(files)} files", *columns, right=columns)
    for side, mean in means.items():
        rows.add_row(side, f"{mean['pesq']:.3f}", f"{mean['stoi']:.3f}", f"{mean['si_sdr']:.2f}")
    console.show(rows)


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help="hop, file, start, pool (the default four), endurance, live.",
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=1, help="How long the live suite runs each case.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write the figures here, as JSON.")] = None,
) -> None:
    """Measure speed and memory on this machine, beside peers."""
    from hopline.files import write_atomically
    from hopline.tools.bench import DEFAULT_SUITES, SUITES, machine, run_suite

    for name in (name for name in suites or () if name not in SUITES):
        raise HoplineError(f"there is no suite '{name}'.\n{suggest(name, SUITES)}")
    figures: dict[str, object] = {"machine": machine()}
    console.show(f"{figures['machine']}")
    for name in suites or DEFAULT_SUITES:
        figures[name] = results = run_suite(name, seconds)
        columns = tuple(dict.fromkeys(key for row in results for key in row))
        rows = console.table(*columns, right=columns[1:])
        for row in results:
            cells = (row.get(column, "") for column in columns)
            rows.add_row(
                *(
                    f"{x:,.{0 if abs(x) >= 100 else 2}f}" if isinstance(x, float) else str(x)
                    for x in cells
                )
            )
        console.show(f"\n{name}: {SUITES[name]}", rows)
        if report:
            write_atomically(report, json.dumps(figures, indent=2).encode())
