"""Sample-rate conversion between any two rates, with an exact integer phase."""

from __future__ import annotations

from fractions import Fraction
from typing import Annotated

from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import Mismatch, Specs
from hopline.graph.roles import ChangesRate
from hopline.graph.spec import Spec
from hopline.nodes.weights import PreparesForModel
from hopline.program.value import FLOAT
from hopline.sinc import RateChange
from hopline.units import Rate

_MOST_TAPS = 2**24


class Resample(PreparesForModel, ChangesRate):
    """Changes the sample rate, with a windowed sinc that rejects 80 dB. Timing is kept."""

    references = ("like",)
    rate: Rate | None = None
    """The new rate."""
    like: str | None = None
    """Take the rate of this node instead."""
    at_least: Rate | None = None
    """With `like`, the lowest rate to take."""
    quality: Annotated[int, Field(ge=8, le=256)] = 30
    """The look-ahead, in samples at the lower rate. 30 is flat to 85% of the band, 120 to 96%."""
    keep_offset: bool = False
    """Assume that a DC offset continues before and after the signal, so that it makes no click."""

    def __post_init__(self) -> None:
        if [self.rate, self.like, self.for_model].count(None) != 2:
            raise ValueError("give either `rate` or `like`, or else `for_model`")

    def _ratio(self, inputs: Specs) -> Fraction:
        if config := self._model_config(inputs):
            return config.rate / inputs["in"].rate
        rate = self.rate or max(inputs["like"].rate, Fraction(self.at_least or 0))
        return rate / inputs["in"].rate

    def output_specs(self, inputs: Specs) -> Spec:
        spec = inputs["in"]
        if spec.kind == "video":
            raise Mismatch("in", "audio", "video", "Use a `frame_rate` node.")
        if len(spec.shape) > 1 or spec.framing:
            raise Mismatch(
                "in", "audio", str(spec), "Resample before the stft, or after the istft."
            )
        change = self.rate_change(inputs)
        if 2 * change.reach * change.up > _MOST_TAPS:
            raise HoplineError(
                "its filters would hold over 16 million values.\n"
                "Lower its quality, or choose a rate with a simpler ratio to the input's."
            )
        return spec.but(rate=spec.rate * self._ratio(inputs))

    def changes_nothing(self, inputs: Specs) -> bool:
        return self._ratio(inputs) == 1

    def rate_change(self, inputs: Specs) -> RateChange:
        return RateChange(*self._ratio(inputs).as_integer_ratio(), self.quality)

    def state_bytes(self, inputs: Specs) -> int:
        return 2 * self.rate_change(inputs).reach * inputs["in"].channels * FLOAT.itemsize
