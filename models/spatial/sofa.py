"""Head-related impulse responses from a SOFA file, for any direction."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hopline.errors import HoplineError

_NEIGHBOURS = 4
_MOST_VALUES, _LONGEST = 2**27, 2**17
_SPARE_TAPS = 64  # for a response to move into, when it is shifted to its neighbours' onset


def direction_of(azimuth: Any, elevation: Any) -> np.ndarray:
    """Unit vectors, on the first axis, from degrees. Azimuth 90 is to the left."""
    turn, lift = np.broadcast_arrays(np.radians(azimuth), np.radians(elevation))
    return np.stack([np.cos(turn) * np.cos(lift), np.sin(turn) * np.cos(lift), np.sin(lift)])


def _cartesian(positions: Any, kind: Any) -> np.ndarray:
    rows = np.asarray(positions, float).reshape(-1, 3)
    if "spherical" not in str(kind).lower():
        return rows
    return np.asarray((direction_of(rows[:, 0], rows[:, 1]) * rows[:, 2]).T)


def _seen_by_listener(file: Any) -> np.ndarray:
    """Each source's place relative to the head. Some sets move the source, others turn the head."""

    def read(name: str, default: tuple[float, ...], typed_by: str = "") -> np.ndarray:
        if name not in file:
            return np.array([default])
        return _cartesian(file[name], file[typed_by or name].attrs.get("Type", ""))

    offset = read("SourcePosition", (1, 0, 0)) - read("ListenerPosition", (0, 0, 0))
    ahead, up = read("ListenerView", (1, 0, 0)), read("ListenerUp", (0, 0, 1), "ListenerView")
    is_unusable = np.linalg.norm(np.cross(up, ahead), axis=1, keepdims=True) < 1e-6
    left = np.cross(np.where(is_unusable, (0, 0, 1), up), ahead)
    axes = (ahead, left, np.cross(ahead, left))
    parts = [(offset * axis).sum(1) / np.linalg.norm(axis, axis=1) for axis in axes]
    return np.stack(np.broadcast_arrays(*parts), 1)


def _shifted(responses: np.ndarray, samples: np.ndarray, size: int) -> np.ndarray:
    """Each delayed by its number of samples, which may be a fraction."""
    slopes = np.exp(-2j * np.pi * np.fft.rfftfreq(size) * samples[..., None])
    return np.fft.irfft(np.fft.rfft(responses, size) * slopes, size)


def _at_rate(responses: np.ndarray, rate: float, new_rate: int) -> np.ndarray:
    """The same filter, so the same gain at each frequency that both rates hold."""
    if rate == new_rate:
        return responses
    unit = round(rate) // math.gcd(round(rate), new_rate)
    # With room to ring, and in a length that is a whole number of samples at both rates.
    size = math.ceil(2 * responses.shape[-1] / unit) * unit
    moved = np.fft.irfft(np.fft.rfft(responses, size), round(size * new_rate / rate))
    return moved[..., : math.ceil(responses.shape[-1] * new_rate / rate)]


def _onsets(responses: np.ndarray) -> np.ndarray:
    """Where each response's energy first builds up, to a fraction of a sample."""
    energy = np.square(responses[..., :4096]).cumsum(-1)
    goal = 0.1 * energy[..., -1:]
    share = (goal - energy) / (np.diff(energy, append=energy[..., -1:]) + 1e-30)
    return np.asarray(share.clip(0, 1).sum(-1))


@dataclass(frozen=True)
class HeadResponses:
    """The impulse responses at two ears, measured from directions all at one distance."""

    directions: np.ndarray  # (count, 3), unit vectors
    responses: np.ndarray  # (count, 2, taps), left ear first
    onsets: np.ndarray  # (count, 2)
    radius: float  # in metres

    @staticmethod
    def read(path: Path, rate: int) -> HeadResponses:
        """Of a set measured at several distances, the one with most directions is taken."""
        import h5py

        try:
            with h5py.File(path) as file:
                shape = file["Data.IR"].shape
                if len(shape) != 3 or shape[1] != 2:
                    raise ValueError(f"its responses have shape {shape}, not one for each ear")
                if math.prod(shape) > _MOST_VALUES or shape[2] > _LONGEST:
                    raise ValueError(f"its responses, of shape {shape}, are too large")
                responses, own_rate = file["Data.IR"][:], float(file["Data.SamplingRate"][0])
                delays = np.broadcast_to(file.get("Data.Delay", 0), shape[:2])
                places = np.broadcast_to(_seen_by_listener(file), (shape[0], 3))
        except (OSError, KeyError, ValueError) as error:
            problem = "does not exist" if not path.exists() else f"cannot be read: {error}"
            raise HoplineError(
                f"{path} {problem}.\nGive a SOFA file of impulse responses for two ears."
            ) from error
        if delays.any():
            responses = _shifted(responses, delays, shape[2] + 2 * math.ceil(delays.max() / 2 + 8))
        distances = np.linalg.norm(places, axis=1)
        radii, counts = np.unique(distances.round(2), return_counts=True)
        shell = np.flatnonzero(abs(distances - radii[counts.argmax()]) < 0.03 * distances + 0.006)
        directions = places[shell] / np.maximum(distances[shell, None], 1e-9)
        # Sets often repeat the poles. Adding zero turns -0 into 0, so that the two count as one.
        _, firsts = np.unique(directions.round(5) + 0.0, axis=0, return_index=True)
        distinct = np.sort(firsts)
        responses = _at_rate(responses[shell[distinct]], own_rate, rate)
        radius = float(np.median(distances[shell]))
        return HeadResponses(directions[distinct], responses, _onsets(responses), radius)

    def only(self, kept: np.ndarray) -> HeadResponses:
        return HeadResponses(
            self.directions[kept], self.responses[kept], self.onsets[kept], self.radius
        )

    @property
    def taps(self) -> int:
        """The length of what `toward` gives. It is even, for the real FFT."""
        return 2 * math.ceil(int(self.responses.shape[-1]) / 2) + _SPARE_TAPS

    def toward(self, direction: np.ndarray) -> np.ndarray:
        """(2, taps): the measured pair where there is one, and between them a smooth blend.

        Neighbours are first moved to one onset, so that their sum is not a comb filter.
        """
        gaps = np.linalg.norm(self.directions - direction, axis=1)
        order = np.argsort(gaps)
        near = order[:_NEIGHBOURS]
        # A weight reaches zero just as another direction takes its place, so nothing jumps.
        reach = gaps[order[_NEIGHBOURS]] if len(order) > _NEIGHBOURS else 3.0
        weights = np.square((reach - gaps[near] + 1e-9) / (gaps[near] + 1e-9))
        weights /= weights.sum()
        shifts = weights @ self.onsets[near] - self.onsets[near]
        return np.tensordot(weights, _shifted(self.responses[near], shifts, self.taps), 1)
