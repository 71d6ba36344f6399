"""Streams each model in a process of its own, and writes its row of the manual's table."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from hopline.errors import suggest
from hopline.tools.bench import machine

from gallery import audio, language, table, video  # noqa: F401  (each adds its entries)
from gallery.cases import ENTRIES
from gallery.measure import measure


def measured_alone(entry):
    """From an empty cache, and with no memory or imports left over from another model."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HOPLINE_CACHE=cache, OMP_NUM_THREADS="1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, entry).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("names", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in ENTRIES:
            parser.error(f"there is no model '{name}'. {suggest(name, ENTRIES)}")
    failed = []
    for name in arguments.names or ENTRIES:
        try:
            cells, is_as_expected = measured_alone(ENTRIES[name])
        except Exception:  # the other models still run
            traceback.print_exc()
            cells, is_as_expected = ["**failed**", "", "", ""], False
        if not is_as_expected:
            failed.append(name)
        row = table.row(name, ENTRIES[name], cells)
        print(row, flush=True)
        page = table.with_rows(arguments.page.read_text("utf-8"), {name: row}, ENTRIES, machine())
        arguments.page.write_text(page, "utf-8")
    if failed:
        sys.exit(f"not as expected: {' '.join(failed)}")


if __name__ == "__main__":
    main()
