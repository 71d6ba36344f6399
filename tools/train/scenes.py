"""Small clips for a video denoiser to learn from, with the events that footage has too few of."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.program.value import Array
from hopline.tools.train.camera import Camera, as_i420
from hopline.tools.train.footage import Footage

SIDE, FRAMES = 96, 20
_SOURCE_SIDE = 128
_SCENES_FOR_A_RUN, _MOST_SCENES = 8, 1600  # those take 900 MB


def _with_pattern(frame: Tensor, rng: np.random.Generator) -> Tensor:
    """Sharp marks or a fine grain, as of print or cloth. Compressed footage has few left."""
    hertz = np.hypot(np.fft.fftfreq(_SOURCE_SIDE)[:, None], np.fft.rfftfreq(_SOURCE_SIDE))

    def field(steepness: float) -> Array:
        spectrum = np.fft.rfft2(rng.standard_normal((_SOURCE_SIDE, _SOURCE_SIDE)))
        made = np.fft.irfft2(spectrum / (hertz + 0.02) ** steepness)
        return np.asarray((made - made.mean()) / made.std())

    is_marks = rng.random() < 0.5
    pattern = np.sign(field(rng.uniform(1.5, 3))) if is_marks else field(rng.uniform(0.7, 2)) / 2
    pattern *= (field(4) < rng.uniform(-0.5, 2.5)) * rng.uniform(0.02, 0.15)
    colour = np.array([1, *rng.normal(0, 0.25, 2)])[:, None, None]
    return (frame + torch.from_numpy(pattern * colour).float()).clamp(0, 1)


def _filmed(footage: Footage, rng: np.random.Generator) -> Tensor:
    """(frames, 3, side, side). Some are as from a camera in the hand, which shakes and turns."""
    clip = torch.from_numpy(footage.clip(rng, FRAMES, _SOURCE_SIDE, pans=False))
    if rng.random() < 0.3:
        frame, (down, right) = _with_pattern(clip[0], rng), rng.normal(0, 0.6, 2).round()
        shifts = [(int(down * n), int(right * n)) for n in range(FRAMES)]
        clip = torch.stack([frame.roll(shift, (1, 2)) for shift in shifts])
    if rng.random() < 0.55:
        margin = (_SOURCE_SIDE - SIDE) // 2
        return clip[..., margin:-margin, margin:-margin]
    pace = np.exp(rng.uniform(-2.5, 1.2)) * 2 / _SOURCE_SIDE
    speeds = rng.normal(0, pace, (2, 3)) + rng.normal(0, pace / 4, (FRAMES, 2, 3)).cumsum(0)
    path = (speeds * (0.25, 0.25, 1)).cumsum(0)
    views = np.eye(2, 3) * rng.uniform(0.6, 0.85) + path - path.mean(0)
    grid = F.affine_grid(torch.from_numpy(views).float(), [FRAMES, 3, SIDE, SIDE], False)
    return F.grid_sample(clip, grid, "bicubic", "reflection", False)


def _with_passer_by(scene: Tensor, footage: Footage, rng: np.random.Generator) -> Tensor:
    """An oval swings across it, as a hand does. It may be faint, which is when trails are left."""
    times = np.arange(FRAMES)[:, None]
    swing = rng.uniform(0, 50, 2) * np.sin(times * rng.uniform(0.05, 0.5) + rng.uniform(0, 7, 2))
    places = (SIDE / 2 + swing).round().astype(int)
    skin = torch.from_numpy(footage.clip(rng, 1, SIDE, pans=False))[0]
    if rng.random() < 0.4:
        skin = scene[0].mean((1, 2), keepdim=True) + (skin - 0.5) * rng.uniform(0.1, 0.4)
    radii, axis = rng.uniform(4, 40, 2), torch.arange(SIDE)
    frames = []
    for frame, (y, x) in zip(scene, places.tolist(), strict=True):
        distance = torch.hypot((axis[:, None] - y) / radii[0], (axis - x) / radii[1])
        cover = ((1 - distance) * radii.min() * 0.7).clamp(0, 1)
        frames.append(frame.lerp(skin.roll((y, x), (1, 2)), cover))
    return torch.stack(frames)


def _scene(footage: Footage, rng: np.random.Generator) -> Array:
    scene = _filmed(footage, rng).clone()
    if rng.random() < 0.3:
        scene = _with_passer_by(scene, footage, rng)
    if rng.random() < 0.1:  # a cut
        at = int(rng.integers(2, 10))
        scene[at:] = _filmed(footage, rng)[at:]
    if rng.random() < 0.15:  # the exposure hunts, or a lamp flickers
        gains = np.exp(rng.normal(0, rng.uniform(0, 0.025), (FRAMES, 1, 1)).cumsum(0))
        scene[:, 0] *= torch.from_numpy(gains).float()
    if rng.random() < 0.25:  # a dim room
        scene[:, 0] = 0.06 + (scene[:, 0] - 0.06) * rng.uniform(0.25, 0.8)
    return as_i420(scene[:, :1], F.avg_pool2d(scene[:, 1:], 2))


def _add_caption(clip: Array, rng: np.random.Generator) -> None:
    """Sharp strokes that stay where they are, in any of the planes. They are not noise."""
    half = SIDE // 2
    strokes = (rng.random((half, half)) < rng.uniform(0.05, 0.4)).repeat(rng.integers(1, 12), 0)
    top = int(rng.integers(half - 4))
    strokes = strokes[:half] & (abs(np.arange(half)[:, None] - top) < rng.integers(2, 10))
    if rng.random() < 0.6:
        clip[:, :SIDE][:, strokes.repeat(2, 0).repeat(2, 1)] = rng.integers(256)
    for start in (SIDE, SIDE * 5 // 4):
        if rng.random() < 0.6:
            clip[:, start : start + SIDE // 4][:, strokes.reshape(-1, SIDE)] = rng.integers(60, 196)


class Scenes:
    """Each scene is made when it is first drawn, and then kept, since making it is slow."""

    def __init__(self, runs: Sequence[Array]) -> None:
        footage, self._count = Footage(runs), min(_SCENES_FOR_A_RUN * len(runs), _MOST_SCENES)

        @functools.cache
        def clean(index: int) -> Array:
            return _scene(footage, np.random.default_rng(index))

        @functools.cache
        def compressed(index: int) -> Array:
            return Camera.random(np.random.default_rng((index, 1)), True).record(
                clean(index), index
            )

        self._clean, self._compressed = clean, compressed

    def pair(self, rng: np.random.Generator, frames: int) -> tuple[Array, Array]:
        """A clean clip and a noisy one, as bytes of I420.

        A scene plays to and fro for as long as is wanted. A compressed one plays only once.
        """
        index = int(rng.integers(self._count))
        if rng.random() < 0.35:
            clean, noisy = (
                clips(index)[:frames].copy() for clips in (self._clean, self._compressed)
            )
        else:
            clean = self._clean(index)[
                abs((np.arange(frames) + FRAMES - 1) % (2 * FRAMES - 2) - FRAMES + 1)
            ]
            camera = Camera.random(rng, False)
            if rng.random() < 0.2:
                _add_caption(clean, rng)
                camera = camera._replace(level=0) if rng.random() < 0.4 else camera
            noisy = camera.record(clean, int(rng.integers(2**62)))
        # A black bar or a blown-out window says nothing of the noise.
        if rng.random() < 0.06:
            rows, level = int(rng.integers(2, 12)) * 4, rng.choice([0, 16, 235, 255])
            for clip in (clean, noisy):
                clip[:, :rows] = level
                for plane in (SIDE, SIDE * 5 // 4):
                    clip[:, plane : plane + rows // 4] = 128
        return clean, noisy
