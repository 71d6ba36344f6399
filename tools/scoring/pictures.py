"""A clip's luma, measured against the clean one. Clips are bytes of (n, planes, height, width)."""

from __future__ import annotations

import numpy as np

from hopline.program.value import Array

_MOVED, _STILL = 15, 1  # changes of a clean pixel, of 255


def _errors(clean: Array, seen: Array) -> Array:
    return np.subtract(seen[:, 0], clean[:, 0], dtype=np.float32)


def _decibels(squared_error: Array) -> Array:
    return np.asarray(10 * np.log10(255**2 / np.maximum(squared_error, 1e-3)))


def psnr(clean: Array, seen: Array) -> float:
    """The mean over frames."""
    return float(_decibels(np.square(_errors(clean, seen)).mean((1, 2))).mean())


def ssim(clean: Array, seen: Array) -> float:
    """Structural similarity on every fifth frame, with windows of 8 × 8 that overlap by half."""

    def local(x: Array) -> Array:
        squares = x.reshape(len(x), x.shape[1] // 4, 4, -1, 4).mean((2, 4))
        rows = squares[:, :-1] + squares[:, 1:]
        return np.asarray((rows[..., :-1] + rows[..., 1:]) / 4)

    a, b = (clip[::5, 0].astype(np.float32) - 128 for clip in (clean, seen))
    mean_a, mean_b = local(a), local(b)
    variances = local(a * a + b * b) - mean_a**2 - mean_b**2
    structure = (2 * (local(a * b) - mean_a * mean_b) + 7.65**2) / (variances + 7.65**2)
    mean_a, mean_b = mean_a + 128, mean_b + 128
    brightness = (2 * mean_a * mean_b + 2.55**2) / (mean_a**2 + mean_b**2 + 2.55**2)
    return float((structure * brightness).mean())


def in_time(clean: Array, seen: Array) -> dict[str, float]:
    """`luma_flicker` is how much still pixels change from frame to frame, as an RMS of 255.

    `psnr_behind` is that of the pixels that something has just moved over, where a trail would be.
    A clip that has no such pixels lacks the score.
    """
    errors, scores = _errors(clean, seen), {}
    if (is_still := abs(_errors(clean[:-1], clean[1:])) <= _STILL).any():
        scores["luma_flicker"] = float(np.sqrt(np.square(np.diff(errors, axis=0)[is_still]).mean()))
    if (has_moved := abs(_errors(clean[:-2], clean[2:])) >= _MOVED).any():
        scores["psnr_behind"] = float(_decibels(np.square(errors[2:][has_moved]).mean()))
    return scores
