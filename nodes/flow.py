"""The flow-matching generator."""

from __future__ import annotations

import hashlib
import importlib.resources
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import suggest
from hopline.graph.node import Degradable, Live, Mismatch, Solver, Specs, locate, require
from hopline.graph.spec import Spec
from hopline.models.solvers import SOLVERS
from hopline.nodes.spectral import framing

_RATE, _FRAMING = 16000, (512, 256)


def _weights_file(model: str, info: ValidationInfo) -> str:
    folder = Path(str(importlib.resources.files("hopline.models"))) / "weights"
    shipped = {path.stem: path for path in folder.glob("*.safetensors")}
    path = shipped.get(model) or locate(model, info)
    if not path.is_file():
        raise ValueError(f"there is no such file or shipped model. {suggest(model, shipped)[:-1]}")
    return str(path)


class Flow(Degradable):
    """Cleans a 16 kHz, 512/256 spectrum with a predictor and then a flow.

    Port `out` is the clean spectrum. Port `gain` is what each frame's highest bins were given.
    """

    model: Annotated[str, AfterValidator(_weights_file), Field(validate_default=True)] = "denoise"
    """A shipped model, or a file that `hopline train` wrote."""
    solver: Literal["euler", "midpoint"] = "euler"
    """Euler calls the network once a step, midpoint twice."""
    steps: Annotated[int, Field(ge=0, le=32)] = 1
    """Solver steps. They add compute, never latency. 0 is the predictor alone."""
    strength: Live[Annotated[float, Field(ge=0, le=1)]] = 1.0
    """Limits attenuation: `1 - strength` of the input stays, so 0.9 takes off at most 20 dB."""
    link: bool = True
    """Give all channels one gain, which keeps the stereo image steady."""

    def output_specs(self, inputs: Specs) -> Specs:
        spec = require(inputs, "in", "spectrum", _RATE)
        if framing(inputs) != _FRAMING:
            fix = "Give the stft:  window: {}, hop: {}".format(*_FRAMING)
            raise Mismatch(
                "in", "{}/{} frames".format(*_FRAMING), "{}/{}".format(*framing(inputs)), fix
            )
        shape = (1 if self.link else spec.channels,)
        return {"out": spec, "gain": Spec("features", spec.rate, shape, framing=spec.framing)}

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import storage
        from hopline.models.enhancer import Enhancer

        denoiser = storage.load(Path(self.model))
        return Enhancer(
            denoiser, self.solver, self.steps, self.link, lambda x: self.live("strength", x)
        )

    def fingerprint(self) -> str:
        return hashlib.sha256(Path(self.model).read_bytes()).hexdigest()

    def solver_plan(self) -> Solver:
        return Solver(self.steps, "denoiser.flow", SOLVERS[self.solver].call_times(self.steps))
