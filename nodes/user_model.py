"""The `torch` node, and what it shares with `windowed`: how a user's module is called."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import (
    Mismatch,
    Node,
    RelativePath,
    Specs,
    require,
    require_rgb,
)
from hopline.graph.spec import Spec, unit_rate
from hopline.nodes.user_parameters import (
    ChannelCounts,
    Layouts,
    ModuleOrName,
    OutLayout,
    Rates,
    SourceNames,
    State,
    TakesCompilerOptions,
    for_each_input,
    is_picture,
    load_model,
)
from hopline.program.value import Array

if TYPE_CHECKING:
    from torch import Tensor, nn

    from hopline.models.user.layouts import Adapter


def noise_like(spec: Spec, steps: int, rng: np.random.Generator) -> Array:
    if spec.kind == "video":
        return rng.random((*spec.shape, steps), np.float32)
    return (0.1 * rng.standard_normal((*spec.shape, steps))).astype(spec.dtype)


def _examples(specs: list[Spec], units: int | None = None) -> list[Tensor]:
    """Of one duration: by default about 0.1 s, in a length that most strides divide."""
    import torch

    rate, rng = unit_rate(specs), np.random.default_rng(0)
    units = units or 2 ** math.ceil(math.log2(max(float(rate) / 10, 16)))
    return [torch.tensor(noise_like(spec, int(units * spec.rate / rate), rng)) for spec in specs]


class UserModel(Node):
    """The parameters that say which module to run, and how it lays out its tensors."""

    module: ModuleOrName
    """`net.py:Net` or `package.module:Net`: a class, or a function that returns the model.
    Or a saved model: ONNX, `.pt2` or TorchScript."""
    inputs: list[str] | None = None
    """The tensors of an ONNX file at which to start, by name. By default, its own inputs."""
    outputs: list[str] | None = None
    """The tensors of an ONNX file at which to end."""
    args: dict[str, Any] | None = None
    """Keyword arguments to make it with."""
    weights: RelativePath | None = None
    """A safetensors file or a PyTorch checkpoint. Every weight must match."""
    rate: Rates = None
    """The sample rate that it was trained at, or a list with one or null for each input.
    Any other is refused."""
    layout: Layouts = "BCT"
    """The axes of its input, or a list with those of each: batch, channels, bins (F) and time.
    Without F, bins go on C.

    Video has BCHW for a model of single pictures, which is its default, or BCTHW or BTCHW."""
    out_layout: OutLayout | list[OutLayout] | dict[int | str, OutLayout] | None = None
    """The axes of its results, where they differ from the first input's: one for all, a list, or
    a dict by their names. S is an axis of sources."""
    channels: ChannelCounts = 1
    """The channels that it takes at once, or a list of them for its inputs.
    A mono model runs once for each."""
    output: int | str = 0
    """The result that the node's bare name stands for, if it returns a tuple or a dict."""
    sources: SourceNames | None = None
    """A port's name for each place on the axis S. By default they are numbered from 0."""

    def __post_init__(self) -> None:
        if self.args and not isinstance(self.module, str):
            raise ValueError("its module is already made, so it takes no `args`")
        if self.weights and isinstance(self.module, Path):
            raise ValueError("its file is a whole model, so it takes no `weights`")
        if (self.inputs or self.outputs) and not isinstance(self.module, Path):
            raise ValueError(
                "`inputs` and `outputs` cut an ONNX file. To pick a result, use `output`"
            )

    @functools.cached_property
    def _model(self) -> nn.Module:
        if isinstance(self.module, Path):
            from hopline.compiler import importers

            return importers.load_model(self.module, self.inputs, self.outputs)
        return load_model(self.module, self.args or {}, self.weights)

    def input_layouts(self, inputs: Specs) -> list[str]:
        """The layout that each input is given in."""
        layouts = for_each_input(inputs, "layout", self.layout)
        if self.layout == "BCT":
            layouts = ["BCHW" if is_picture(spec) else "BCT" for spec in inputs.values()]
        several = "Give a list, with a layout for each input." if len(inputs) > 1 else ""
        for layout, spec in zip(layouts, inputs.values(), strict=True):
            if is_picture(spec) and not set(layout) >= set("CHW"):
                fix = f"Use BCHW, BCTHW or BTCHW. {several}".strip()
                raise HoplineError(f"layout {layout} does not fit video.\n{fix}")
            if not is_picture(spec) and not set("T") <= set(layout) <= set("BCFT"):
                fix = several or "Connect it to some."
                raise HoplineError(f"layout {layout} is for video.\n{fix}")
        return layouts

    def _adapted(self, inputs: Specs, ports: tuple[str, ...] = ("out",)) -> Adapter:
        from hopline.models.user.layouts import Adapter

        written = self.out_layout
        return Adapter(
            self._model,
            self.input_layouts(inputs),
            dict(enumerate(written)) if isinstance(written, list) else written,
            for_each_input(inputs, "channels", self.channels),
            self.output,
            self.sources or (),
            ports,
        )

    def _require_fit(self, inputs: Specs) -> None:
        rates = for_each_input(inputs, "rate", self.rate)
        for index, (port, spec) in enumerate(inputs.items()):
            # One rate is that of the sound, and says nothing of the poses that come with it.
            is_meant = isinstance(self.rate, list) or spec.kind == "audio" or spec.framing
            if spec.kind == "video":
                require_rgb(inputs, port)
            elif is_meant or index == 0:
                require(inputs, port, rate=rates[index])
        self.input_layouts(inputs)
        self._require_groups(inputs)

    def _require_groups(self, given: Specs) -> None:
        """Each input's channels must fill one batch of the same size, or else a single item."""
        channels = dict(zip(given, for_each_input(given, "channels", self.channels), strict=True))
        inputs = {port: spec for port, spec in given.items() if not is_picture(spec)}
        for port, spec in inputs.items():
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
            counts = [spec.channels for spec in given.values()]
            raise HoplineError(
                f"its inputs have {counts} channels or values, so they fill batches of "
                f"{list(groups.values())}.\nSay how many of each the model takes at once, as in  "
                f"channels: {counts}, or match them with `merge`, `split` or `downmix`."
            )


