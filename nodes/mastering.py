"""Tone and level, as a finished recording wants them. All channels share each gain."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from hopline.errors import HoplineError
from hopline.graph.node import Live, Node, Specs, require
from hopline.graph.roles import LimitsPeaks, Normaliser, OnFiles
from hopline.graph.spec import Spec
from hopline.nodes.base import BuiltIn
from hopline.nodes.levels import Gain
from hopline.units import IN_DECIBELS, IN_HERTZ, Duration, unit

Hertz = Annotated[float, Field(ge=5), IN_HERTZ]

# Those of BS.1770 for 5.1. In larger layouts FFmpeg's meter takes all of these as surrounds.
_SURROUNDS = ("SL", "SR", "BL", "BR", "BC", "SDL", "SDR", "TBL", "TBC", "TBR")
_SPEAKER_WEIGHTS = dict.fromkeys(_SURROUNDS, 1.41) | {"LFE": 0, "LFE2": 0}
_USUAL_SPEAKERS = {  # how players take channels that have no names
    5: ("FL", "FR", "FC", "BL", "BR"),
    6: ("FL", "FR", "FC", "LFE", "BL", "BR"),
    8: ("FL", "FR", "FC", "LFE", "BL", "BR", "SL", "SR"),
}


class _OnAudio(BuiltIn):
    """A node that takes audio, and gives it in the same form."""

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "audio")

    def _control(self, parameter: str) -> Callable[..., Any]:
        return lambda like: self.live(parameter, like)


class Highpass(_OnAudio):
    """A Butterworth filter that takes off rumble."""

    hz: Hertz = 80.0
    """The frequency at which it is 3 dB down."""
    order: Literal[2, 4, 6, 8] = 2
    """Each order steepens it by 6 dB an octave."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = super().output_specs(inputs)
        if self.hz >= spec.rate / 2:
            raise HoplineError(f"it would pass nothing.\nKeep hz under {spec.rate / 2}.")
        return spec

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.dynamics import Filter, Section

        angles = (math.pi * (2 * pair + 1) / (2 * self.order) for pair in range(self.order // 2))
        sections = [Section("highpass", self.hz, 0.5 / math.cos(angle)) for angle in angles]
        return Filter(sections, float(inputs["in"].rate))


@dataclass(frozen=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Band:
    hz: Hertz
    db: Annotated[float, Field(ge=-40, le=24), IN_DECIBELS]
    q: Annotated[float, Field(ge=0.1, le=30)] = 0.707
    shape: Literal["peak", "low_shelf", "high_shelf"] = "peak"


class Eq(_OnAudio):
    """A parametric equaliser. A peak or high shelf above half the sample rate is left out."""

    bands: Annotated[tuple[Band, ...], Field(max_length=32)]
    """Each is `{hz: 3000, db: 2, q: 0.707, shape: peak}`. Shapes: peak, low_shelf, high_shelf."""

    def _within(self, inputs: Specs) -> list[Band]:
        top = inputs["in"].rate * 0.499
        if any(band.hz >= top and band.shape == "low_shelf" for band in self.bands):
            raise HoplineError("a low shelf lies above the signal.\nUse a `gain` node.")
        return [band for band in self.bands if band.hz < top and band.db]

    def changes_nothing(self, inputs: Specs) -> bool:
        return not self._within(inputs)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.dynamics import Filter, Section

        sections = [Section(band.shape, band.hz, band.q, band.db) for band in self._within(inputs)]
        return Filter(sections, float(inputs["in"].rate))


class Compressor(_OnAudio):
    """Turns loud passages down, by their level over 10 ms."""

    threshold: Live[Annotated[float, Field(ge=-80, le=0), IN_DECIBELS, unit("dB")]] = -24.0
    """The RMS level, in dB of full scale, from which it acts."""
    ratio: Live[Annotated[float, Field(ge=1, le=50)]] = 3.0
    """Decibels in, for each one out, above the threshold."""
    knee: Annotated[float, Field(ge=0, le=24), IN_DECIBELS] = 6.0
    """The range of levels, in decibels, over which compression sets in."""
    attack: Duration = Fraction(5, 1000)
    """The time constant of turning down."""
    release: Duration = Fraction(120, 1000)
    """The time constant of coming back up."""

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import dynamics

        return dynamics.Compressor(
            float(inputs["in"].rate), self._control("threshold"), self._control("ratio"),
            self.knee, float(self.attack), float(self.release),
        )  # fmt: skip


class Loudness(_OnAudio, Normaliser):
    """Steers towards a loudness, as it goes. It holds its gain through pauses.

    If the sound goes on far more quietly, as after a loud opening, it measures afresh.
    """

    lufs: Live[Annotated[float, Field(ge=-50, le=-5), IN_DECIBELS, unit("LUFS")]] = -16.0
    """The loudness to reach, as ITU-R BS.1770 measures it."""
    memory: Duration = Fraction(8)
    """About how much past sound it measures over."""
    most_gain: Annotated[float, Field(ge=0, le=60), IN_DECIBELS] = 36.0
    """The most decibels that it adds."""
    start_gain: Live[Annotated[float, Field(ge=-60, le=60), IN_DECIBELS, unit("dB")]] = 0.0
    """The gain that it applies until it has heard something to measure."""
    follows: Literal["sound", "speech", "speakers"] = "sound"
    """`speech` measures and turns up only while someone speaks. `speakers` also meets a louder or
    quieter voice within about a second."""
    on_files: OnFiles = "follow"
    """`start_measured` measures a file first, to start at the right gain. `exact` finds one gain
    for the whole file, at which it reaches `lufs` after any `limiter` that comes next."""
    channel_weights: tuple[Annotated[float, Field(ge=0, le=10)], ...] | None = None
    """What each channel's power counts for. By default 1, but 1.41 for surrounds and 0 for LFE."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = super().output_specs(inputs)
        if (count := len(self.weights_of_channels(spec))) != spec.channels:
            raise HoplineError(
                f"it has {spec.channels} channels but {count} channel_weights.\nGive one for each."
            )
        return spec

    def weights_of_channels(self, spec: Spec) -> tuple[float, ...]:
        if self.channel_weights is not None:
            return self.channel_weights
        speakers = spec.speakers or _USUAL_SPEAKERS.get(spec.channels, ("FC",) * spec.channels)
        return tuple(_SPEAKER_WEIGHTS.get(speaker, 1) for speaker in speakers)

    def as_in_version_1(self) -> Node:
        if self.follows == "sound":
            return self
        node = dataclasses.replace(self, follows="sound", start_gain=0)
        node.name = self.name
        return node

    def with_measured_gain(self, decibels: float) -> Node:
        is_exact = self.on_files == "exact"
        node = Gain(db=decibels) if is_exact else dataclasses.replace(self, start_gain=decibels)
        node.name = self.name
        return node

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import loudness

        spec = inputs["in"]
        return loudness.Loudness(
            rate=float(spec.rate),
            channel_weights=self.weights_of_channels(spec),
            target=self._control("lufs"),
            start_gain=self._control("start_gain"),
            memory=float(self.memory),
            most_gain=self.most_gain,
            follows=self.follows,
        )


class Limiter(_OnAudio, LimitsPeaks):
    """Keeps true peaks, those between samples too, under a ceiling."""

    ceiling: Live[Annotated[float, Field(ge=-40, le=0), IN_DECIBELS, unit("dB")]] = -1.5
    """The highest peak, in dB of full scale. A lossy codec can overshoot it by about 1 dB."""
    look_ahead: Duration = Fraction(2, 1000)
    """How long it takes to turn down. This adds latency."""
    release: Duration = Fraction(40, 1000)
    """The time constant of coming back up."""

    def __post_init__(self) -> None:
        if self.look_ahead > Fraction(1, 10):
            raise ValueError("keep look_ahead under 100ms")

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import dynamics

        times = float(self.look_ahead), float(self.release)
        return dynamics.Limiter(float(inputs["in"].rate), self._control("ceiling"), *times)
