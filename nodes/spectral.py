"""Between audio and frames."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import Mismatch, Specs, require
from hopline.graph.spec import Framing, Spec
from hopline.nodes.base import BuiltIn
from hopline.nodes.weights import PreparesForModel
from hopline.units import IN_HERTZ

if TYPE_CHECKING:
    from torch import Tensor


def framing(inputs: Specs, kind: str = "spectrum", port: str = "in") -> Framing:
    """How the port's frames were cut. It refuses frames that no `stft` made."""
    spec = require(inputs, port, kind)
    if spec.framing is None:
        raise Mismatch(port, "frames that an stft made", str(spec), "Connect it after an `stft`.")
    return spec.framing


class Stft(PreparesForModel, BuiltIn):
    """Turns audio into complex frames of (channels, bins), by an orthonormal root-Hann STFT."""

    window: Annotated[int, Field(ge=2, le=2**16)] = 512
    """Samples in a frame."""
    hop: Annotated[int, Field(ge=1)] = 256
    """Samples between frames: at most half the window."""
    synthesis: Annotated[int, Field(ge=2)] | None = None
    """Play only this many of a frame's newest samples: the window's detail at a shorter latency."""

    def __post_init__(self) -> None:
        played = self.synthesis or self.window
        has_defaults = (self.window, self.hop, played) == (Stft.window, Stft.hop, Stft.window)
        if self.for_model and not has_defaults:
            raise ValueError("`for_model` sets the window and the hop. Remove those, or it")
        if self.synthesis and (played > self.window or played % 2):
            raise ValueError(f"synthesis must be even, and at most the window's {self.window}")
        if self.window > 256 * self.hop:
            least = math.ceil(self.window / 256)
            raise ValueError(f"over 256 frames would overlap. Use hop {least} or more")
        if 2 * self.hop > played:
            raise ValueError(f"hop {self.hop} is over half the window. Use {played // 2} or less")

    def _framing(self, inputs: Specs) -> Framing:
        if config := self._model_config(inputs):
            return Framing(config.window, config.hop, config.synthesis)
        return Framing(self.window, self.hop, self.synthesis or self.window)

    def output_specs(self, inputs: Specs) -> Spec:
        spec, cut = require(inputs, "in", "audio"), self._framing(inputs)
        shape, rate = (spec.channels, cut.window // 2 + 1), spec.rate / cut.hop
        return Spec("spectrum", rate, shape, "complex64", framing=cut, speakers=spec.speakers)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import spectral

        stft = spectral.Stft(*self._framing(inputs))
        return lambda audio: stft(audio).mT


class Istft(BuiltIn):
    """Turns frames back into audio, with the window and hop of the `stft` that made them."""

    def output_specs(self, inputs: Specs) -> Spec:
        (window, hop, _), spec = framing(inputs), inputs["in"]
        if spec.shape[1:] != (window // 2 + 1,):
            raise Mismatch("in", f"{window // 2 + 1} bins", str(spec), "Keep every bin.")
        return Spec("audio", spec.rate * hop, spec.shape[:1], speakers=spec.speakers)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import spectral

        istft = spectral.Istft(*framing(inputs))
        return lambda spectrum: istft(spectrum.mT)


class Magnitude(BuiltIn):
    """Gives a spectrum's magnitudes, without its phase."""

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "spectrum").but(kind="features", dtype="float32")

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return abs


class WithMagnitude(BuiltIn):
    """Gives a spectrum with the phase of `in`, and the magnitudes of `magnitude`."""

    input_ports = ("in", "magnitude")

    def output_specs(self, inputs: Specs) -> Spec:
        spec, sizes = require(inputs, "in", "spectrum"), require(inputs, "magnitude", "features")
        if (sizes.shape, sizes.rate) != (spec.shape, spec.rate):
            fix = "Connect a `magnitude` of the same frames."
            raise Mismatch("magnitude", f"the magnitudes of {spec}", str(sizes), fix)
        return spec

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.spectral import power

        return lambda spectrum, sizes: spectrum * (sizes * (power(spectrum) + 1e-10).rsqrt())


class _Companding(BuiltIn):
    """What `compress_spectrum` and its inverse share."""

    exponent: Annotated[float, Field(ge=0.1, le=1)] = 0.5
    """The power that compression raises magnitudes to. Give both nodes the same."""

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", None if inputs["in"].kind == "features" else "spectrum")


class CompressSpectrum(_Companding):
    """Raises a spectrum's magnitudes to a power and keeps its phase, so that quiet bins count.

    It gives z (|z|² + 1e-7) ^ ((exponent - 1) / 2). It also takes magnitudes.
    """

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.spectral import compress

        return lambda spectrum: compress(spectrum, self.exponent)


class ExpandSpectrum(_Companding):
    """Undoes `compress_spectrum`."""

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.spectral import expand

        return lambda spectrum: expand(spectrum, self.exponent)


class Mel(BuiltIn):
    """Sums a spectrum's magnitudes into Mel bands, on Slaney's scale and of equal area."""

    bands: Annotated[int, Field(ge=1, le=1024)] = 80
    """How many bands."""
    low_hz: Annotated[float, Field(ge=0), IN_HERTZ] = 0.0
    """Where the first band starts."""
    high_hz: Annotated[float, Field(gt=0), IN_HERTZ] | None = None
    """Where the last band ends. By default, at half the sample rate."""
    log: bool = True
    """Give the natural logarithm of each band, plus 1e-5."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = inputs["in"]
        highest = spec.rate * framing(inputs).hop / 2
        if not self.low_hz < (self.high_hz or highest) <= highest:
            raise HoplineError(
                f"its bands do not fit the signal.\nKeep low_hz < high_hz <= {highest}."
            )
        return spec.but(kind="features", shape=(spec.channels, self.bands), dtype="float32")

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.spectral import MEL_FLOOR, mel_filters

        window, hop, _ = framing(inputs)
        rate = float(inputs["in"].rate * hop)
        filters = mel_filters(rate, window, self.bands, self.low_hz, self.high_hz or rate / 2)

        def mel(spectrum: Tensor) -> Tensor:
            bands = filters @ spectrum.abs()
            return (bands + MEL_FLOOR).log() if self.log else bands

        return mel


class Envelope(BuiltIn):
    """Turns one value a frame into one a sample, crossfaded as `istft` crossfades the frames."""

    def output_specs(self, inputs: Specs) -> Spec:
        (_, hop, _), spec = framing(inputs, "features"), inputs["in"]
        if len(spec.shape) > 1:
            raise Mismatch(
                "in", "one value a frame", str(spec), "Connect a port such as `flow.gain`."
            )
        return Spec("features", spec.rate * hop, spec.shape)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import spectral

        _, hop, played = framing(inputs, "features")
        overlap_add, fade = spectral.OverlapAdd(played, hop), spectral.crossfade(played, hop)
        return lambda values: overlap_add(values[..., None] * fade)
