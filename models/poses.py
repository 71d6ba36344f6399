"""Where a source and a listener are. The arithmetic takes NumPy arrays and tensors alike.

A pose has 14 rows: the source's position and orientation, then the listener's. Positions are in
metres, with x ahead, y to the left and z up. Orientations are unit quaternions (x, y, z, w).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

POSE_VALUES = 14
SPEED_OF_SOUND = 343.0
NEAREST = 0.1  # metres: a source that comes closer grows no louder


def _cross(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def _in_frame(vector: Sequence[Any], quaternion: Sequence[Any]) -> list[Any]:
    """The vector as a body with this orientation sees it."""
    *axis, w = quaternion
    twist = [2 * part for part in _cross(vector, axis)]
    return [v + w * t + c for v, t, c in zip(vector, twist, _cross(twist, axis), strict=True)]


def relative(pose: Any) -> tuple[list[Any], Any, list[Any]]:
    """The source's direction from the listener, its distance, and the direction back from it."""
    rows = [pose[index] for index in range(POSE_VALUES)]
    offset = [source - listener for source, listener in zip(rows[:3], rows[7:10], strict=True)]
    distance = (sum(part * part for part in offset) + 1e-8) ** 0.5
    unit = [part / distance for part in offset]
    return _in_frame(unit, rows[10:]), distance, _in_frame([-part for part in unit], rows[3:7])
