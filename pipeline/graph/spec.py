"""What an edge carries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from hopline import units
from hopline.errors import HoplineError
from hopline.units import LOWEST_RATE, hertz

MOST_CHANNELS, LONGEST_SIDE = 64, 8192
RGB = "rgb"
_MONO_AND_STEREO = (("FC",), ("FL", "FR"), ("DL", "DR"))  # the last is a stereo downmix


class Framing(NamedTuple):
    """How an `stft` cut its frames, in samples."""

    window: int
    hop: int
    synthesis: int

    def __str__(self) -> str:
        text = f"window: {self.window}, hop: {self.hop}"
        return text if self.synthesis == self.window else f"{text}, synthesis: {self.synthesis}"


class Codebooks(NamedTuple):
    """What a token means. Only the model with this digest can say."""

    model: str
    digest: str
    bits: int

    def __str__(self) -> str:
        return f"{self.model} ({self.digest})"


@dataclass(frozen=True)
class Spec:
    """The kind, rate and shape of the signal on one edge of a graph.

    A chunk of it has the shape `(*shape, steps)`, where `shape[0]` counts channels.
    Video is (3, height, width): bytes, or float32 in 0..1 where a file has more than 8 bits.
    Inside a tensor node's module, it is always floats in 0..1. Only a node that `takes_planes`
    meets video that is `in_planes`, which `hopline.graph.planes` describes.
    """

    kind: str
    """audio, spectrum, features, video, tokens, text or events."""
    rate: Fraction
    """Steps a second."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    delay: int = 0
    """Steps of look-ahead since the graph's input. The planner fills it in."""
    framing: Framing | None = None
    """How these frames were cut from audio."""
    colour: str | None = None
    """Of video: rgb, or YCbCr as bt601, bt709 or bt2020, with -full added for full range."""
    codebooks: Codebooks | None = None
    """Of tokens, which are (channels, stages)."""
    speakers: tuple[str, ...] | None = None
    """Where each channel plays, by FFmpeg's names: FL, FR, FC, LFE, BL, BR, SL, SR and so on.

    It is None for plain mono and stereo, and where the input does not say.
    """
    pixel_aspect: Fraction = Fraction(1)
    """Of video: how much wider than high each pixel is shown."""
    chroma_siting: str | None = None
    """Of video in planes, and no other: where its chroma samples stand, by FFmpeg's name."""

    @staticmethod
    def audio(rate: Any, channels: int, speakers: tuple[str, ...] | None = None) -> Spec:
        if not isinstance(channels, int | np.integer) or not 1 <= channels <= MOST_CHANNELS:
            raise HoplineError(f"cannot take {channels} channels.\nGive 1 to {MOST_CHANNELS}.")
        speakers = None if speakers in _MONO_AND_STEREO else speakers
        try:
            return Spec(
                "audio", Fraction(units.sample_rate(rate)), (int(channels),), speakers=speakers
            )
        except ValueError as error:
            raise HoplineError(f"{error}.") from None

    @staticmethod
    def video(rate: Any, width: int, height: int, colour: str = RGB) -> Spec:
        if not (1 <= width <= LONGEST_SIDE and 1 <= height <= LONGEST_SIDE):
            raise HoplineError(
                f"cannot take frames of {width}×{height}.\nKeep each side from 1 to {LONGEST_SIDE}."
            )
        try:
            return Spec("video", units.frame_rate(rate), (3, height, width), "uint8", colour=colour)
        except ValueError as error:
            raise HoplineError(f"{error}.") from None

    @staticmethod
    def events(rate: Fraction) -> Spec:
        """Each step is None, or a list of the events that became known with it."""
        return Spec("events", rate, (1,), "object")

    @staticmethod
    def text() -> Spec:
        """Each step is a character. Its rate is about that of speech, but times nothing."""
        return Spec("text", Fraction(15), (1,), "<U1")

    def require_within_limits(self) -> None:
        if self.kind == "video":
            Spec.video(1, *self.size)
        elif self.kind == "audio":
            Spec.audio(LOWEST_RATE, self.channels)

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def sample_rate(self) -> Fraction:
        """Its rate, or for the frames of an stft, the rate of the audio that they were cut from."""
        return self.rate * self.framing.hop if self.framing else self.rate

    @property
    def size(self) -> tuple[int, int]:
        """Of video: its width and height."""
        return self.shape[2], self.shape[1] * 2 // 3 if self.in_planes else self.shape[1]

    @property
    def in_planes(self) -> bool:
        """Whether it is video whose chroma has half the width and height: 4:2:0, in bytes."""
        return self.chroma_siting is not None

    def as_planes(self, chroma_siting: str = "left") -> Spec:
        """Of video: the same frames in 4:2:0."""
        width, height = self.size
        if width % 2 or height % 2 or self.dtype != "uint8" or self.colour == RGB:
            raise HoplineError(
                f"{self.form} cannot be in planes.\nGive YCbCr in bytes, with even sides."
            )
        return self.but(shape=(1, height * 3 // 2, width), chroma_siting=chroma_siting)

    def but(self, **changes: Any) -> Spec:
        """A copy with some fields changed. Another count of channels forgets the speakers."""
        if changes.get("shape", self.shape)[0] != self.channels:
            changes.setdefault("speakers", None)
        return replace(self, **changes)

    def resized(self, width: int, height: int) -> Spec:
        """Of video: frames of another size, and otherwise the same."""
        spec = self.but(shape=Spec.video(self.rate, width, height).shape, chroma_siting=None)
        return spec.as_planes(self.chroma_siting) if self.chroma_siting else spec

    @property
    def form(self) -> str:
        """All but the rate, in words."""
        if self.kind == "video":
            words = "video {}×{} {}".format(*self.size, self.colour)
            return f"{words} 4:2:0" if self.in_planes else words
        if self.kind in ("events", "text"):
            return self.kind
        return f"{self.kind} {'×'.join(map(str, self.shape))}"

    def __str__(self) -> str:
        return f"{self.form} at {hertz(self.rate)}"


def unit_rate(specs: Sequence[Spec]) -> Fraction:
    """The fastest rate of which every input's is a multiple. The compiler calls its steps units."""
    numerators, denominators = zip(*(spec.rate.as_integer_ratio() for spec in specs), strict=True)
    return Fraction(math.gcd(*numerators), math.lcm(*denominators))
