"""Two synthetic voices and a room, for the echo canceller's tests."""

import functools

import numpy as np
from scipy.signal import fftconvolve

from hopline.tools.train.calls import delayed
from hopline.tools.train.rooms import simulated_room

from support.programs import ffmpeg

SECONDS = 10
_LINES = {
    "rms": "The ferry leaves the harbour at seven and the crossing takes about three hours so "
    "bring a warm coat and something to read because the cafe on the upper deck is closed until "
    "the summer season starts again in June",
    "slt": "I looked at the figures yesterday evening and most of them seem fine to me although "
    "we should probably ask the workshop why their second shipment was so much heavier than the "
    "first one that came just before the holidays",
}


@functools.cache
def _spoken(name, rate):
    source = f"flite=voice={name}:text='{_LINES[name]}'"
    samples = np.frombuffer(
        ffmpeg("-f", "lavfi", "-i", source, "-ar", rate, "-f", "f32le", "-"), "f"
    )
    return np.resize(samples * np.float32(0.05 / samples.std()), SECONDS * rate)


def far_voice(rate=16000):
    return _spoken("rms", rate)


def near_voice(rate=16000):
    return _spoken("slt", rate)


def echo_of(far, delay=0.08, room=0, rate=16000):
    """As loud as `far`. `delay` is in seconds: one number, or one for each sample."""
    response = simulated_room(np.random.default_rng(room), rate, (0.2, 0.2), (-6, -6))
    echo = fftconvolve(delayed(far, delay * rate), response)[: len(far)]
    return (echo * far.std() / echo.std()).astype("f")
