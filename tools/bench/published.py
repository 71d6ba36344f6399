"""The race of `hop`, on published models at their full size."""

from __future__ import annotations

from collections.abc import Sequence

from hopline.threads import one_thread
from hopline.tools.bench import NOT_INSTALLED, Rows, hop
from hopline.tools.bench.race import published


def run(models: Sequence[str] = tuple(published.MODELS)) -> Rows:
    rows: Rows = []
    with one_thread():
        for name in models:
            found = [row for heat in published.heats(name) for row in hop.rows_of(name, heat)]
            rows += found or [{"model": name, "note": NOT_INSTALLED}]
    return rows
