"""Sound through the air: later and quieter with distance, and bent in pitch by motion."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.models import poses
from hopline.program.value import FLOAT, Array
from hopline.runtime.queue import StepQueue

FARTHEST = 343.0  # metres: a source beyond this still fades, but comes no later
_REACH = 8  # samples that the interpolation reads on each side
_PHASES = 1024  # fractions of a sample that it has a filter for


def distance_of(pose: Array) -> Array:
    return np.asarray(np.linalg.norm(pose[:3].astype(float) - pose[7:10], axis=0))


def _interpolators() -> Array:
    """Windowed sincs. Row 0 is a plain copy, so a whole number of samples passes exactly."""
    offsets = np.arange(-_REACH + 1, _REACH + 1) - np.arange(_PHASES)[:, None] / _PHASES
    filters = np.sinc(offsets) * np.i0(6 * np.sqrt(1 - (offsets / _REACH) ** 2))
    return np.asarray(filters / filters.sum(1, keepdims=True), FLOAT)


_FILTERS = _interpolators()


class Propagation:
    """A delay line whose length follows a distance. It adds no latency of its own."""

    def __init__(self, rate: int | Fraction, unit_distance: float) -> None:
        """At `unit_distance`, the level is unchanged."""
        self._per_metre = float(rate) / poses.SPEED_OF_SOUND  # samples of delay
        self._unit = unit_distance
        self.kept = math.ceil(FARTHEST * self._per_metre) + 2 * _REACH
        self.past = StepQueue((), FLOAT)
        self.past.put_zeros(self.kept)

    def __call__(self, mono: Array, distance: Array) -> Array:
        distance = np.maximum(np.nan_to_num(distance), poses.NEAREST)
        self.past.put(mono)
        # A shorter delay than the filter's reach would need samples that have not come.
        delay = np.maximum(np.minimum(distance, FARTHEST) * self._per_metre, _REACH)
        places = np.rint((self.kept - delay) * _PHASES).astype(int) + np.arange(len(mono)) * _PHASES
        starts, phases = np.divmod(places, _PHASES)
        windows = sliding_window_view(self.past.peek(len(self.past)), 2 * _REACH)
        arrived = np.einsum("nt,nt->n", windows[starts - _REACH + 1], _FILTERS[phases])
        self.past.take(len(mono))
        return np.asarray(arrived * (self._unit / distance), FLOAT)
