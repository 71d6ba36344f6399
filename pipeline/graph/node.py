"""The node contract. A node's annotated attributes are its parameters."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo

from hopline.errors import HoplineError
from hopline.graph.spec import RGB, Spec
from hopline.program.value import Array
from hopline.runtime.guard import has_run_away
from hopline.units import hertz

if TYPE_CHECKING:
    from torch import Tensor

Specs: TypeAlias = dict[str, Spec]
T = TypeVar("T")
_CONVERTERS = {("audio", "spectrum"): "stft", ("spectrum", "audio"): "istft"}

Live: TypeAlias = Annotated[T, Field(json_schema_extra={"live": True})]
"""Marks a node's parameter as one that can change while the stream runs."""


def locate(path: str | Path, info: ValidationInfo) -> Path:
    """Makes a path absolute: from the folder of the file that gave it, or else the working one."""
    folder: Path = (info.context or {}).get(info.field_name, Path())
    return (folder / Path(path).expanduser()).absolute()


RelativePath: TypeAlias = Annotated[Path, AfterValidator(locate)]


class Mismatch(HoplineError):
    """An input is not what the node needs. The planner adds the names and the line."""

    def __init__(self, port: str, needs: str, gets: str, fix: str) -> None:
        super().__init__(f"needs {needs}, but gets {gets}.\n{fix}")
        self.port, self.needs, self.gets, self.fix = port, needs, gets, fix


def require(inputs: Specs, port: str, kind: str | None = None, rate: Any = None) -> Spec:
    """The port's spec, if it has this kind and this sample rate."""
    spec = inputs[port]
    if kind and spec.kind != kind:
        fix = f"Connect a node that gives {kind}."
        if converter := _CONVERTERS.get((spec.kind, kind)):
            fix = f"Add before it:  {converter}: {{type: {converter}}}"
        raise Mismatch(port, kind, spec.kind, fix)
    if rate and spec.sample_rate != rate:
        name = "narrow" if rate < spec.sample_rate else "widen"
        place = "its stft" if spec.framing else "it"
        fix = f"Add before {place}:  {name}: {{type: resample, rate: {rate}}}"
        raise Mismatch(port, hertz(rate), hertz(spec.sample_rate), fix)
    return spec


def require_rgb(inputs: Specs, port: str) -> Spec:
    spec = require(inputs, port, "video")
    if spec.colour != RGB:
        raise Mismatch(port, RGB, str(spec.colour), "Add before it:  rgb: {type: colour, to: rgb}")
    return spec


@dataclass_transform(kw_only_default=True)
class Node:
    """One box of a graph. To write your own, subclass `TensorNode` or `HostNode`.

    Each subclass becomes a dataclass. Its annotated attributes are its parameters, which the graph
    checks against their annotations, and their docstrings are its manual.
    """

    input_ports: ClassVar[tuple[str, ...] | None] = ("in",)
    """The names of its input ports. None takes any number, as a list."""
    references: ClassVar[tuple[str, ...]] = ()
    """Parameters that name another node, whose spec then comes with those of the inputs."""

    __pydantic_config__ = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
    )

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]
    name = ""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False)

    def output_specs(self, inputs: Specs) -> Spec | Specs | None:
        """One spec, or one for each named port. Raise `HoplineError` if the inputs do not fit."""
        return next(iter(inputs.values()))

    def check_setting(self) -> None:
        """Called on a copy with a live parameter's new value. Raise `HoplineError` to refuse."""

    def state_bytes(self, inputs: Specs) -> int:
        """What it keeps between chunks, as far as is known before anything is compiled."""
        return 0

    def changes_nothing(self, inputs: Specs) -> bool:
        """If true, the planner leaves the node out."""
        return False

    def takes_planes(self, inputs: Specs) -> bool:
        """Whether it also takes video that is `in_planes`, and in any kind of YCbCr."""
        return False

    def as_in_version_1(self) -> Node:
        """Itself, or a copy with the defaults that state of version 1 was saved with."""
        return self


class TensorNode(Node):
    """A node that is an offline module. The compiler streams it, fused with its neighbours."""

    holds_attributes = False
    """Set by the builder, for an object that came with more than its parameters."""

    def build(self, inputs: Specs) -> Callable[..., Any]:
        """The module: a whole signal in for each input port, time last; one out for each output."""
        raise NotImplementedError(f"{type(self).__name__} must define build()")

    def output_specs(self, inputs: Specs) -> Spec | Specs | None:
        """By default None, which tells the planner to find them by tracing the module."""
        return None

    def live(self, parameter: str, like: Tensor) -> Tensor:
        """A `Live` parameter's value at each step of `like`, for use inside the module."""
        from hopline.primitives import control

        return control(like, f"{self.name}.{parameter}", float(getattr(self, parameter)))

    @property
    def weights_parameter(self) -> str:
        """The parameter that `Stream.load_weights` gives another file."""
        return "weights" if "weights" in self.__dataclass_fields__ else "model"

    def giving(self, ports: Collection[str]) -> TensorNode:
        """Itself, or a copy that makes only these outputs. `out` stands for its bare name."""
        return self

    def compiler_options(self) -> dict[str, Any]:
        """Any of `streamify`'s max_context, sinks, running_stats and probe_steps."""
        return {}

    def fingerprint(self) -> str | None:
        """All that the module depends on beyond its parameters. Without one, no start is cached."""
        return None


