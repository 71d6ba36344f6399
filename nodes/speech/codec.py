"""Audio to tokens and back, by Hopline's codec, EnCodec or Mimi."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hopline.errors import HoplineError
from hopline.files import digest
from hopline.graph.node import Live, Mismatch, Node, Source, Specs, require
from hopline.graph.spec import Codebooks, Spec
from hopline.models import hub
from hopline.models.header import read_header, shipped_models
from hopline.models.speech.configs import HOP, RATE
from hopline.nodes.base import BuiltIn
from hopline.nodes.resample import Resample
from hopline.nodes.weights import AnyModel, Weights, flow_config, with_weights_of_version_1

_CLASSES = {"encodec": "EncodecModel", "mimi": "MimiModel"}
_OUR_LEAST_STAGES = 6


@dataclass(frozen=True)
class Description:
    """What planning needs to know of a codec. It is read without loading the model, or torch."""

    kind: str
    """`codec` for our own, `encodec` or `mimi`."""
    path: Path
    rate: int
    hop: int
    stages: int
    books: Codebooks

    @property
    def least_stages(self) -> int:
        return _OUR_LEAST_STAGES if self.kind == "codec" else 1

    @property
    def stage_kbps(self) -> float:
        return self.books.bits * self.rate / self.hop / 1000

    def tokens(self, channels: int) -> Spec:
        rate = Fraction(self.rate, self.hop)
        return Spec("tokens", rate, (channels, self.stages), "int64", codebooks=self.books)

    def fingerprint(self) -> str:
        if self.kind == "codec":
            return self.books.digest
        return self.books.digest + hub.transformers_version() + digest(self.path / "config.json")

    def load(self) -> Any:
        from hopline.models import storage

        is_ours = self.kind == "codec"
        return storage.load(self.path) if is_ours else hub.load(self.path, _CLASSES[self.kind])


@functools.lru_cache(8)
def _from_hub(name: str, folder: Path, _changed: tuple[int, ...]) -> Description:
    """`_changed` is only for the cache's key, so that new weights are read again."""
    config = hub.read_json(folder / "config.json")
    kind = config.get("model_type")
    if kind not in _CLASSES or config["audio_channels"] > 1 or config.get("normalize"):
        raise HoplineError(
            f"{name} is not a codec that streams.\nUse facebook/encodec_24khz or kyutai/mimi."
        )
    rate, bits = config["sampling_rate"], math.ceil(math.log2(config["codebook_size"]))
    hop = math.prod(config["upsampling_ratios"]) * (2 if kind == "mimi" else 1)
    stages = config.get("num_quantizers", 32)
    if kind == "encodec":
        stages = int(1000 * config["target_bandwidths"][-1] // (math.ceil(rate / hop) * bits))
    books = Codebooks(name, _weights_digest(folder)[:16], bits)
    return Description(kind, folder, rate, hop, stages, books)


def _weights_digest(folder: Path) -> str:
    digests = [digest(path) for path in hub.weight_files(folder)]
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def describe(model: str) -> Description:
    if (path := Path(model)).is_absolute() and path.is_file():
        config = read_header(path, "codec")[1]
        books = Codebooks(
            path.stem if path in shipped_models().values() else path.name,
            digest(path)[:16],
            config["bits"],
        )
        return Description("codec", path, RATE, HOP, config["stages"], books)
    folder = hub.fetch(model)
    changed = tuple(each.stat().st_mtime_ns for each in hub.weight_files(folder))
    with_commit = f"{model.partition('@')[0]}@{folder.name}"
    return _from_hub(path.name if path.is_absolute() else with_commit, folder, changed)


class _Coding(BuiltIn):
    """The parameter that `encode` and `decode` share."""

    model: AnyModel = "codec"
    """`codec`, a file of `hopline train`, facebook/encodec_24khz, kyutai/mimi or a folder."""


class Encode(_Coding):
    """Turns audio into tokens of (channels, stages). A stage over the bit rate is -1."""

    kbps: Live[Annotated[float, Field(ge=0.1, le=32)]] = 3.0
    """Kilobits a second for each channel, rounded down to whole stages: 3 to 12 for `codec`."""
    denoise: bool = False
    """Remove noise from the same frames first, which adds no latency. For Hopline's codec."""
    denoiser: Weights = "denoise"
    """The model for `denoise`: a shipped one, or a file that `hopline train denoise` wrote."""

    @functools.cached_property
    def _codec(self) -> Description:
        return describe(self.model)

    def output_specs(self, inputs: Specs) -> Spec:
        codec = self._codec
        spec = require(inputs, "in", "audio", codec.rate)
        low, high = (count * codec.stage_kbps for count in (codec.least_stages, codec.stages))
        if not low - 1e-6 <= self.kbps < high + codec.stage_kbps:
            raise HoplineError(f"its model has no {self.kbps:g} kbit/s.\nGive {low:g} to {high:g}.")
        if self.denoise and codec.kind != "codec":
            raise HoplineError("this model has no frames to denoise.\nPut `denoise` before it.")
        config = flow_config(self.denoiser).without_top_band() if self.denoise else None
        if config and (config.family, config.rate, config.hop) != ("restorer", RATE, HOP):
            raise HoplineError("its denoiser does not take the codec's frames.\nUse `denoise`.")
        return codec.tokens(spec.channels).but(speakers=spec.speakers)

    def fingerprint(self) -> str:
        return self._codec.fingerprint() + (digest(self.denoiser) if self.denoise else "")

    def as_in_version_1(self) -> Node:
        return with_weights_of_version_1(self, "denoiser") if self.denoise else self

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import storage
        from hopline.models.speech.coding import Encoder

        codec = self._codec

        def stages(like: Any) -> Any:
            return (self.live("kbps", like) / codec.stage_kbps + 1e-3).clamp(min=codec.least_stages)

        denoiser = storage.load(Path(self.denoiser), "flow") if self.denoise else None
        return Encoder(codec.load(), stages, denoiser)


class Decode(_Coding):
    """Turns tokens into audio, at the codec's own rate. It conceals frames that were lost."""

    def _codec(self, inputs: Specs) -> Description:
        """Where `model` names no revision, we take the one that the tokens were made with."""
        made_by = inputs["in"].codebooks
        if made_by and re.fullmatch(re.escape(self.model) + "@[0-9a-f]{40}", made_by.model):
            return describe(made_by.model)
        return describe(self.model)

    def fingerprint(self) -> str:
        if Path(self.model).is_absolute():
            return describe(self.model).fingerprint()
        return hub.transformers_version()  # the tokens name the revision and its weights

    def output_specs(self, inputs: Specs) -> Spec:
        spec, codec = require(inputs, "in", "tokens"), self._codec(inputs)
        theirs, wanted = spec.codebooks, codec.tokens(spec.channels)
        assert theirs
        same_books = (theirs.digest, theirs.bits) == (codec.books.digest, codec.books.bits)
        if not same_books or (spec.shape, spec.rate) != (wanted.shape, wanted.rate):
            fix = f"Decode with the model that encoded them, by the setting model={theirs.model}"
            if theirs.model == self.model:  # a file that names no revision
                fix += "@REVISION"
            raise Mismatch("in", f"tokens of {codec.books}", f"those of {theirs}", fix)
        return Spec.audio(codec.rate, spec.channels, spec.speakers)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.speech.coding import Decoder

        codec = self._codec(inputs)
        return Decoder(codec.load(), codec.hop)


class TokensIn(Source):
    """The graph's tokens: a .hop file, a pipe of one, or an array."""

    kinds = ("tokens",)
    model: AnyModel = "codec"
    """The codec that an array's tokens are taken to be of. A file names its own."""

    def own_spec(self, channels: int) -> Spec:
        return describe(self.model).tokens(channels)


class CodecRate(Resample):
    """Resamples to the rate that a codec works at.

    The codec sets the rate, so leave out `rate`, `like`, `at_least` and `for_model`.
    """

    model: AnyModel = "codec"
    """The codec, named as on the `encode` node."""

    def __post_init__(self) -> None:
        if self.rate or self.like or self.for_model:
            raise ValueError("the model sets the rate. Use a `resample` node for another")

    def _ratio(self, inputs: Specs) -> Fraction:
        return describe(self.model).rate / inputs["in"].rate
