"""What the built-in tensor nodes share. They import torch late, so a cached start needs none."""

from __future__ import annotations

from hopline.graph.node import Mismatch, Specs, TensorNode, require
from hopline.graph.spec import Spec


class BuiltIn(TensorNode):
    """A tensor node that gives its specs without a trace, and whose compiled form is cached."""

    def output_specs(self, inputs: Specs) -> Spec | Specs:
        return next(iter(inputs.values()))

    def fingerprint(self) -> str | None:
        return ""  # Hopline's own code is already part of the key


def widest(inputs: Specs) -> Spec:
    """The spec of the inputs' sum. They must match, but mono goes with any number of channels."""
    first = next(iter(inputs.values()))
    lead = max(inputs.values(), key=lambda spec: spec.channels)
    for port, spec in inputs.items():
        require(inputs, port, first.kind, first.sample_rate)
        if (
            spec.rate != lead.rate
            or spec.shape[1:] != lead.shape[1:]
            or spec.channels not in (1, lead.channels)
        ):
            raise Mismatch(
                port, str(lead), str(spec), "Match them with `split`, `merge` or `downmix`."
            )
    return lead
