"""Taking channels apart and putting them together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hopline.graph.node import Specs
from hopline.graph.spec import Spec
from hopline.nodes.base import BuiltIn, widest


def _with_channels(spec: Spec, channels: int) -> Spec:
    return spec.but(shape=(channels, *spec.shape[1:]))


class Split(BuiltIn):
    """Gives each channel on a port of its own: `split.0`, `split.1` and so on."""

    def output_specs(self, inputs: Specs) -> Specs:
        spec = inputs["in"]
        return {str(channel): _with_channels(spec, 1) for channel in range(spec.channels)}

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return lambda x: x.split(1)


class Merge(BuiltIn):
    """Puts the channels of its inputs side by side, aligned in time."""

    input_ports = None

    def output_specs(self, inputs: Specs) -> Spec:
        each = widest({port: _with_channels(spec, 1) for port, spec in inputs.items()})
        return _with_channels(each, sum(spec.channels for spec in inputs.values()))

    def build(self, inputs: Specs) -> Callable[..., Any]:
        import torch

        return lambda *signals: torch.cat(signals)


class Downmix(BuiltIn):
    """Averages the channels into one."""

    def output_specs(self, inputs: Specs) -> Spec:
        return _with_channels(inputs["in"], 1)

    def changes_nothing(self, inputs: Specs) -> bool:
        return inputs["in"].channels == 1

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return lambda x: x.mean(0, keepdim=True)
