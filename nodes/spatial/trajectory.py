"""Poses over time, from a CSV or JSON file as people write them."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hopline.errors import HoplineError, suggest
from hopline.files import read_text
from hopline.models.poses import POSE_VALUES
from hopline.nodes.spatial.sofa import direction_of
from hopline.program.value import Array

MOST_BYTES = 2**28
_PLACE, _POLAR = ("x", "y", "z"), ("azimuth", "elevation", "distance")
_QUATERNION, _ANGLES = ("qx", "qy", "qz", "qw"), ("yaw", "pitch", "roll")
_BODY = (*_PLACE, *_QUATERNION, *_ANGLES)
COLUMNS = ("time", *_POLAR, *_BODY, *(f"listener_{name}" for name in _BODY))
_UNITS = {"time": {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3}} | {
    name: {"m": 1, "cm": 0.01, "mm": 0.001}
    if name.removeprefix("listener_") in (*_PLACE, "distance")
    else {"deg": 1, "degrees": 1, "°": 1, "rad": 180 / math.pi}
    for name in COLUMNS[1:]
}
_LARGEST = 1e7
_COMMENT = re.compile(r"\s*#(?![\w/]+[!?]$|N/A$)")  # but not a spreadsheet's #VALUE!
Row = tuple[str, Mapping[str, Any]]  # where it stands, and its cells by heading


def pose_at(place: Array) -> Array:
    """A source there, and a listener at the origin, both facing ahead."""
    pose = np.zeros((POSE_VALUES, *place.shape[1:]))
    pose[:3], pose[6], pose[13] = place, 1, 1
    return pose


def turned(quaternion: Array, axis: int, degrees: Any) -> Array:
    """Turned further, about one of its own axes."""
    half = np.radians(degrees) / 2
    q, i, j = quaternion, (axis + 1) % 3, (axis + 2) % 3
    spin = np.empty_like(q)
    spin[axis], spin[i], spin[j], spin[3] = q[3], q[j], -q[i], -q[axis]
    return np.asarray(q * np.cos(half) + spin * np.sin(half))


def _column(heading: str) -> tuple[str, str]:
    """Its name and its unit: `Listener Yaw (deg)` is listener_yaw."""
    name, unit = re.fullmatch(r"([^(\[]*)[(\[]?(.*?)[)\]]?", heading.strip().lower(), re.S).groups()  # type: ignore[union-attr]
    name = re.sub(r"[\s_.-]+", "_", name.strip()).removeprefix("source_")
    return {"t": "time", "seconds": "time"}.get(name, name), unit.strip()


def _csv_rows(text: str, path: Path) -> list[Row]:
    lines = text.splitlines()
    start = 0
    for line in lines[:50]:  # the headings are the first row that names a time
        separator = max("\t;,", key=line.count)
        headings = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if len(headings) > 1 and "time" in (_column(heading)[0] for heading in headings):
            break
        start += 1
    else:
        raise HoplineError(
            f"{path} has no row of headings with a `time` in it.\nStart it with:  time,x,y,z"
        )
    while not headings[-1].strip():
        headings.pop()
    if len({_column(heading)[0] for heading in headings}) < len(headings):
        raise HoplineError(f"{path}:{start + 1}: a heading comes twice.\nRemove one of them.")
    rows: list[Row] = []
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    for number, cells in enumerate(reader, start + 2):
        if not "".join(cells).strip() or _COMMENT.match(cells[0]):
            continue
        if len(cells) < len(headings) or "".join(cells[len(headings) :]).strip():
            raise HoplineError(
                f"{path}:{number}: this row has {len(cells)} values for {len(headings)} headings."
                "\nWith decimal commas, separate the values with semicolons."
            )
        rows.append((f"{path}:{number}", dict(zip(headings, cells, strict=False))))
    return rows


def _json_rows(text: str, path: Path) -> list[Row]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len({_column(key)[0] for key, _ in pairs}) < len(pairs):
            raise ValueError("a pose has one key twice")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        raise HoplineError(f"{path} is not valid JSON: {error}.\nCorrect it.") from None
    if not isinstance(content, list) or not all(isinstance(row, dict) for row in content):
        raise HoplineError(
            f'{path} is not a list of poses.\nWrite it as [{{"time": 0, "azimuth": 90}}, ...].'
        )
    return [(f"{path}, pose {number}", row) for number, row in enumerate(content, 1)]


def _numbers(where: str, cells: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for heading, cell in cells.items():
        name, unit = _column(heading)
        if name not in COLUMNS:
            raise HoplineError(
                f"{where}: there is no column '{heading}'.\n{suggest(name, COLUMNS)}"
            )
        if unit and unit not in _UNITS[name]:
            raise HoplineError(
                f"{where}: {name} has no unit '{unit}'.\n{suggest(unit, _UNITS[name])}"
            )
        try:
            value = float(str(cell).replace(",", ".").replace("−", "-"))
        except ValueError:
            value = math.nan
        if not abs(value) < _LARGEST:
            raise HoplineError(f"{where}: {name} is '{cell}'.\nGive a plain number.")
        numbers[name] = value * _UNITS[name].get(unit, 1)
    return numbers


@dataclass(frozen=True)
class Trajectory:
    """Columns move in straight lines between rows, and hold before the first and after the last."""

    columns: dict[str, Array]

    @staticmethod
    def read(path: Path) -> Trajectory:
        text = read_text(path, MOST_BYTES)
        is_json = path.suffix.lower() == ".json" or text.lstrip()[:1] in ("[", "{")
        try:
            rows = (_json_rows if is_json else _csv_rows)(text, path)
        except csv.Error as error:
            raise HoplineError(f"{path} cannot be read as CSV: {error}.\nCorrect it.") from None
        table = [_numbers(*row) for row in rows]
        if not table or "time" not in table[0] or len(table[0]) < 2:
            raise HoplineError(f"{path} holds no poses.\nGive each a time, and a place or a turn.")
        for index, ((where, _), row) in enumerate(zip(rows, table, strict=True)):
            if row.keys() != table[0].keys():
                raise HoplineError(
                    f"{where}: its keys differ from the first's.\nGive all the same."
                )
            if index and row["time"] <= table[index - 1]["time"]:
                raise HoplineError(f"{where}: the time does not rise.\nSort the rows by time.")
        columns = {name: np.array([row[name] for row in table]) for name in table[0]}
        _settle(columns, path)
        return Trajectory(columns)

    def at(self, seconds: Array) -> Array:
        def column(name: str, default: float = 0) -> Array:
            if name not in self.columns:
                return np.full(len(seconds), float(default))
            return np.asarray(np.interp(seconds, self.columns["time"], self.columns[name]))

        def orientation(body: str) -> Array:
            turn = np.stack([column(body + name, name == "qw") for name in _QUATERNION])
            for name, axis, sign in (("yaw", 2, 1), ("pitch", 1, -1), ("roll", 0, 1)):
                if body + name in self.columns:
                    turn = turned(turn, axis, sign * column(body + name))
            return np.asarray(turn / np.linalg.norm(turn, axis=0))

        if self.columns.keys() & set(_PLACE):
            place = np.stack([column(name) for name in _PLACE])
        else:
            place = direction_of(column("azimuth"), column("elevation")) * column("distance", 1)
        listener = [column(f"listener_{name}") for name in _PLACE]
        return np.concatenate([place, orientation(""), listener, orientation("listener_")])


def _settle(columns: dict[str, Array], path: Path) -> None:
    """Refuses two ways to say one thing, and makes every turn take the short way round."""
    if columns.keys() & set(_PLACE) and columns.keys() & set(_POLAR):
        raise HoplineError(f"{path} gives both x, y, z and angles for the source.\nKeep one kind.")
    for name in columns.keys() & {"azimuth", "yaw", "roll", "listener_yaw", "listener_roll"}:
        if (abs(steps := np.diff(columns[name])) > 270).any():
            wraps = np.where((abs(steps) > 270) & (abs(steps) < 360), np.sign(steps), 0)
            columns[name] = columns[name] - 360 * np.append(0, wraps.cumsum())
    for body in ("", "listener_"):
        names = [body + name for name in _QUATERNION]
        if not columns.keys() & set(names):
            continue
        turns = np.stack([columns.get(name, np.nan * columns["time"]) for name in names])
        if not (np.linalg.norm(turns, axis=0) > 0.1).all():
            raise HoplineError(f"{path} has no usable quaternion.\nGive all of {', '.join(names)}.")
        flips = np.where((turns[:, 1:] * turns[:, :-1]).sum(0) < 0, -1, 1)
        columns.update(zip(names, turns * np.append(1, flips.cumprod()), strict=True))
