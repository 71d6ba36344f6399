"""DNSMOS and AECMOS: Microsoft's models of listeners' opinion, from 1 (bad) to 5 (excellent).

Neither needs a clean reference. Their ONNX files come from the `speechmos` package. We do not run
that package's code, because it needs librosa, whose numba would pin the llvmlite that we use.
"""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hopline.backends.onnx_session import open_session
from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.program.value import Array
from hopline.tools.recordings import resampled
from hopline.tools.train.calls import Talk

_RATE = 16000
_DNSMOS_WINDOW = 144_160  # 9.01 s
# The published polynomials that map the network's three outputs to listeners' scores.
_DNSMOS_CALIBRATIONS = {
    "dnsmos_voice": (-0.08397278, 1.22083953, 0.0052439),
    "dnsmos_background": (-0.13166888, 1.60915514, -0.39604546),
    "dnsmos_overall": (-0.06766283, 1.11546468, 0.04602535),
}
AECMOS_SECONDS = 20  # the longest that it was trained for
_AECMOS_WINDOW, _AECMOS_HOP, _AECMOS_BANDS = 513, 256, 160
_MARKER_FRAMES = 20


@functools.cache
def _session(file: str) -> Any:
    require_extra("eval", "scoring by DNSMOS or AECMOS", "speechmos")
    return open_session(resources.files("speechmos").joinpath(file).read_bytes())


def _as_played(signal: Array, rate: int) -> Array:
    """At the models' rate, and clipped as a sound card would clip it."""
    if not signal.size:
        raise HoplineError("there is no sound to score.\nGive a recording of speech.")
    return resampled(signal.astype(np.float32), rate, _RATE).clip(-1, 1)


def dnsmos(signal: Array, rate: int) -> dict[str, float]:
    """The quality of the voice, of the background and of the whole (ITU-T P.835), for mono speech.

    These are means over windows of 9 s, one second apart. A shorter signal is repeated.
    """
    signal = _as_played(signal, rate)
    while len(signal) < _DNSMOS_WINDOW:
        signal = np.tile(signal, 2)
    session = _session("dnsmos_models/sig_bak_ovr.onnx")
    # Microsoft's own script counts whole seconds, and so may leave out the last window.
    count = max(len(signal) // _RATE - 9, 1)
    windows = sliding_window_view(signal, _DNSMOS_WINDOW)[::_RATE][:count]
    raw = np.concatenate([session.run(None, {"input_1": window[None]})[0] for window in windows])
    return {
        name: float(np.polyval(polynomial, column).mean())
        for (name, polynomial), column in zip(_DNSMOS_CALIBRATIONS.items(), raw.T, strict=True)
    }


def aecmos(far: Array, near: Array, heard: Array, rate: int, talk: Talk) -> dict[str, float]:
    """How free `heard` is of echo, and of other damage, such as to the near voice.

    `far` went to the loudspeaker and `near` came from the microphone. All three are mono, and
    their common length counts, up to `AECMOS_SECONDS`.
    """
    length = min(len(far), len(near), len(heard), AECMOS_SECONDS * rate)
    # The model is told which of the signals hold speech by frames that follow each spectrogram.
    signals = ((far, talk != "near"), (near, talk != "far"), (heard, True))
    features = []
    for signal, has_speech in signals:
        marker = np.zeros((2 * _MARKER_FRAMES, _AECMOS_BANDS))
        marker[:_MARKER_FRAMES] = has_speech
        features.append(np.concatenate([_log_mel(_as_played(signal[:length], rate)), marker]))
    session = _session("aecmos_models/Run_1663915512_Stage_0.onnx")
    inputs = {
        session.get_inputs()[0].name: np.array([features], np.float32),
        "h0": np.zeros((4, 1, 64), np.float32),
    }
    echo, other = session.run(None, inputs)[0]
    return {"aecmos_echo": float(echo), "aecmos_other": float(other)}


def _log_mel(signal: Array) -> Array:
    """(frames, bands), scaled from -1 at 80 dB under the loudest value to 1 at that value."""
    from hopline.models.spectral import mel_filters

    padded = np.pad(signal, _AECMOS_WINDOW // 2)
    frames = sliding_window_view(padded, _AECMOS_WINDOW)[::_AECMOS_HOP]
    power = abs(np.fft.rfft(frames * np.hanning(_AECMOS_WINDOW + 1)[:-1])) ** 2
    filters = mel_filters(_RATE, _AECMOS_WINDOW, _AECMOS_BANDS, 0, _RATE / 2).numpy()
    decibels = 10 * np.log10(np.maximum(power @ filters.T, 1e-10))
    return np.asarray(np.maximum(decibels - decibels.max(), -80) / 40 + 1)
