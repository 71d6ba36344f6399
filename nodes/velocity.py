"""The part of the `flow` node that runs a user's own velocity network."""

from __future__ import annotations

import copy
import functools
import math
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hopline.errors import HoplineError
from hopline.graph.node import Mismatch, RelativePath, Specs
from hopline.graph.spec import Spec
from hopline.models.flow.solvers import Prediction, Schedule
from hopline.models.flow.tasks import VelocityConfig
from hopline.nodes.user_model import Torch
from hopline.nodes.user_parameters import (
    ChannelCounts,
    Layout,
    Layouts,
    ModuleOrName,
    Rates,
    TakesCompilerOptions,
    for_each_input,
    is_picture,
    load_model,
)
from hopline.units import LOWEST_RATE

if TYPE_CHECKING:
    from torch import nn

_START = "the path's start"  # a port's name that no graph can give
_MOST_NOISE_VALUES = 2**27  # for each step of the first input


class RunsVelocity(TakesCompilerOptions):
    """The parameters that say which network to run, and where its path starts.

    The solver's whole loop becomes the model of a `torch` node, which sees to the layouts.
    """

    velocity: ModuleOrName | None = None
    """Your own network, `velocity(x, t, *inputs)`, in place of `model`. Name it as `net.py:Net`."""
    args: dict[str, Any] | None = None
    """Keyword arguments to make the network with."""
    weights: RelativePath | None = None
    """The network's weights: a safetensors file or a PyTorch checkpoint."""
    rate: Rates = None
    """The sample rate that the network was trained at, or a list of them. Any other is refused."""
    layout: Layouts = "BCT"
    """The axes of the network's inputs, as on a `torch` node. `x` has those of the first."""
    channels: ChannelCounts = 1
    """The channels that the network takes at once, or a list of them for the inputs."""
    predicts: Prediction = "velocity"
    """What the network gives: the velocity, or the point where the path ends."""
    guidance: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Classifier-free guidance. Other than 1, each call is repeated with inputs of zero."""
    sigma: Annotated[float, Field(ge=0)] = 1.0
    """The path starts at the first input plus this much noise."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Picks the noise."""
    noise_shape: (
        Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1, max_length=3)] | None
    ) = None
    """Start from noise alone: [channels], [channels, bins] or [channels, height, width] a step."""
    noise_layout: Layout | None = None
    """The axes of that noise, and so of `x`, where they differ from the first input's."""
    complex_noise: bool | None = None
    """Whether that noise is complex, and the output a spectrum. By default, as the first input."""
    upsample: Annotated[int, Field(ge=1, le=2**16)] = 1
    """The steps of that noise for each step of the first input, as a vocoder needs."""
    block: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """Solve for this many steps of `x` at a time, after the finished ones. `t` is then per step."""

    def __post_init__(self) -> None:
        if self.velocity is None:
            self._require_defaults(*RunsVelocity.__dataclass_fields__, needs="velocity")
        elif self.args and not isinstance(self.velocity, str):
            raise ValueError("its network is already made, so it takes no `args`")
        if self.noise_shape is None:
            self._require_defaults("noise_layout", "complex_noise", "upsample", needs="noise_shape")
        elif math.prod(self.noise_shape) * self.upsample > _MOST_NOISE_VALUES:
            raise ValueError(f"its noise would have over {_MOST_NOISE_VALUES} values a step")

    def _require_defaults(self, *names: str, needs: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(RunsVelocity, name):
                raise ValueError(f"`{name}` goes with `{needs}`. Add that, or remove it")

    @functools.cached_property
    def _velocity_config(self) -> VelocityConfig:
        return VelocityConfig.of(self.weights)

    @functools.cached_property
    def _network(self) -> nn.Module:
        from hopline.models.flow.factoring import factor

        assert self.velocity is not None
        if not (rank := self._velocity_config.rank):
            return load_model(self.velocity, self.args or {}, self.weights)
        factored = copy.deepcopy(load_model(self.velocity, self.args or {}, None))
        factor(factored, rank)
        return load_model(factored, {}, self.weights)

    def network(self) -> nn.Module:
        """The user's module, with its weights."""
        return self._network

    def _path_spec(self, inputs: Specs) -> Spec:
        """Of every point on the path, and so of the output."""
        port, first = next(iter(inputs.items()))
        if self.noise_shape is None:
            if first.kind == "tokens":
                raise Mismatch(port, "a signal to start from", "tokens", "Set noise_shape.")
            return first
        channels, *frame = self.noise_shape
        if not is_picture(first) and len(frame) < 2:  # a mono network runs once for each channel
            channels *= first.channels // for_each_input(inputs, "channels", self.channels)[0]
        shape, rate = (channels, *frame), first.rate * self.upsample
        is_complex = first.kind == "spectrum" if self.complex_noise is None else self.complex_noise
        if len(frame) == 2 and channels == 3 and not is_complex:
            if first.kind == "video":
                return first.but(rate=rate).resized(frame[1], frame[0])
            return Spec.video(rate, frame[1], frame[0])
        speakers = first.speakers if channels == first.channels else None
        if not frame and not is_complex and rate >= LOWEST_RATE:
            return Spec("audio", rate, shape, speakers=speakers)
        kind, dtype = ("spectrum", "complex64") if is_complex else ("features", "float32")
        framing = first.framing if self.upsample == 1 else None
        return Spec(kind, rate, shape, dtype, framing=framing, speakers=speakers)

    def _input_layouts(self, inputs: Specs) -> list[str]:
        """Also refuses inputs that a `torch` node with these settings would refuse."""
        node = Torch(
            module=self._network, rate=self.rate, layout=self.layout, channels=self.channels
        )
        node.output_specs(inputs)
        return node.input_layouts(inputs)

    def _solver_node(self, inputs: Specs, schedule: Schedule) -> tuple[Torch, Specs]:
        """A `torch` node that runs the solver's loop, and its inputs: the start, and then ours."""
        from hopline.models.flow.generator import Generator, takes_conditions

        counts = (0, 1) if len(inputs) == 1 else (len(inputs),)
        if not any(takes_conditions(self._network, count) for count in counts):
            raise HoplineError(
                f"its network does not take x, t and the node's {len(inputs)} input(s).\n"
                "Write forward(self, x, t, ...), with an argument for each input."
            )
        layouts, path = self._input_layouts(inputs), self._path_spec(inputs)
        channels = for_each_input(inputs, "channels", self.channels)
        layout = self.noise_layout or layouts[0]
        if is_picture(path) != ("H" in layout):
            usual = "BCHW" if is_picture(path) else "BCT"
            raise HoplineError(
                f"layout {layout} does not fit noise of shape {self.noise_shape}.\n"
                f"Give the axes of x, as in  noise_layout: {usual}"
            )
        if self.block and "T" not in layout:
            raise HoplineError(
                f"layout {layout} has no axis of time to cut into blocks.\nGive one, as in BCTHW."
            )
        generator = Generator(
            self._network,
            schedule,
            predicts=self.predicts,
            guidance=self.guidance,
            batch_axis=layout.index("B") if "B" in layout else None,
            blocks=(self.block, layout.index("T")) if self.block else None,
        )
        channels = [(self.noise_shape or channels)[0], *channels]
        node = Torch(module=generator, layout=[layout, *layouts], channels=channels)
        return node, {_START: path, **inputs}

    def _velocity_spec(self, inputs: Specs, schedule: Schedule) -> Spec:
        return self._solver_node(inputs, schedule)[1][_START]

    def _velocity_module(self, inputs: Specs, schedule: Schedule) -> nn.Module:
        from hopline.models.flow.generator import FromInput, FromNoise

        node, given = self._solver_node(inputs, schedule)
        solver, path = node.build(given), given[_START]
        if self.noise_shape is None:
            return FromInput(solver, self.sigma, self.seed)
        is_complex = path.kind == "spectrum"
        return FromNoise(solver, self.sigma, self.seed, path.shape, is_complex, self.upsample)