class Torch(UserModel, TakesCompilerOptions):
    """Streams your own offline module, exactly. Video comes as RGB in 0..1. It runs your Python.

    Each member of a tuple or a dict that it returns is an output port, and so is each source.
    """

    input_ports = None
    state: State | None = None
    """For `y, h = model(x, h)`: the shape of `h`, or a list with the shape of each state.
    They start as zeros."""
    block: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """The steps of its first input that such a model takes in one call, if that matters."""

    ports_read = tuple[str, ...](["out"])

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block and not self.state:
            raise ValueError("`block` goes with `state`. Add that, or remove it")

    @property
    def weights_parameter(self) -> str:
        return "module" if isinstance(self.module, Path) else "weights"

    def giving(self, ports: Collection[str]) -> Torch:
        """Only these results leave the module, so that no other can keep it from streaming."""
        in_order = tuple(sorted(ports, key=lambda port: (port != "out", port)))
        if in_order == self.ports_read:
            return self
        node = copy.copy(self)
        node.ports_read = in_order
        return node

    def output_specs(self, inputs: Specs) -> None:
        """Only checks the inputs. The planner traces the module to find its outputs."""
        self._require_fit(inputs)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        adapter = self._adapted(inputs, self.ports_read)
        if self.state:
            self._hand_state_to(adapter, self.state, list(inputs.values()))
        has_batch = [spec.channels for spec in inputs.values()] != adapter.channels
        if len(inputs) > 1 and has_batch and adapter.is_batched:
            adapter.keep_batch_only_if_exact(_examples(list(inputs.values())))
        return adapter

    def _hand_state_to(self, adapter: Adapter, state: list[Any], specs: list[Spec]) -> None:
        """A state's shape fixes the size of the batch, so each group of channels gets a call."""
        import torch

        from hopline.compiler.explicit_state import InBlocks, with_state

        steps_per_unit = int(specs[0].rate / unit_rate(specs))
        if self.block and self.block % steps_per_unit:
            raise HoplineError(
                f"a block of {self.block} steps holds no whole number of the other inputs' steps."
                f"\nGive a multiple of {steps_per_unit}."
            )
        example = adapter.arguments(_examples(specs, self.block and self.block // steps_per_unit))
        time_axes = [layout.index("T") for layout in adapter.layouts]
        made = (
            torch.zeros(x) if isinstance(x, list | tuple) else torch.as_tensor(x) for x in state
        )
        pieces = tuple(map(adapter.in_precision, made))
        first = pieces if len(pieces) > 1 else pieces[0]
        try:
            adapter.model = with_state(adapter.model, example, time_axes, first)
        except HoplineError as error:
            if self.block:
                raise
            raise HoplineError(f"{error}\nIf it takes only one length, set block.") from error
        adapter.is_batched = False
        if isinstance(adapter.model, InBlocks) and not self.block:
            raise HoplineError(
                "its model has to be called on one block after another.\n"
                "Set block to the steps that it takes in one call."
            )
