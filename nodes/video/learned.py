"""The video nodes that are compiled: the trained models, and motion."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from hopline.files import digest
from hopline.graph.node import Mismatch, Node, Specs, require
from hopline.graph.roles import BlocksTransparency, RemovesPictureNoise
from hopline.graph.spec import RGB, Spec
from hopline.models.header import read_header
from hopline.nodes.base import BuiltIn
from hopline.nodes.weights import Weights, with_weights_of_version_1


class _Trained(BuiltIn):
    """A node that runs one of our trained video models."""

    holds: ClassVar[str]
    """The kind of model that its file must hold."""
    model: Weights

    def output_specs(self, inputs: Specs) -> Spec:
        read_header(Path(self.model), self.holds)
        return require(inputs, "in", "video")

    def _module(self, inputs: Specs, **options: Any) -> Callable[..., Any]:
        from hopline.models import storage
        from hopline.models.video.adapter import OnFrames

        return OnFrames(storage.load(Path(self.model)), inputs["in"].colour == RGB, **options)

    def fingerprint(self) -> str:
        return digest(self.model)


class Upscale(_Trained):
    """Doubles the width and height, guided by its own last frame. It starts afresh at a cut."""

    holds = "upscale"
    model: Weights = "upscale"
    """A shipped model, or a file that `hopline train` wrote."""
    steps: Annotated[int, Field(ge=0, le=16)] = 1
    """Euler steps of the flow. 0 leaves only a learned linear filter."""
    past: bool = True
    """Use the last frame. Without it, each frame is enlarged by itself."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = super().output_specs(inputs)
        return spec.resized(2 * spec.size[0], 2 * spec.size[1])

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return self._module(inputs, steps=self.steps, past=self.past)


class VideoDenoise(_Trained, RemovesPictureNoise):
    """Removes camera noise, at a strength that it measures. It starts afresh at a cut."""

    holds = "video-denoise"
    model: Weights = "video-denoise"
    """A shipped model, or a file that `hopline train` wrote."""

    def takes_planes(self, inputs: Specs) -> bool:
        return True

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import storage
        from hopline.models.video.adapter import OnPlanes

        if inputs["in"].in_planes:
            return OnPlanes(storage.load(Path(self.model)))
        return self._module(inputs)

    def as_in_version_1(self) -> Node:
        return with_weights_of_version_1(self, "model")


class OpticalFlow(BuiltIn):
    """Gives features of (2, height, width): how far right and down each pixel was a frame ago.

    It is Lucas and Kanade's method, from coarse to fine.
    """

    levels: Annotated[int, Field(ge=0, le=6)] = 3
    """Each level doubles the fastest motion that it follows: about 30 pixels a frame at 3."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = require(inputs, "in", "video")
        return Spec("features", spec.rate, (2, *spec.shape[1:]))

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.video.adapter import optical_flow

        return lambda frames: optical_flow(frames, inputs["in"].colour == RGB, self.levels)


class Warp(BuiltIn, BlocksTransparency):
    """Moves pixels along a flow. Given the frame before, it predicts the present one."""

    input_ports = ("in", "flow")

    def output_specs(self, inputs: Specs) -> Spec:
        spec, flow = require(inputs, "in", "video"), require(inputs, "flow", "features")
        if (flow.shape, flow.rate) != ((2, *spec.shape[1:]), spec.rate):
            fix = "Connect an `optical_flow` of the same size and rate."
            raise Mismatch("flow", f"a flow for {spec}", str(flow), fix)
        return spec

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.video.adapter import warp

        return warp
