"""Reads the columns of a CSV or JSON file of poses, as people and spreadsheets write them."""

from __future__ import annotations

import csv
import difflib
import io
import json
import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hopline.errors import HoplineError, suggest
from hopline.files import read_text
from hopline.models.spatial.written_numbers import (
    AMBIGUOUS,
    cell_text,
    decimal_marks,
    is_number,
    value_of,
)

log = logging.getLogger("hopline")
MOST_BYTES = 2**28
PLACE, POLAR = ("x", "y", "z"), ("azimuth", "elevation", "distance")
QUATERNION, ANGLES = ("qx", "qy", "qz", "qw"), ("yaw", "pitch", "roll")
_BODY = (*PLACE, *QUATERNION, *ANGLES)
COLUMNS = ("time", *POLAR, *_BODY, *(f"listener_{name}" for name in _BODY))
_UNITS = {"time": {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3}} | {
    name: {"m": 1, "cm": 0.01, "mm": 0.001}
    if name.removeprefix("listener_") in (*PLACE, "distance")
    else {"deg": 1, "degrees": 1, "°": 1, "rad": 180 / math.pi}
    for name in COLUMNS[1:]
}
# What other programs call parts of a pose.
_POSE_WORDS = {"angle", "heading", "direction", "theta", "phi", "height", "radius", "position"}
_POSE_WORDS |= {"pos", "rotation", "orientation", "quaternion", "head", "listener"}
_LARGEST, _MOST_TITLE_LINES = 1e7, 50
_COMMENT = re.compile(r"```|\s*#(?![\w/]+[!?]$|N/A$)")  # but not a spreadsheet's #VALUE!


class Row(NamedTuple):
    """One pose, as it was written."""

    where: str
    cells: Mapping[str, Any]
    """By heading."""


def _column(heading: str) -> tuple[str, str]:
    """The name and the unit in a heading: `Listener Yaw (deg)` gives listener_yaw and deg."""
    name, _, unit = heading.strip().lower().replace("[", "(").partition("(")
    name = re.sub(r"[\s_.-]+", "_", name.strip()).removeprefix("source_")
    return {"t": "time", "seconds": "time"}.get(name, name), unit.rstrip(")]").strip()


def _used(headings: Collection[str]) -> list[str]:
    """The columns of a pose that these headings name."""
    return [name for heading in headings if (name := _column(heading)[0]) in COLUMNS]


