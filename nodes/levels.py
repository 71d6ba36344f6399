"""Gain, offset, mixing and delay."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import Live, Specs, require
from hopline.graph.roles import RepeatsFrames
from hopline.graph.spec import RGB, Spec
from hopline.nodes.base import BuiltIn, widest
from hopline.nodes.weights import PreparesForModel
from hopline.units import IN_DECIBELS, Duration, unit

if TYPE_CHECKING:
    from torch import Tensor


class Gain(BuiltIn):
    """Makes the signal louder or quieter."""

    db: Live[Annotated[float, Field(ge=-120, le=60), IN_DECIBELS, unit("dB")]] = 0.0
    """The gain in decibels."""

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return lambda x: x * (self.live("db", x) * (math.log(10) / 20)).exp()


class RemoveOffset(PreparesForModel, BuiltIn):
    """Takes a constant offset (DC) out of each channel, from its first sample to its last.

    Sound without one passes unchanged. Before an `stft` with the same hop, it adds no latency.
    """

    hop: Annotated[int, Field(ge=16, le=2**16)] = 256
    """The samples that it measures at a time."""
    strength: Live[Annotated[float, Field(ge=0, le=1)]] = 1.0
    """The `strength` of the model after it. At 0 the offset stays. From 0.1 up, it all goes."""

    def __post_init__(self) -> None:
        if self.for_model and self.hop != RemoveOffset.hop:
            raise ValueError("`for_model` sets the hop. Remove that, or it")

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "audio")

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.offset import OffsetRemover

        config = self._model_config(inputs)
        remover = OffsetRemover(float(inputs["in"].rate), config.hop if config else self.hop)
        return lambda x: remover(x, (10 * self.live("strength", x)).clamp(max=1))


class Mix(BuiltIn):
    """Adds its inputs, aligned in time. It lasts as long as the longest."""

    input_ports = None
    gains: Annotated[tuple[float, ...], Field(max_length=1024)] | None = None
    """A factor for each input. By default each is 1."""

    def output_specs(self, inputs: Specs) -> Spec:
        if self.gains is not None and len(self.gains) != len(inputs):
            raise HoplineError(
                f"it has {len(inputs)} inputs but {len(self.gains)} gains.\nGive one for each."
            )
        return widest(inputs)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        gains = self.gains or (1,) * len(inputs)

        def mix(*signals: Tensor) -> Tensor:
            scaled = [x * gain for x, gain in zip(signals, gains, strict=True)]
            return sum(scaled[1:], scaled[0])

        return mix


class Bypass(BuiltIn):
    """Switches between a processed signal and the original, at the same latency."""

    input_ports = ("wet", "dry")
    enabled: Live[bool] = False
    """Pass `dry` instead of `wet`. A change crossfades."""

    def output_specs(self, inputs: Specs) -> Spec:
        return widest(inputs)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        def crossfade(wet: Tensor, dry: Tensor) -> Tensor:
            share = self.live("enabled", wet)
            return wet * (1 - share) + dry * share

        return crossfade


class Delay(BuiltIn, RepeatsFrames):
    """Moves the signal later, as an echo is. It adds no latency, and the length stays."""

    time: Duration | None = None
    """How much later, as `250ms`. It is rounded to whole steps."""
    steps: Annotated[int, Field(ge=0)] | None = None
    """How much later, in samples or frames."""

    def __post_init__(self) -> None:
        if (self.time is None) == (self.steps is None):
            raise ValueError("give either `time` or `steps`")

    def _steps(self, spec: Spec) -> int:
        return self.steps or round((self.time or 0) * spec.rate)

    def repeats_frames(self, inputs: Specs) -> bool:
        return self._steps(inputs["in"]) > 0

    def output_specs(self, inputs: Specs) -> Spec:
        if self.state_bytes(inputs) > 4 * 2**24:
            raise HoplineError("it would hold over 16 million values.\nShorten the delay.")
        return inputs["in"]

    def state_bytes(self, inputs: Specs) -> int:
        return 4 * self._steps(inputs["in"]) * math.prod(inputs["in"].shape)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        import torch

        spec = inputs["in"]
        steps = self._steps(spec)

        def delayed(x: Tensor) -> Tensor:
            return torch.nn.functional.pad(x, (steps, 0))[..., : -steps or None]

        if not spec.colour or spec.colour == RGB:
            return delayed
        from hopline.media.colours import black  # only here, since it loads PyAV

        # In YCbCr, zeros are green.
        blank = torch.from_numpy(black(spec.colour, "float32"))[..., None]
        return lambda x: torch.where(torch.arange(x.shape[-1]) < steps, blank, delayed(x))


class TopBand(BuiltIn):
    """Puts back the band that a lower rate lost: `processed + gain * (original - passed)`.

    Use it where a model works at a lower rate than the input, so that the treble is not lost.
    `passed` is `original` after the same resampling down and up that `processed` had.
    """

    input_ports = ("processed", "original", "passed", "gain")

    def output_specs(self, inputs: Specs) -> Spec:
        spec = widest({port: inputs[port] for port in ("processed", "original", "passed")})
        require(inputs, "gain", "features", spec.rate)
        return spec

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return lambda processed, original, passed, gain: processed + gain * (original - passed)
