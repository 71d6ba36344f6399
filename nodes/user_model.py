"""Nodes that run the user's own PyTorch module."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.node import (
    HostNode,
    Mismatch,
    Node,
    RelativePath,
    Specs,
    TensorNode,
    locate,
    require,
    require_rgb,
)
from hopline.graph.spec import Spec
from hopline.program.value import Array
from hopline.units import Duration, Rate

if TYPE_CHECKING:
    from torch import nn


def _located(reference: str, info: ValidationInfo) -> str:
    where, _, name = reference.rpartition(":")
    return f"{locate(where, info)}:{name}" if where.endswith(".py") else reference


def _layout(letters: str) -> str:
    letters = letters.upper()
    is_video = bool(set(letters) & set("HW"))
    known, needed = ("BCTHW", "BT") if is_video or letters == "BC" else ("BCFT", "T")
    if (
        not set(letters) & set(needed)
        or len(set(letters)) < len(letters)
        or set(letters) - set(known)
    ):
        raise ValueError(
            "use T for time, with any of B (batch), C (channels) and F (bins), or H and W for video"
        )
    return letters


Layout = Annotated[str, AfterValidator(_layout)]


class UserModel(Node):
    module: Annotated[str, AfterValidator(_located)]
    """`net.py:Net` or `package.module:Net`: a class, or a function that returns the model."""
    args: dict[str, Any] | None = None
    """Keyword arguments to make it with."""
    weights: RelativePath | None = None
    """A safetensors file or a PyTorch checkpoint. Every weight must match."""
    rate: Rate | None = None
    """The sample rate that it was trained at. Any other is refused."""
    layout: Layout = "BCT"
    """The axes of its input: batch, channels, bins (F) and time. Without F, bins go on C.

    Video has BCHW for a model of single pictures, which is its default, or BCTHW or BTCHW."""
    out_layout: Layout | None = None
    """The axes of its output, where they differ."""
    channels: Annotated[int, Field(ge=1)] = 1
    """The channels that it takes at once. A mono model runs once for each."""
    output: int | str = 0
    """Which result to take, if it returns a tuple or a dict."""

    @functools.cached_property
    def _model(self) -> nn.Module:
        from hopline.nodes.adapter import load_model

        return load_model(self.module, self.args or {}, self.weights)

    @functools.cached_property
    def _adapter(self) -> nn.Module:
        from hopline.nodes.adapter import Adapter

        if "H" in self.layout:
            raise HoplineError(f"layout {self.layout} is for video.\nConnect it to some.")
        return Adapter(self._model, self.layout, self.out_layout, self.channels, self.output)

    def _require_fit(self, inputs: Specs) -> None:
        for port, spec in inputs.items():
            require(inputs, port, rate=self.rate)
            if spec.channels % self.channels:
                fix = "Match them with `merge`, `split` or `downmix`."
                raise Mismatch(port, f"{self.channels} channels", str(spec.channels), fix)


class Torch(UserModel, TensorNode):
    """Streams your own offline module, exactly. Video comes as RGB in 0..1. It runs your Python."""

    input_ports = None
    max_context: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """The steps that unbounded causal attention keeps."""
    sinks: Annotated[int, Field(ge=0, le=2**20)] = 0
    """The first steps that such attention keeps as well."""
    running_stats: bool = False
    """Replace statistics of the whole signal with those of the signal so far."""
    probe_steps: Annotated[int, Field(ge=1, le=2**24)] | None = None
    """Trace at this length too, to reach past a long attention window."""

    def output_specs(self, inputs: Specs) -> Spec | Specs:
        if next(iter(inputs.values())).kind == "video":
            for port in inputs:
                require_rgb(inputs, port)
        else:
            self._require_fit(inputs)
        return super().output_specs(inputs)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.nodes.adapter import FrameAdapter

        if next(iter(inputs.values())).kind != "video":
            return self._adapter
        layout = "BCHW" if self.layout == "BCT" else self.layout
        if not set(layout) >= set("CHW"):
            raise HoplineError(f"layout {layout} does not fit video.\nUse BCHW, BCTHW or BTCHW.")
        return FrameAdapter(self._model, layout, self.out_layout, self.output)

    def compiler_options(self) -> dict[str, Any]:
        names = ("max_context", "sinks", "running_stats", "probe_steps")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


class Windowed(UserModel, HostNode):
    """Runs a module that cannot stream on overlapping windows, and crossfades. It runs your Python.

    This is not exact: planning warns with the error, measured on noise.
    """

    window: Duration
    """How much the model sees at once. The latency is this long."""
    overlap: Duration | None = None
    """How much neighbouring windows share: at most half. By default, a quarter."""

    def _sizes(self, inputs: Specs) -> tuple[int, int]:
        rate = inputs["in"].rate
        overlap = self.window / 4 if self.overlap is None else self.overlap
        return round(self.window * rate), int(overlap * rate)

    def hop_steps(self, inputs: Specs) -> int:
        window, overlap = self._sizes(inputs)
        return window - overlap

    def delay_steps(self, inputs: Specs) -> int:
        return self._sizes(inputs)[1]

    def output_specs(self, inputs: Specs) -> Spec:
        self._require_fit(inputs)
        if inputs["in"].kind == "video":
            raise Mismatch("in", "audio or frames of it", "video", "Use a `torch` node.")
        spec, (window, overlap) = inputs["in"], self._sizes(inputs)
        if not 2 <= window <= 60 * spec.rate or 2 * overlap > window:
            raise HoplineError(
                "its sizes do not fit.\nKeep window under 60s, and overlap under half of it."
            )
        probe = 0.1 * np.random.default_rng(0).standard_normal(
            (*spec.shape, 4 * (window - overlap))
        )
        probe = probe.astype(spec.dtype)
        whole = self._run(probe)
        self.open(inputs)
        pieces = np.concatenate([self.process(probe), self.flush()], -1)
        error = np.linalg.norm(pieces - whole) / (np.linalg.norm(whole) + 1e-20)
        message = (
            f"node '{self.name}' differs from its offline model by {error:.1%} (RMS, on noise)"
        )
        warnings.warn(message, HoplineWarning, stacklevel=2)
        return spec

    def _run(self, signal: Array) -> Array:
        import torch

        with torch.no_grad():
            result: Array = self._adapter(torch.tensor(signal)).numpy()
        if result.shape != signal.shape:
            raise HoplineError(
                f"its model turns {signal.shape} into {result.shape}.\nIt must keep the shape."
            )
        return result

    def open(self, inputs: Specs) -> None:
        self._hop, self._overlap = self.hop_steps(inputs), self.delay_steps(inputs)
        self._past = np.zeros((*inputs["in"].shape, self._overlap), inputs["in"].dtype)
        self._tail, self._position = self._past.copy(), -self._overlap

    def process(self, *chunks: Array) -> Array:
        fade = np.sin((np.arange(self._overlap) + 0.5) / max(self._overlap, 1) * np.pi / 2) ** 2
        ready = []
        for start in range(0, chunks[0].shape[-1], self._hop):
            window = np.concatenate([self._past, chunks[0][..., start : start + self._hop]], -1)
            count = window.shape[-1] - self._overlap
            result = self._run(
                np.pad(window, [(0, 0)] * (window.ndim - 1) + [(0, self._hop - count)])
            )
            result[..., : self._overlap] = result[..., : self._overlap] * fade + self._tail * (
                1 - fade
            )
            ready.append(result[..., max(-self._position, 0) : count])
            self._past, self._tail = window[..., count:], result[..., count : count + self._overlap]
            self._position += count
        return np.concatenate(ready, -1)

    def flush(self) -> Array:
        return self._tail[..., max(-self._position, 0) :]

    def save(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_past", "_tail", "_position")}
