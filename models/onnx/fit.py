"""What kind of signal an ONNX model gives, once the axes of its input and output are known."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from hopline import Spec
from hopline.models.onnx.axes import Axes
from hopline.units import LOWEST_RATE


class Fit(NamedTuple):
    """How the model takes one form of signal, and what it makes of it."""

    given: Axes
    made: Axes
    spec: Spec
    steps: int
    """The steps that come out for each hop."""
    delay: int
    """In output steps."""
    is_scaled: bool
    """Whether the output is at the model's full scale, as a signal is and a probability is not."""


def fitted(spec: Spec, given: Axes, made: Axes, hop: int, steps: int, delay: int) -> Fit:
    """For a model that turns each `hop` steps of `spec` into `steps`, which come `delay` late."""
    rate, frame = spec.rate * steps / hop, made.sizes("FHW")
    shape = (spec.channels // given.size("C") * made.size("C"), *frame)
    if spec.kind == "video":
        is_picture = "H" in made.letters and len(shape) == 3 and shape[0] == 3
        out = spec.but(rate=rate, shape=shape) if is_picture else Spec("features", rate, shape)
        return Fit(given, made, out, steps, 0, is_picture)
    framing = spec.framing if rate == spec.rate else None
    same_parts = made.size("P") == given.size("P")
    keeps_form = rate == spec.rate and shape[1:] == spec.shape[1:] and same_parts
    if made.size("P") == 2:
        out = Spec("spectrum", rate, shape, "complex64", framing=framing)
    elif keeps_form and spec.dtype == "float32":
        out = spec.but(shape=shape)
    elif not frame and steps > 1 and _is_audio(spec, rate):
        out = Spec("audio", rate, shape)
    else:
        out = Spec("features", rate, shape, framing=framing)
    return Fit(given, made, out, steps, delay, keeps_form or out.kind != "features")


def _is_audio(taken: Spec, rate: Fraction) -> bool:
    """Whether single values at this rate are sound. A score for each frame of a spectrum is not."""
    is_sample_rate = rate >= LOWEST_RATE and rate.denominator == 1
    return is_sample_rate and (taken.kind == "audio" or rate > taken.rate)
