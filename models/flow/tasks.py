"""What each task takes and gives, and the sizes of its networks. This needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

from hopline.errors import HoplineError
from hopline.models.flow.solvers import SOLVERS, Schedule, Tableau
from hopline.models.header import has_header, read_header
from hopline.models.migrations import with_framing

WINDOW, BINS, MEL_BANDS = 512, 256, 80  # the Nyquist bin is dropped
EXPONENT = 0.3  # the networks see magnitudes to this power
MASK_CEILING = 1.2  # a little over one, so that a sigmoid reaches a gain of one


@dataclass(frozen=True)
class Task:
    """What a flow model is for, as far as that decides its layers and the graph around it."""

    family: str
    """A `restorer` repairs a spectrum, a `rephaser` makes phase, and a `spatialiser` two ears."""
    takes: str = "spectrum"
    """Its input: `spectrum`, `magnitudes` or `mel`."""
    fills_from: int = BINS
    """Sound may be invented from this bin up."""
    keeps_low_band: bool = False
    """Bins under `fills_from` pass unchanged."""


TASKS = {
    "denoise": Task("restorer"),
    "denoise-fast": Task("restorer"),
    "dereverb": Task("restorer"),
    "postfilter": Task("restorer", fills_from=112),
    "widen": Task("restorer", fills_from=128, keeps_low_band=True),
    "rephase": Task("rephaser", takes="magnitudes"),
    "vocode": Task("rephaser", takes="mel"),
    "binaural": Task("spatialiser"),
}


@dataclass(frozen=True)
class FlowConfig:
    """A weights file's header: all that is needed to build its model, and a graph around it."""

    task: str = "denoise"
    # The sample rate, and the frames of the STFT.
    rate: int = 16000
    window: int = WINDOW
    hop: int = 256
    synthesis: int = WINDOW

    # The predictor's sizes.
    channels: int = 32
    bands: int = 20
    width: int = 48
    blocks: int = 3
    overview: int = 0  # the width of the LSTM that hears all bands at once; 0 for none
    most_gain: float = MASK_CEILING  # of the predictor's mask, on compressed magnitudes
    top_bands: int = 0  # the bands above 8 kHz, in a model for full-band sound

    flow_channels: int = 24
    flow_backbone: str = "conv"  # or "transformer", or "unet" for the full size
    sigma: float = 0.05
    rank: int = 0  # the components that each factored convolution keeps; 0 if none is factored

    solver: str = "euler"
    steps: int = 1
    skip: float = 0.0
    temperature: float = 1.0
    learned: Tableau | None = None

    @staticmethod
    def from_json(fields: dict[str, Any]) -> FlowConfig:
        learned = Tableau.from_json(fields.get("learned"))
        return replace(FlowConfig(**with_framing(fields)), learned=learned)

    @property
    def family(self) -> str:
        return TASKS[self.task].family

    @property
    def bins(self) -> int:
        return self.window // 2 + 1

    def without_top_band(self) -> FlowConfig:
        """The same frames, at the rate that has only the predictor's bins."""
        ratio = self.window // WINDOW
        return replace(
            self,
            rate=self.rate // ratio,
            window=WINDOW,
            hop=self.hop // ratio,
            synthesis=self.synthesis // ratio,
            top_bands=0,
        )

    def for_input_at(self, rate: float | Fraction) -> FlowConfig:
        """Sound with nothing above the predictor's bins needs no top band, and no higher rate."""
        narrow = self.without_top_band()
        return narrow if rate <= narrow.rate else self

    def schedule_of(self, tableau: Tableau, steps: int) -> Schedule:
        return Schedule(tableau, steps, self.skip, self.temperature)

    @property
    def schedule(self) -> Schedule:
        """The solver and the steps that the model takes by default."""
        if self.solver == "learned" and self.learned:
            return self.schedule_of(self.learned, 1)
        return self.schedule_of(SOLVERS[self.solver], self.steps)


@dataclass(frozen=True)
class VelocityConfig:
    """What a weights file may say about a user's velocity network, whose code is elsewhere."""

    kind: ClassVar[str] = "velocity"
    temperature: ClassVar[float] = 1.0

    rank: int = 0  # the components that each factored convolution keeps; 0 if none is factored
    solver: str = "euler"
    steps: int = 4
    skip: float = 0.0
    learned: Tableau | None = None

    @staticmethod
    def of(weights: Path | None) -> VelocityConfig:
        """The defaults, unless Hopline wrote the file."""
        if weights is None or not has_header(weights):
            return VelocityConfig()
        fields = read_header(weights, VelocityConfig.kind)[1]
        try:
            learned = Tableau.from_json(fields.get("learned"))
            return replace(VelocityConfig(**fields), learned=learned)
        except (KeyError, TypeError, ValueError) as error:
            raise HoplineError(
                f"{weights} has a header that this version cannot read: {error}\n"
                "Upgrade Hopline, or train it again."
            ) from error


_REPHASER = FlowConfig(flow_channels=32, sigma=0.8, steps=10, temperature=0.3)
_CONFIGS = {
    "denoise": FlowConfig(
        rate=48000, window=1536, hop=768, synthesis=1536, overview=192, top_bands=20, steps=0
    ),
    "denoise-16k": FlowConfig(steps=0),
    "denoise-fast": FlowConfig("denoise-fast", hop=64, synthesis=128, steps=0),
    "dereverb": FlowConfig("dereverb", most_gain=2.0, steps=0),
    "postfilter": FlowConfig("postfilter", steps=0),
    "widen": FlowConfig("widen"),
    "rephase": replace(_REPHASER, task="rephase"),
    "vocode": replace(_REPHASER, task="vocode"),
    "binaural": FlowConfig(
        "binaural",
        rate=48000,
        width=128,
        flow_channels=16,
        sigma=0.3,
        solver="midpoint",
        steps=3,
        skip=0.5,
    ),
}


def config_for(model: str) -> FlowConfig:
    """What a shipped model is trained from. These sizes train and run on a CPU."""
    return _CONFIGS[model]


def full_size(config: FlowConfig) -> FlowConfig:
    """With Stream.FM's backbone, for a GPU."""
    return replace(
        config,
        channels=96,
        bands=32,
        width=192,
        blocks=6,
        flow_channels=128,
        flow_backbone="unet",
        temperature=1.0,
        steps=config.steps if config.skip else 5,
    )
