"""Where audio enters and leaves a graph."""

from __future__ import annotations

from hopline.graph.node import Sink, Source, Specs, require
from hopline.graph.spec import Spec


class AudioIn(Source):
    """The graph's input: a file, a pipe, a microphone or an array, at its own rate."""


class AudioOut(Sink):
    """The graph's output. It lasts as long as the input, and is aligned with it."""

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "audio")


class FeaturesOut(Sink):
    """An output of frames, such as Mel bands or probabilities: an array, or a .npy file."""
