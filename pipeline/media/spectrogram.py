"""A signal as a picture: time runs to the right, and frequency up."""

from __future__ import annotations

import io

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from hopline.errors import HoplineError
from hopline.graph.spec import Spec
from hopline.media.output_file import OutputFile
from hopline.media.timeline import Timed
from hopline.program.value import Array

RANGE_DB = 70
_COLOURS = np.array([(6, 6, 20), (60, 20, 110), (180, 50, 110), (250, 140, 60), (255, 250, 200)])
_WINDOW, _HOP = 512, 256  # of audio
_MOST_COLUMNS, _MOST_ROWS, _LEAST_HEIGHT = 4096, 8192, 128
_DARK_SHARE = 0.1  # of the highest value: see `SpectrogramWriter._levels`


def coloured(levels: Array) -> Array:
    """RGB for levels from 0, which is dark, to 1."""
    stops = np.linspace(0, 1, len(_COLOURS))
    return np.stack([np.interp(levels, stops, part) for part in _COLOURS.T], -1)


class SpectrogramWriter:
    """Writes audio, a spectrum or features as a PNG, with the first channel on top.

    Each frame is a column. When there are too many, neighbours are averaged, so that a signal of
    any length takes the same memory.
    """

    def __init__(self, target: str, spec: Spec, force: bool) -> None:
        self._spec = spec
        rows = spec.channels * (_WINDOW // 2 + 1) if spec.kind == "audio" else np.prod(spec.shape)
        if spec.kind not in ("audio", "spectrum", "features") or rows > _MOST_ROWS:
            raise HoplineError(f"{target} cannot show {spec.form}.\nName a .npy file.")
        self.file = OutputFile(target, force)
        self._sums = np.zeros((_MOST_COLUMNS, int(rows)), np.float32)
        self._frames, self._frames_per_column = 0, 1
        self._unframed = np.zeros((spec.channels, _WINDOW - _HOP), np.float32)

    def write(self, item: Timed) -> None:
        steps = self._spectrum_of(item.data) if self._spec.kind == "audio" else item.data
        values = abs(steps) if np.iscomplexobj(steps) else steps
        upright = values.reshape(len(values), len(self._sums.T) // len(values), -1)[:, ::-1]
        for frame in np.concatenate(upright).T:
            if self._frames == _MOST_COLUMNS * self._frames_per_column:
                self._halve()
            self._sums[self._frames // self._frames_per_column] += frame
            self._frames += 1

    def _spectrum_of(self, samples: Array) -> Array:
        """Of the frames that these samples complete, as (channels, bins, frames)."""
        samples = np.concatenate([self._unframed, samples], -1)
        count = (samples.shape[-1] - _WINDOW) // _HOP + 1
        self._unframed = samples[:, count * _HOP :]
        if not count:
            return np.zeros((len(samples), _WINDOW // 2 + 1, 0))
        frames = sliding_window_view(samples, _WINDOW, -1)[:, ::_HOP]
        return np.fft.rfft(frames * np.hanning(_WINDOW)).swapaxes(1, 2)

    def _halve(self) -> None:
        half = _MOST_COLUMNS // 2
        self._sums[:half] = self._sums[::2] + self._sums[1::2]
        self._sums[half:] = 0
        self._frames_per_column *= 2

    def _levels(self) -> Array:
        """(rows, columns), from 0 to 1.

        Features may be logarithms or probabilities, which are shown as they are. Or they may be
        magnitudes, which would then be nearly all dark, and so are shown in decibels.
        """
        starts = np.arange(0, max(self._frames, 1), self._frames_per_column)
        counts = (self._frames - starts).clip(1, self._frames_per_column)
        means = np.nan_to_num(self._sums[: len(starts)].T / counts)
        low, high = means.min(), means.max()
        is_peaked = len(means) > self._spec.channels and np.median(means) < _DARK_SHARE * high
        if high > 0 and low >= 0 and (self._spec.kind != "features" or is_peaked):
            return np.asarray(1 + 20 * np.log10(means / high + 1e-12) / RANGE_DB)
        return np.asarray((means - low) / (high - low or 1))

    def finish(self) -> None:
        levels = self._levels()
        pixels = coloured(levels.repeat(max(_LEAST_HEIGHT // len(levels), 1), 0))
        Image.fromarray(pixels.astype(np.uint8)).save(content := io.BytesIO(), "png")
        self.file.write(content.getvalue())

    def discard(self) -> None:
        self.file.discard()
