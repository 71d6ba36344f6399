"""Nodes that run the user's own PyTorch module."""

from __future__ import annotations

import copy
import functools
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, ValidationInfo, WithJsonSchema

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
from hopline.graph.registry import load_object
from hopline.graph.spec import Spec, unit_rate
from hopline.nodes.weights import require_same_weights
from hopline.program.value import Array
from hopline.units import Duration, Rate

if TYPE_CHECKING:
    from torch import Tensor, nn

    from hopline.models.user.layouts import Adapter


def _module_or_name(module: Any, info: ValidationInfo) -> str | nn.Module:
    if isinstance(module, str):
        where, _, name = module.rpartition(":")
        return f"{locate(where, info)}:{name}" if where.endswith(".py") else module
    from torch import nn

    if not isinstance(module, nn.Module):
        raise ValueError("write net.py:Net or package.module:Net, or give an nn.Module")
    return module


def checked_layout(letters: str) -> str:
    letters = letters.upper()
    is_video = bool(set(letters) & set("HW"))
    if is_video or letters == "BC":  # a model of single pictures takes time as its batch
        known, has_time = "BCTHW", "T" in letters or "B" in letters
    else:
        known, has_time = "BCFT", "T" in letters
    if not has_time or len(set(letters)) < len(letters) or set(letters) - set(known):
        raise ValueError(
            "use T for time, with any of B (batch), C (channels) and F (bins), or H and W for video"
        )
    return letters


ModuleOrName = Annotated[Any, AfterValidator(_module_or_name), WithJsonSchema({"type": "string"})]
Layout = Annotated[str, AfterValidator(checked_layout)]
Channels = Annotated[int, Field(ge=1)]


def load_model(
    reference: str | nn.Module, args: Mapping[str, Any], weights: Path | None
) -> nn.Module:
    """Ready for inference. `reference` is a module, or names one, or its class or factory."""
    from torch import nn

    from hopline.models.user.weights import for_inference, load_weights

    found = load_object(reference) if isinstance(reference, str) else reference
    try:
        model = found if isinstance(found, nn.Module) else found(**args)
    except Exception as error:
        raise HoplineError(
            f"making {reference} failed: {type(error).__name__}: {error}\nCheck its args."
        ) from error
    if not isinstance(model, nn.Module):
        raise HoplineError(
            f"{reference} gives a {type(model).__name__}.\nIt must give an nn.Module."
        )
    if weights is not None:
        if model is found:  # other nodes may name the same object, with other weights
            model = copy.deepcopy(model)
        load_weights(model, weights)
    return for_inference(model)


def _noise(spec: Spec, steps: int, rng: np.random.Generator) -> Array:
    return (0.1 * rng.standard_normal((*spec.shape, steps))).astype(spec.dtype)


def _examples(specs: list[Spec]) -> list[Tensor]:
    """Of the same duration, about a tenth of a second, in a length that most strides divide."""
    import torch

    rate, rng = unit_rate(specs), np.random.default_rng(0)
    units = 2 ** math.ceil(math.log2(max(float(rate) / 10, 16)))
    return [torch.tensor(_noise(spec, int(units * spec.rate / rate), rng)) for spec in specs]


