"""Acoustic echo cancellation."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hopline.files import digest
from hopline.graph.node import Live, Mismatch, Specs, require
from hopline.graph.spec import Framing, Spec
from hopline.models.echo.config import BINS, HOP, RATE, WINDOW
from hopline.models.header import read_header
from hopline.nodes.base import BuiltIn
from hopline.nodes.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

_MOST_LOUDSPEAKERS = 8


class CancelEcho(BuiltIn):
    """Takes the echo of `far`, which loudspeakers play, out of the microphone's signal `near`.

    Both are at 16 kHz, and `far` may have up to 8 channels. Port `out` is a spectrum, for an
    `istft`. Port `gain` is what each frame should get above 8 kHz.
    """

    input_ports = ("near", "far")
    model: Weights = "cancel-echo"
    """A shipped model, or a file that `hopline train` wrote."""
    suppression: Live[Annotated[float, Field(ge=0, le=1)]] = 1.0
    """How much the model removes of the echo that the adaptive filter leaves. 0 is none."""

    def output_specs(self, inputs: Specs) -> Specs:
        read_header(Path(self.model), "cancel-echo")
        near, far = (require(inputs, port, "audio", RATE) for port in self.input_ports)
        if far.channels > _MOST_LOUDSPEAKERS:
            raise Mismatch(
                "far",
                f"at most {_MOST_LOUDSPEAKERS} channels",
                str(far),
                "Give it only the channels that the loudspeakers play.",
            )
        rate, framing = near.rate / HOP, Framing(WINDOW, HOP, WINDOW)
        shape = (near.channels, BINS)
        return {
            "out": near.but(
                kind="spectrum", rate=rate, shape=shape, dtype="complex64", framing=framing
            ),
            "gain": Spec("features", rate, (near.channels,), framing=framing),
        }

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import storage

        model = storage.load(Path(self.model), "cancel-echo")

        def cancel(near: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
            clean, top_gain = model(near, far, lambda like: self.live("suppression", like))
            return clean.mT, top_gain

        return cancel

    def fingerprint(self) -> str:
        return digest(self.model)
