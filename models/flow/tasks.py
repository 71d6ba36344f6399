"""What each task takes and gives, and the sizes of its networks. This needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from hopline.models.flow.solvers import SOLVERS, Schedule, Tableau

WINDOW, BINS, MEL_BANDS = 512, 256, 80  # the Nyquist bin is dropped
EXPONENT = 0.3  # the networks see magnitudes to this power


@dataclass(frozen=True)
class Task:
    family: str
    """restorer, rephaser or spatialiser."""
    rate: int = 16000
    hop: int = 256
    synthesis: int = WINDOW
    takes: str = "spectrum"
    """Or magnitudes, or mel."""
    fills_from: int = BINS
    """Sound may be invented from this bin up."""
    keeps_low_band: bool = False
    """Bins under `fills_from` pass unchanged."""


TASKS = {
    "denoise": Task("restorer"),
    "denoise-fast": Task("restorer", hop=64, synthesis=128),
    "dereverb": Task("restorer"),
    "postfilter": Task("restorer", fills_from=112),
    "widen": Task("restorer", fills_from=128, keeps_low_band=True),
    "rephase": Task("rephaser", takes="magnitudes"),
    "vocode": Task("rephaser", takes="mel"),
    "binaural": Task("spatialiser", rate=48000),
}


@dataclass(frozen=True)
class FlowConfig:
    task: str = "denoise"
    # The predictor's sizes.
    channels: int = 32
    bands: int = 20
    width: int = 48
    blocks: int = 3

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
        learned = fields.get("learned")
        tableau = learned and Tableau(tuple(map(tuple, learned["rows"])), (*learned["weights"],))
        return replace(FlowConfig(**fields), learned=tableau)

    def schedule_of(self, tableau: Tableau, steps: int) -> Schedule:
        return Schedule(tableau, steps, self.skip, self.temperature)

    @property
    def schedule(self) -> Schedule:
        """The default one."""
        if self.solver == "learned" and self.learned:
            return self.schedule_of(self.learned, 1)
        return self.schedule_of(SOLVERS[self.solver], self.steps)


def config_for(task: str, size: str = "small") -> FlowConfig:
    """`small` trains and runs on a CPU. `full` has Stream.FM's backbone, for a GPU."""
    config = {
        "restorer": FlowConfig(task),
        "rephaser": FlowConfig(task, flow_channels=32, sigma=0.8, steps=10, temperature=0.3),
        "spatialiser": FlowConfig(
            task, width=128, flow_channels=16, sigma=0.3, solver="midpoint", steps=3, skip=0.5
        ),
    }[TASKS[task].family]
    if size == "small":
        return config
    return replace(
        config, channels=96, bands=32, width=192, blocks=6, flow_channels=128,
        flow_backbone="unet", temperature=1.0, steps=config.steps if config.skip else 5,
    )  # fmt: skip