class UserModel(Node):
    """The parameters that say which module to run, and how it lays out its tensors."""

    module: ModuleOrName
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
    channels: Channels | list[Channels] = 1
    """The channels that it takes at once, or a list of them for its inputs.
    A mono model runs once for each."""
    output: int | str = 0
    """Which result to take, if it returns a tuple or a dict."""

    def __post_init__(self) -> None:
        if self.args and not isinstance(self.module, str):
            raise ValueError("its module is already made, so it takes no `args`")

    @functools.cached_property
    def _model(self) -> nn.Module:
        return load_model(self.module, self.args or {}, self.weights)

    def _channels(self, inputs: Specs) -> list[int]:
        if isinstance(self.channels, int):
            return [self.channels] * len(inputs)
        if len(self.channels) != len(inputs):
            raise HoplineError(
                f"it has {len(inputs)} input(s), but channels lists {len(self.channels)}.\n"
                "Give a number for each."
            )
        return self.channels

    def _adapted(self, inputs: Specs) -> Adapter:
        from hopline.models.user.layouts import Adapter

        if "H" in self.layout:
            raise HoplineError(f"layout {self.layout} is for video.\nConnect it to some.")
        channels = self._channels(inputs)
        return Adapter(self._model, self.layout, self.out_layout, channels, self.output)

    def _require_fit(self, inputs: Specs) -> None:
        channels = dict(zip(inputs, self._channels(inputs), strict=True))
        for port, spec in inputs.items():
            require(inputs, port, rate=self.rate)
            if spec.kind == "video":
                fix = "Video needs a `torch` node whose inputs are all video."
                raise Mismatch(port, "audio or frames of it", "video", fix)
            if spec.channels % channels[port]:
                fix = "Match them with `merge`, `split` or `downmix`."
                raise Mismatch(port, f"{channels[port]} channels", str(spec.channels), fix)
        groups = {port: spec.channels // channels[port] for port, spec in inputs.items()}
        # The first axis of features without bins may hold values, such as a pose's, not channels.
        has_channels = all(
            spec.kind == "audio" or len(spec.shape) > 1 or groups[port] == 1
            for port, spec in inputs.items()
        )
        if len(set(groups.values()) - ({1} if has_channels else set())) > 1:
            counts = [spec.channels for spec in inputs.values()]
            raise HoplineError(
                f"its inputs have {counts} channels or values, so they fill batches of "
                f"{list(groups.values())}.\nSay how many of each the model takes at once, as in  "
                f"channels: {counts}, or match them with `merge`, `split` or `downmix`."
            )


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

    def output_specs(self, inputs: Specs) -> None:
        """Only checks the inputs. The planner traces the module to find its outputs."""
        if next(iter(inputs.values())).kind == "video":
            for port in inputs:
                require_rgb(inputs, port)
        else:
            self._require_fit(inputs)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.user.layouts import FrameAdapter

        if next(iter(inputs.values())).kind != "video":
            adapter = self._adapted(inputs)
            has_batch = [spec.channels for spec in inputs.values()] != adapter.channels
            if len(inputs) > 1 and has_batch and adapter.is_batched:
                adapter.keep_batch_only_if_exact(_examples(list(inputs.values())))
            return adapter
        layout = "BCHW" if self.layout == "BCT" else self.layout
        if not set(layout) >= set("CHW"):
            raise HoplineError(f"layout {layout} does not fit video.\nUse BCHW, BCTHW or BTCHW.")
        return FrameAdapter(self._model, layout, self.out_layout, self.output)

    def compiler_options(self) -> dict[str, Any]:
        names = ("max_context", "sinks", "running_stats", "probe_steps")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


class Windowed(UserModel, HostNode):
    """Runs a module that cannot stream on overlapping windows, and crossfades. It runs your Python.

    This is not exact: planning warns with the error, measured on steady and swelling noise.
    """

    window: Duration
    """How much the model sees at once. The latency is this long."""
    overlap: Duration | None = None
    """How much neighbouring windows share: at most half. By default, a quarter."""

    def _sizes(self, inputs: Specs) -> tuple[int, int]:
        """The window and the overlap, in steps."""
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
        spec = inputs["in"]
        window, overlap = self._sizes(inputs)
        if not 2 <= window <= 60 * spec.rate or 2 * overlap > window:
            raise HoplineError(
                "its sizes do not fit.\nKeep window under 60s, and overlap under half of it."
            )
        steady = _noise(spec, 4 * (window - overlap), np.random.default_rng(0))
        # A model that scales by the whole signal's level differs most where that level moves.
        swelling = steady * np.geomspace(0.03, 3, steady.shape[-1], dtype=np.float32)
        error = max(self._error_on(probe, inputs) for probe in (steady, swelling))
        message = (
            f"node '{self.name}' differs from its offline model by {error:.1%} (RMS, on noise)"
        )
        warnings.warn(message, HoplineWarning, stacklevel=2)
        return spec

    def _error_on(self, probe: Array, inputs: Specs) -> float:
        self.open(inputs)
        whole = self._run(probe)
        pieces = np.concatenate([self.process(probe), self.flush()], -1)
        return float(np.linalg.norm(pieces - whole) / (np.linalg.norm(whole) + 1e-20))

    def _run(self, signal: Array) -> Array:
        import torch

        with torch.no_grad():
            result: Array = self._adapter(torch.tensor(signal)).numpy()
        if result.shape != signal.shape:
            raise HoplineError(
                f"its model turns {signal.shape} into {result.shape}.\nIt must keep the shape."
            )
        return result.astype(signal.dtype, casting="same_kind", copy=False)

    def open(self, inputs: Specs) -> None:
        self._adapter = self._adapted(inputs)
        self._hop, self._overlap = self.hop_steps(inputs), self.delay_steps(inputs)
        self._past = np.zeros((*inputs["in"].shape, self._overlap), inputs["in"].dtype)
        self._tail = self._past.copy()  # the end of the last window's result, still to fade out
        self._position = -self._overlap  # where the next window starts

    def process(self, *chunks: Array) -> Array:
        fade = np.sin((np.arange(self._overlap) + 0.5) / max(self._overlap, 1) * np.pi / 2) ** 2
        ready = []
        for start in range(0, chunks[0].shape[-1], self._hop):
            window = np.concatenate([self._past, chunks[0][..., start : start + self._hop]], -1)
            count = window.shape[-1] - self._overlap
            padding = [(0, 0)] * (window.ndim - 1) + [(0, self._hop - count)]  # for the last chunk
            result = self._run(np.pad(window, padding))
            head = result[..., : self._overlap]
            head[:] = head * fade + self._tail * (1 - fade)
            ready.append(result[..., max(-self._position, 0) : count])
            self._past = window[..., count:]
            self._tail = result[..., count : count + self._overlap]
            self._position += count
        return np.concatenate(ready, -1)

    def flush(self) -> Array:
        return self._tail[..., max(-self._position, 0) :]

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            digest.update(tensor.numpy(force=True).tobytes())
        return digest.hexdigest()

    def save(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("_past", "_tail", "_position")}
        return state | {"weights": self._digest}

    def restore(self, saved: dict[str, Any]) -> None:
        require_same_weights(saved, self._digest, self.name)
        super().restore({name: x for name, x in saved.items() if name != "weights"})
