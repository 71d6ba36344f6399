"""Whole recordings in memory, at a chosen rate, for training, scoring and benchmarks."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

import numpy as np

from hopline.graph.spec import Spec
from hopline.media.reader import MediaReader
from hopline.nodes.resample import Resample
from hopline.program.value import Array
from hopline.runtime.resampler import resample_whole


def read_mono(path: Path, rate: int) -> Array:
    channels, own_rate = read_whole(path)
    return resampled(channels.mean(0), own_rate, rate)


def read_channels(path: Path, rate: int) -> Array:
    channels, own_rate = read_whole(path)
    return np.stack([resampled(channel, own_rate, rate) for channel in channels])


def sample_rate(path: Path) -> int:
    with closing(MediaReader(str(path))) as reader:
        return int(reader.decode_sound().rate)


def resampled(signal: Array, rate: int, new_rate: int) -> Array:
    if rate == new_rate or not signal.size:
        return signal
    change = Resample(rate=new_rate, quality=120).rate_change({"in": Spec.audio(rate, 1)})
    return resample_whole(signal[None], change).ravel()


def read_whole(path: Path) -> tuple[Array, int]:
    """(channels, n) at the file's own rate, and that rate."""
    with closing(MediaReader(str(path))) as reader:
        spec = reader.decode_sound()
        blocks = [item.data for item in reader.items()]
    return np.concatenate([np.zeros((spec.channels, 0), np.float32), *blocks], 1), int(spec.rate)