def _heading_row(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The index, separator and cells of the row of headings, which may follow a title.

    Of the rows that name a time, we take the one that names the most columns.
    """
    rows = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(lines[:_MOST_TITLE_LINES])
        for separator in ",;\t"
    ]
    timed = [row for row in rows if len(row[2]) > 1 and "time" in _used(row[2])]
    if not timed:
        raise HoplineError(
            f"{path} has no row of headings with a `time` in it.\n"
            "Start it with:  time,x,y,z  or, if it is JSON, name it .json."
        )
    return max(timed, key=lambda row: len(_used(row[2])))


def _csv_rows(text: str, path: Path) -> tuple[list[Row], str]:
    """The rows under the headings, without comments and empty lines, and their separator."""
    lines = io.StringIO(text, newline=None).readlines()
    start, separator, headings = _heading_row(lines, path)
    if len(set(_used(headings))) < len(_used(headings)):
        raise HoplineError(f"{path}:{start + 1}: a heading comes twice.\nRemove one of them.")
    # A remark in the first column may well start with #.
    time = next(index for index, heading in enumerate(headings) if _used([heading]) == ["time"])
    starts_with_remarks = not _used(headings[:1])
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    table = {}
    for cells in reader:
        is_comment = bool(cells and _COMMENT.match(cells[0]))
        if is_comment and starts_with_remarks and not cells[0].startswith("# "):
            is_comment = len(cells) <= time or not is_number(cells[time])
        if "".join(cells).strip() and not is_comment:
            table[f"{path}:{start + 1 + reader.line_num}"] = cells
    _require_whole_rows(table, headings, separator)
    rows = [Row(where, dict(zip(headings, cells, strict=False))) for where, cells in table.items()]
    return rows, separator


def _require_whole_rows(
    table: Mapping[str, Sequence[str]], headings: Sequence[str], separator: str
) -> None:
    """Refuses a row whose cells do not line up with the headings. `table` has each by its place."""
    # How many cells reach to the last column that we use, and to the last that has a heading.
    needed = 1 + max(index for index, heading in enumerate(headings) if _used([heading]))
    named = 1 + max(index for index, heading in enumerate(headings) if heading.strip())
    narrowest = min(map(len, (headings, *table.values())))
    for where, cells in table.items():
        # A comma inside a number pushes the row's last number into a column that we do not use.
        is_shifted = (
            separator == "," and len(cells) > max(narrowest, needed) and is_number(cells[needed])
        )
        if len(cells) < needed or "".join(cells[named:]).strip() or is_shifted:
            raise HoplineError(
                f"{where}: this row has {len(cells)} values for {named} headings, or another row "
                "has fewer.\nGive each row a value for each heading, and put text that holds a "
                f"{separator!r} in quotes. With decimal commas, separate values with semicolons."
            )


def _json_rows(text: str, path: Path) -> list[Row]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = _used([key for key, _ in pairs])
        if len(set(names)) < len(names):
            raise ValueError("a pose has one key twice")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        raise HoplineError(
            f"{path} is not valid JSON: {error}.\n"
            "JSON allows no comments, no ``` lines, and no comma after the last item."
        ) from None
    if not isinstance(content, list) or not all(isinstance(row, dict) for row in content):
        raise HoplineError(
            f'{path} is not a list of poses.\nWrite it as [{{"time": 0, "azimuth": 90}}, ...].'
        )
    return [Row(f"{path}, pose {number}", row) for number, row in enumerate(content, 1)]


def _may_mean(name: str, absent: Collection[str]) -> bool:
    """Whether a heading that we do not know may stand for a column that the file lacks."""
    words = name.split("_")
    return bool(
        _POSE_WORDS.intersection(words)
        or any(column in words or (len(name) > 1 and column.startswith(name)) for column in absent)
        or difflib.get_close_matches(name, absent, cutoff=0.8)
    )


def _leave_out_others(rows: Sequence[Row], headings: Collection[str], path: Path) -> None:
    """Refuses a column that may be a misnamed part of the pose, which would be lost."""
    absent = set(COLUMNS) - set(_used(headings))
    others = [heading for heading in headings if heading.strip() and not _used([heading])]
    for heading in others:
        name = _column(heading)[0]
        if not _may_mean(name, absent):
            continue
        for where, cells in rows:
            if isinstance(cells.get(heading), list | dict) or is_number(cells.get(heading)):
                raise HoplineError(
                    f"{where}: there is no column '{heading}'.\n{suggest(name, absent)} "
                    "If it is no part of the pose, call it 'note'."
                )
    if others:
        log.info("Not using the column(s) %s of %s.", ", ".join(map(repr, others)), path)


def _numbers(row: Row, columns: Mapping[str, tuple[str, str]], marks: set[str]) -> dict[str, float]:
    """`marks` are the decimal marks that the file is known to use."""
    numbers = {}
    for heading, cell in row.cells.items():
        if heading not in columns:
            continue
        name, unit = columns[heading]
        if unit and unit not in _UNITS[name]:
            raise HoplineError(
                f"{row.where}: {name} has no unit '{unit}'.\n{suggest(unit, _UNITS[name])}"
            )
        text = cell_text(cell)
        if isinstance(cell, str) and (mark := AMBIGUOUS.fullmatch(text)) and marks != {mark[1]}:
            whole, fraction = text.split(mark[1])
            raise HoplineError(
                f"{row.where}: {name} is '{text}', which is ambiguous: its '{mark[1]}' may mark "
                f"decimals or thousands.\nWrite {whole}{fraction}, or {text}0 for the decimals."
            )
        if not abs(value := value_of(text)) < _LARGEST:
            raise HoplineError(
                f"{row.where}: {name} is '{cell}'.\n"
                "Give a plain number, as -1.5. A unit goes in the heading, as in `time (ms)`."
            )
        numbers[name] = value * _UNITS[name].get(unit, 1)
    return numbers


def read_columns(path: Path) -> dict[str, np.ndarray]:
    """The values of each column by its name, in seconds, metres and degrees."""
    text = read_text(path, MOST_BYTES, errors="replace")  # a remark may be in any encoding
    if path.suffix.lower() == ".json":
        rows, separator = _json_rows(text, path), ","
    else:
        try:
            rows, separator = _csv_rows(text, path)
        except csv.Error as error:
            raise HoplineError(
                f"{path} cannot be read as CSV: {error}.\nCheck its quotes."
            ) from None
    # A column that is empty all the way down is as good as absent.
    headings = dict.fromkeys(
        name for row in rows for name, cell in row.cells.items() if cell_text(cell)
    )
    _leave_out_others(rows, headings, path)
    columns = {heading: _column(heading) for heading in headings if _used([heading])}
    texts = {
        cell_text(cell) for row in rows for heading, cell in row.cells.items() if heading in columns
    }
    # Spreadsheets separate with semicolons where the comma marks decimals.
    marks = decimal_marks(texts) or {"," if separator == ";" else "."}
    table = [_numbers(row, columns, marks) for row in rows]
    if not table or "time" not in table[0] or len(table[0]) < 2:
        raise HoplineError(f"{path} holds no poses.\nGive each a time, and a place or a turn.")
    for index, (row, numbers) in enumerate(zip(rows, table, strict=True)):
        if numbers.keys() != table[0].keys():
            raise HoplineError(
                f"{row.where}: its keys differ from the first's.\nGive all the same."
            )
        if index and numbers["time"] <= table[index - 1]["time"]:
            raise HoplineError(f"{row.where}: the time does not rise.\nSort the rows by time.")
    return {name: np.array([numbers[name] for numbers in table]) for name in table[0]}
