"""How soon `speak` gives its first sound, beside ONNX Runtime, which gives a sentence at once."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

import hopline
from hopline.backends.onnx_session import open_session
from hopline.errors import RunError
from hopline.models.voice.config import model_file, read_config
from hopline.models.voice.phonemes import pronounce
from hopline.nodes.voice.compiled import phrase_inputs
from hopline.program.value import Array
from hopline.tools.bench import Rows

VOICES = ("en_US-ljspeech-medium", "en_GB-cori-high")
SENTENCE = (
    "The old ferry left the harbour at dawn and reached the northern island "
    "shortly before the evening meal."
)
_ROUNDS, _TOLERANCE = 5, 1e-3

Timed = tuple[float, float, Array]
"""The seconds until the first sound and until the last, and the sound."""


def _onnx_runtime(voice: str) -> Callable[[], Timed]:
    """The file as it is published. It is spared the phonemiser, which our times include."""
    config, session = read_config(voice), open_session(str(model_file(voice)))
    inputs = phrase_inputs(pronounce(SENTENCE, config).ids)
    inputs["scales"] = np.array([0, config.length_scale, 0], np.float32)

    def speak() -> Timed:
        began = time.perf_counter()
        sound = session.run(None, inputs)[0]
        seconds = time.perf_counter() - began
        return seconds, seconds, sound.ravel()

    return speak


def _spoken(stream: hopline.Stream) -> Timed:
    began, pieces, times = time.perf_counter(), [], []
    for piece in stream.say(SENTENCE):
        times.append(time.perf_counter() - began)
        pieces.append(piece["speech"])
    return times[0], times[-1], np.concatenate(pieces)


def compared(voice: str, rounds: int = _ROUNDS) -> dict[str, object]:
    """Both have one thread and no noise, and take turns. The first round is not timed."""
    theirs = _onnx_runtime(voice)
    with hopline.load("speak", voice=voice, noise_scale=0, noise_w=0).open(threads=1) as stream:
        found, wanted, rate = _spoken(stream)[2], theirs()[2], stream.rate
        error = abs(found - wanted).max() / abs(wanted).max() if len(found) == len(wanted) else 1
        if not error <= _TOLERANCE:
            raise RunError(f"{voice} differs by {error:.1g} of its peak, so times mean nothing.")
        times = [(*_spoken(stream)[:2], theirs()[0]) for _ in range(rounds)]
    first, last, whole = np.median(times, 0).tolist()
    return {
        "case": voice,
        "speech, s": len(found) / rate,
        "first sound, ms": 1000 * first,
        "last sound, ms": 1000 * last,
        "ONNX Runtime, ms": 1000 * whole,
        "× sooner": whole / first,
        "difference": f"{error:.0e}",
    }


def run() -> Rows:
    return [compared(voice) for voice in VOICES]
