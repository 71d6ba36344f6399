"""Poses over time."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.models.poses import POSE_VALUES
from hopline.models.spatial.pose_file import PLACE, POLAR, QUATERNION, read_columns
from hopline.models.spatial.sofa import direction_of


def pose_at(place: np.ndarray) -> np.ndarray:
    """A source there, and a listener at the origin, both facing ahead."""
    pose = np.zeros((POSE_VALUES, *place.shape[1:]))
    pose[:3], pose[6], pose[13] = place, 1, 1
    return pose


def turned(quaternion: np.ndarray, axis: int, degrees: Any) -> np.ndarray:
    """Turned further, about one of its own axes."""
    half = np.radians(degrees) / 2
    q = quaternion
    i, j = (axis + 1) % 3, (axis + 2) % 3
    # The product of q with the unit quaternion of that axis.
    spin = np.empty_like(q)
    spin[axis], spin[i], spin[j], spin[3] = q[3], q[j], -q[i], -q[axis]
    return np.asarray(q * np.cos(half) + spin * np.sin(half))


@dataclass(frozen=True)
class Trajectory:
    """Columns move in straight lines between rows, and hold before the first and after the last."""

    columns: dict[str, np.ndarray]

    @staticmethod
    def read(path: Path) -> Trajectory:
        columns = read_columns(path)
        if columns.keys() & set(PLACE) and columns.keys() & set(POLAR):
            raise HoplineError(
                f"{path} gives both x, y, z and angles for the source.\nKeep one kind."
            )
        _unwrap_angles(columns)
        for body in ("", "listener_"):
            _align_quaternions(columns, [body + name for name in QUATERNION], path)
        return Trajectory(columns)

    def at(self, seconds: np.ndarray) -> np.ndarray:
        def column(name: str, default: float = 0) -> np.ndarray:
            if name not in self.columns:
                return np.full(len(seconds), float(default))
            return np.asarray(np.interp(seconds, self.columns["time"], self.columns[name]))

        def orientation(body: str) -> np.ndarray:
            turn = np.stack([column(body + name, 1 if name == "qw" else 0) for name in QUATERNION])
            for name, axis, sign in (("yaw", 2, 1), ("pitch", 1, -1), ("roll", 0, 1)):
                if body + name in self.columns:
                    turn = turned(turn, axis, sign * column(body + name))
            return np.asarray(turn / np.linalg.norm(turn, axis=0))

        if self.columns.keys() & set(PLACE):
            place = np.stack([column(name) for name in PLACE])
        else:
            place = direction_of(column("azimuth"), column("elevation")) * column("distance", 1)
        listener = [column(f"listener_{name}") for name in PLACE]
        return np.concatenate([place, orientation(""), listener, orientation("listener_")])


def _unwrap_angles(columns: dict[str, np.ndarray]) -> None:
    """Makes a jump from 350 to 10 degrees go the short way. One of 360 or more is a real turn."""
    for name in columns.keys() & {"azimuth", "yaw", "roll", "listener_yaw", "listener_roll"}:
        jumps = np.diff(columns[name])
        wraps = np.where((abs(jumps) > 270) & (abs(jumps) < 360), np.sign(jumps), 0)
        columns[name] = columns[name] - 360 * np.append(0, wraps.cumsum())


def _align_quaternions(columns: dict[str, np.ndarray], names: list[str], path: Path) -> None:
    """q and -q are one orientation. Each row takes the sign that is nearer to the row before."""
    if not columns.keys() & set(names):
        return
    turns = np.stack([columns.get(name, np.nan * columns["time"]) for name in names])
    if not (np.linalg.norm(turns, axis=0) > 0.1).all():
        raise HoplineError(f"{path} has no usable quaternion.\nGive all of {', '.join(names)}.")
    flips = np.where((turns[:, 1:] * turns[:, :-1]).sum(0) < 0, -1, 1)
    columns.update(zip(names, turns * np.append(1, flips.cumprod()), strict=True))
