"""`hopline bench`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from hopline.errors import HoplineError, suggest
from hopline.files import write_atomically
from hopline.tools import console
from hopline.tools.bench import DEFAULT_SUITES, SUITES, TIMED_SUITES, Rows, machine, run_suite

_OTHER_SUITES = [name for name in SUITES if name not in DEFAULT_SUITES]


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help=f"By default {', '.join(DEFAULT_SUITES)}. Also {', '.join(_OTHER_SUITES)}.",
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=1, help=f"How long a case runs, in {', '.join(TIMED_SUITES)}."),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write the figures here, as JSON.")] = None,
) -> None:
    """Measure speed and memory on this machine, beside peers."""
    for name in suites or ():
        if name not in SUITES:
            raise HoplineError(f"there is no suite '{name}'.\n{suggest(name, SUITES)}")
    figures: dict[str, object] = {"machine": machine()}
    console.show(f"{figures['machine']}")
    for name in suites or DEFAULT_SUITES:
        figures[name] = rows = run_suite(name, seconds)
        _show(f"\n{name}: {SUITES[name]}", rows)
        if report:
            write_atomically(report, json.dumps(figures, indent=2).encode())


def _show(title: str, rows: Rows) -> None:
    columns = tuple(dict.fromkeys(key for row in rows for key in row))
    table = console.table(*columns, right=columns[1:])
    for row in rows:
        table.add_row(*(_cell(row.get(column, "")) for column in columns))
    console.show(title, table)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