class HostNode(Node):
    """A node that is plain Python over NumPy chunks, time last. Each stream has its own copy."""

    slow: ClassVar[bool] = False
    """Live, run on a thread of its own behind a bounded queue, so that it cannot stall audio."""
    backlog_seconds: ClassVar[float] = 5
    """How much may wait for a slow node, besides the newest chunk. Older chunks are dropped."""
    in_step: ClassVar[bool] = True
    """If false, each input's chunk is whatever has come, perhaps nothing, whatever the rates."""
    takes_deep_video: ClassVar[bool] = False
    """Whether it also takes frames of float32 in 0..1, which files of over 8 bits give."""
    if TYPE_CHECKING:
        runs_in_pool: bool = dataclasses.field(init=False)
        runs_on_backend: str = dataclasses.field(init=False)
        runs_on_threads: int | None = dataclasses.field(init=False)
        runs_on_files: bool = dataclasses.field(init=False)
        _ramps: Mapping[str, Any] = dataclasses.field(init=False)
        runs_live: bool = dataclasses.field(init=False)
    else:
        _ramps, runs_live, runs_on_files = {}, False, True
        runs_in_pool, runs_on_backend, runs_on_threads = False, "auto", None

    def hop_steps(self, inputs: Specs) -> int:
        """Chunks come in whole multiples of this many steps, until the last."""
        return 1

    def delay_steps(self, inputs: Specs) -> int:
        """How many input steps the node holds back until later chunks or `flush`."""
        return 0

    def open(self, inputs: Specs) -> None:
        """Called before the first chunk. If it returns, `close` will be called."""

    def process(self, *chunks: Any) -> Any:
        """Takes a chunk for each input port, valid only during the call. Returns what is ready."""
        raise NotImplementedError(f"{type(self).__name__} must define process()")

    def live(self, parameter: str, steps: int) -> Array:
        """A `Live` parameter's next values, one for each step of the first input."""
        values = np.full(steps, getattr(self, parameter), np.float32)
        if ramp := self._ramps.get(f"{self.name}.{parameter}"):
            ramp.forget_buffer()
            ramp.fill(values, steps)
        return values

    def setting(self, parameter: str) -> Any:
        """The present value of a `Live` parameter that is text, and so is not ramped."""
        held = self._ramps.get(f"{self.name}.{parameter}")
        return held.target if held else getattr(self, parameter)

    def flush(self) -> Any:
        """Returns what was held back, or None."""
        return None

    def close(self) -> None:
        """Called once, however the stream ends."""

    def save(self) -> dict[str, Any]:
        """The arrays that `restore` needs. By default, the attributes that `open` added."""
        fixed = {"name", *vars(HostNode), *self.__dataclass_fields__}
        return {name: value for name, value in vars(self).items() if name not in fixed}

    def restore(self, saved: dict[str, Any]) -> None:
        """Takes what `save` gave, all as arrays. By default, numbers become numbers again."""
        vars(self).update({name: _restored(x, vars(self).get(name)) for name, x in saved.items()})

    def recover(self) -> None:
        """Called when it has given NaN. By default, non-finite arrays of `save` become zeros."""
        saved = self.save()
        arrays = {
            name: np.asarray(x)
            for name, x in saved.items()
            if isinstance(x, np.ndarray | np.floating | float)
        }
        zeroed = {name: np.zeros_like(x) for name, x in arrays.items() if has_run_away([x])}
        if not zeroed:
            return
        if type(self).restore is HostNode.restore:
            self.restore(zeroed)
        else:  # a `restore` of its own expects all that `save` gave
            self.restore({name: np.array(x) for name, x in (saved | zeroed).items()})


def _restored(array: Array, present: Any) -> Any:
    """An attribute in the type that it was saved from. Version 1 let lists and tuples be saved."""
    if array.ndim and isinstance(present, list | tuple):
        return array.tolist() if isinstance(present, list) else tuple(array.tolist())
    if array.ndim or (isinstance(present, np.ndarray) and not present.ndim):
        return array
    is_python_number = np.asarray(array.item()).dtype == array.dtype
    return array.item() if is_python_number else array[()]


class Source(Node):
    """Where a graph takes its input."""

    input_ports = ()
    kinds: ClassVar[tuple[str, ...]] = ("audio",)
    """The kinds of signal that it can take. Of those that a file has, it takes the first."""

    def own_spec(self, channels: int) -> Spec | None:
        """Overridden where the node sets the rate instead of the caller, as with tokens."""
        return None


class Sink(Node):
    """Where a graph gives its output."""

    kinds: ClassVar[tuple[str, ...]] = ("audio",)

    def takes_planes(self, inputs: Specs) -> bool:
        return "video" in self.kinds


class FeatureInput(Node):
    """Passes features on. Where a graph is given features, they come in here instead."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = require(inputs, "in", "features")
        if not spec.framing or len(spec.shape) != 2:
            raise Mismatch(
                "in", "frames of an stft", str(spec), "Put it after `mel` or `magnitude`."
            )
        return spec

    def changes_nothing(self, inputs: Specs) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class Solver:
    """How a flow node spends its compute.

    It calls its network once at each of `call_times`. That network is the submodule `scope`, and
    has state of its own for each call.
    """

    steps: int
    scope: str
    call_times: tuple[float, ...]
    is_users: bool = False
    """Whether the network is a user's own, and not part of one of Hopline's models."""
    in_blocks: bool = False
    """Whether it solves for one block after another. All calls then share one state."""

    @property
    def fewest_steps(self) -> int:
        """Our models have an estimate to give without their flow. A bare network has only noise."""
        return 1 if self.is_users else 0


class Degradable(TensorNode):
    """A node with a `steps` parameter that a caller or overload may lower while it runs."""

    def solver_plan(self) -> Solver:
        raise NotImplementedError

    def with_steps(self, steps: int) -> Degradable:
        node = copy.copy(self)
        vars(node)["steps"] = steps
        return node
