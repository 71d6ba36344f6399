"""The nodes that place a sound: its poses, its distance, and a head's responses."""

from __future__ import annotations

import functools
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import HostNode, Live, Mismatch, RelativePath, Specs, require
from hopline.graph.spec import Spec
from hopline.models import poses
from hopline.models.spatial.sofa import HeadResponses, direction_of
from hopline.models.spatial.trajectory import Trajectory, pose_at, turned
from hopline.nodes.spatial.propagation import Propagation, distance_of
from hopline.program.value import FLOAT, Array
from hopline.units import unit

_BLOCK_SECONDS = Fraction(1, 400)
Degrees = Annotated[float, Field(ge=-36000, le=36000), unit("°")]


def _version(path: Path) -> tuple[int, ...]:
    """Changes with the file. A copy over it may keep its mtime, but never its ctime."""
    if not path.exists():
        return ()
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


@functools.lru_cache(8)
def _trajectory(path: Path, _version: object) -> Trajectory:
    return Trajectory.read(path)


@functools.lru_cache(4)
def _heads(path: Path, rate: int, _version: object) -> HeadResponses:
    return HeadResponses.read(path, rate)


def require_poses(inputs: Specs) -> None:
    """Port `in` must be mono, and port `pose` must have a pose for each of its steps."""
    signal, pose = inputs["in"], inputs["pose"]
    if signal.channels > 1:
        fix = "Add before it:  mono: {type: downmix}"
        raise Mismatch("in", "one channel", str(signal.channels), fix)
    if (pose.shape, pose.rate) != ((poses.POSE_VALUES,), signal.rate):
        fix = "Connect a `pose` node that reads the same node as its port `in`."
        raise Mismatch("pose", "a pose for each step", str(pose), fix)


class Pose(HostNode):
    """Where a source and a listener are, at each step of the input, which serves only as a clock.

    Without a trajectory, the listener is at the origin. Azimuth and yaw turn to the left.
    """

    trajectory: RelativePath | None = None
    """A CSV or JSON file of poses. It takes the place of azimuth, elevation, distance and orbit."""
    azimuth: Live[Degrees] = 0.0
    """The source's direction in degrees: 0 is ahead, and 90 to the left."""
    elevation: Live[Annotated[float, Field(ge=-90, le=90), unit("°")]] = 0.0
    """The source's degrees above the horizon."""
    distance: Live[Annotated[float, Field(ge=0.1, le=1000), unit("m")]] = 1.0
    """The source's distance in metres."""
    orbit: Annotated[float, Field(ge=-3600, le=3600)] = 0.0
    """Degrees a second by which the source circles the listener."""
    yaw: Live[Degrees] = 0.0
    """Degrees by which the listener's head is turned further, as a head tracker gives them."""

    def output_specs(self, inputs: Specs) -> Spec:
        if self.trajectory:
            _trajectory(self.trajectory, _version(self.trajectory))
        return Spec("features", inputs["in"].rate, (poses.POSE_VALUES,))

    def open(self, inputs: Specs) -> None:
        self._path = self.trajectory and _trajectory(self.trajectory, _version(self.trajectory))
        self._rate, self._position = float(inputs["in"].rate), 0

    def process(self, *chunks: Array) -> Array:
        count = chunks[0].shape[-1]
        seconds = (self._position + np.arange(count)) / self._rate
        self._position += count
        if self._path:
            pose = self._path.at(seconds)
        else:
            azimuth = self.live("azimuth", count) + self.orbit * seconds
            toward = direction_of(azimuth, self.live("elevation", count))
            pose = pose_at(toward * self.live("distance", count))
        if (yaw := self.live("yaw", count)).any():
            pose[10:] = turned(pose[10:], 2, yaw)  # the listener's quaternion, about the z axis
        return pose.astype(FLOAT)

    def save(self) -> dict[str, Any]:
        return {"_position": self._position}


class Distance(HostNode):
    """Delays and softens a mono sound by its distance, with the Doppler shift of any motion.

    At one metre the level is unchanged. The delay is part of the sound, and adds no latency.
    """

    input_ports = ("in", "pose")

    def output_specs(self, inputs: Specs) -> Spec:
        require_poses(inputs)
        return require(inputs, "in", "audio")

    def open(self, inputs: Specs) -> None:
        self._travel = Propagation(inputs["in"].rate, 1.0)

    def process(self, *chunks: Array) -> Array:
        return self._travel(chunks[0][0], distance_of(chunks[1]))[None]

    def save(self) -> dict[str, Any]:
        return {"past": self._travel.past.peek(self._travel.kept)}

    def restore(self, saved: dict[str, Any]) -> None:
        self._travel.past.take()
        self._travel.past.put(saved["past"])


class Hrtf(Distance):
    """Turns mono into the sound at two ears, by convolution with the responses in a SOFA file.

    A measured direction gives exactly its own response, and others a blend of their neighbours'.
    In motion the response changes every 2.5 ms, with a crossfade.
    """

    sofa: RelativePath | None = None
    """The SOFA file. Its responses are brought to the signal's rate."""
    distance: bool = True
    """Delay the sound by its distance, and scale it against the distance that was measured."""

    def _read(self, inputs: Specs) -> HeadResponses:
        if not self.sofa:
            raise HoplineError("it needs head-related responses.\nAdd the setting sofa=FILE.sofa")
        return _heads(self.sofa, int(inputs["in"].rate), _version(self.sofa))

    def output_specs(self, inputs: Specs) -> Spec:
        spec = super().output_specs(inputs)
        self._read(inputs)  # so that a bad file is reported before the stream starts
        return spec.but(shape=(2,))

    def hop_steps(self, inputs: Specs) -> int:
        return int(inputs["in"].rate * _BLOCK_SECONDS)

    def open(self, inputs: Specs) -> None:
        self._heads, self._block = self._read(inputs), self.hop_steps(inputs)
        self._travel = Propagation(inputs["in"].rate, self._heads.radius)
        # The input for overlap-save: a power of two that holds a block and a response.
        self._recent = np.zeros(2 ** (self._heads.taps + self._block - 2).bit_length())
        self._fade = np.arange(1, self._block + 1) / self._block
        self._aim(np.zeros(3))  # no direction yet

    def _aim(self, direction: Array) -> None:
        self._direction = direction
        self._filter = np.fft.rfft(self._heads.toward(direction), len(self._recent))

    def process(self, *chunks: Array) -> Array:
        mono = super().process(*chunks)[0] if self.distance else chunks[0][0]
        ears = np.empty((2, len(mono)), FLOAT)
        starts = range(0, len(mono), self._block)
        lasts = np.minimum(np.array(starts) + self._block, len(mono)) - 1
        directions = np.nan_to_num(poses.relative(chunks[1][:, lasts].astype(float))[0]).T
        for start, direction in zip(starts, directions, strict=True):
            block = mono[start : start + self._block]
            self._recent = np.append(self._recent[len(block) :], block)
            # In motion, we filter with the old response and the new, and fade between them.
            filters = [self._filter] if self._direction.any() else []
            if (direction != self._direction).any() or not filters:
                self._aim(direction)
                filters.append(self._filter)
            heard = np.fft.irfft(np.fft.rfft(self._recent) * filters)[..., -len(block) :]
            fade = self._fade[: len(block)]
            ears[:, start : start + len(block)] = heard[0] + (heard[-1] - heard[0]) * fade
        return ears

    def save(self) -> dict[str, Any]:
        return super().save() | {"recent": self._recent, "direction": self._direction}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._recent = saved["recent"]
        self._aim(saved["direction"])
