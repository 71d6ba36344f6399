"""The user's model and example, as a function from flat tensors to flat tensors."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hopline import model_results, progress
from hopline.compiler.tracing import seeded_noise
from hopline.compiler.tracing.derived_weights import DerivedWeights
from hopline.compiler.tracing.implied import Implied
from hopline.compiler.tracing.portable import Portable, portable
from hopline.errors import HoplineError
from hopline.threads import one_thread

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_LEAST_KEPT_VALUES = 2**15


class CannotCopy(HoplineError):
    """The model holds something like a lock or an open file."""


def modules_in(model: Any) -> list[nn.Module]:
    """Finds the module behind a bound method or a `functools.partial` too."""
    while not isinstance(model, nn.Module):
        model = getattr(model, "__self__", None) or getattr(model, "func", None)
        if model is None:
            return []
    return list(model.modules())


def _tensors_of(module: nn.Module) -> list[Tensor]:
    held = [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
    # transformers builds models on the meta device, and leaves unused attributes there.
    return [tensor for tensor in held if isinstance(tensor, Tensor) and not tensor.is_meta]


def _is_steady(x: Tensor, axis: int) -> bool:
    return bool((x == x.narrow(axis, 0, 1)).all())


class TracedModel:
    """The user's model and its example, ready to be run on inputs of any length.

    Inputs may have different rates, so lengths count *units*: the shortest time in which every
    input has a whole number of steps. With audio of 4096 samples and 16 frames as the example, a
    unit is 256 samples and one frame. With a single input, it is one step.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        example: Any,
        time_axis: Any,
        output: model_results.Output | None = None,
    ) -> None:
        self.output = output
        """The part of the model's result to keep. None keeps all of it."""
        self._model = model = getattr(model, "_orig_mod", model)  # from under torch.compile
        for module in modules_in(model):
            if ".quantized." in type(module).__module__:
                raise HoplineError(
                    f"its {type(module).__name__} layer is quantised, which hides its weights.\n"
                    "Pass the model as it was before, with backend='native+int8'."
                )
        modules = modules_in(model)
        weights = modules[0].parameters() if modules else ()
        self._weights = {id(tensor): nn.Parameter(portable(tensor), False) for tensor in weights}
        self.derived_weights = DerivedWeights()
        self.says_compiling = False
        """Whether `torch.compiler.is_compiling()` is true in traces. It never is offline."""
        self._fails: dict[int | None, bool] = {}  # by length, with None for the example
        self._copies: dict[int, Tensor] = {}  # of buffers, by the original's id
        self.arguments = example if isinstance(example, tuple | list | dict) else (example,)
        # The arguments, flattened. Some leaves are tensors, and the others are passed as they are.
        self.leaves, self._layout = pytree.tree_flatten(self.arguments)
        self.names = [
            pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(self.arguments)
        ]
        self.places = [i for i, x in enumerate(self.leaves) if isinstance(x, Tensor | np.ndarray)]
        # From here on, there is an entry for each tensor. A static one has None as its time axis.
        self.examples = [portable(torch.as_tensor(self.leaves[place])) for place in self.places]
        self.axes = self._time_axes(time_axis)
        self.implied: dict[int, Implied] = {}
        """By place, the leaves that follow from a signal's length: see `implying`."""
        if not self.units:
            raise HoplineError(
                "the example has no steps in time.\n"
                "Pass a tensor that the model accepts, and its time axis as time_axis."
            )
        # How the model nests its outputs. Each run of it sets these.
        self.output_layout: Any = None
        self.output_leaves: list[Any] = []
        if any(x.dtype in _SINGLE for x in self.examples) and self.failure_on_example():
            # NumPy's arrays are float64 unless told otherwise, and most models are not.
            self.examples = [x.to(_SINGLE.get(x.dtype, x.dtype)) for x in self.examples]

    @property
    def _sizes(self) -> list[int | None]:
        examples = zip(self.examples, self.axes, strict=True)
        return [None if axis is None else example.shape[axis] for example, axis in examples]

    @property
    def units(self) -> int:
        """The example's length."""
        return math.gcd(*(size for size in self._sizes if size is not None))

    @property
    def steps_per_unit(self) -> list[int | None]:
        return [size and size // self.units for size in self._sizes]

    def implying(self, implied: dict[int, Implied]) -> TracedModel:
        """A copy that has no inputs at these places, and works out what the model gets there."""
        model = copy.copy(self)
        model.implied, model._fails = implied, {}  # noqa: SLF001
        model.leaves = [None if place in implied else x for place, x in enumerate(self.leaves)]
        model.arguments = pytree.tree_unflatten(model.leaves, self._layout)
        kept = [index for index, place in enumerate(self.places) if place not in implied]
        model.places = [self.places[index] for index in kept]
        model.examples = [self.examples[index] for index in kept]
        model.axes = [self.axes[index] for index in kept]
        return model

    def offline(self, inputs: list[Tensor]) -> list[Tensor]:
        """The model's own outputs."""
        with (
            progress.deferring_interrupts(),
            torch.no_grad(),
            torch.random.fork_rng([]),
            Portable(),
        ):
            return self.fresh()[0](*(x.clone() for x in inputs))

    def failure_on_example(self) -> Exception | None:
        return self._failure_on(self.examples)

    def _failure_on(self, inputs: list[Tensor]) -> Exception | None:
        try:
            self.offline(inputs)
        except Exception as error:
            return error
        return None

    def fails_offline(self, units: int | None = None) -> bool:
        """At this length, or else on the example. Each is tried only once."""
        if units not in self._fails:
            inputs = self.examples if units is None else self.signals(units)
            self._fails[units] = self._failure_on(inputs) is not None
        return self._fails[units]

    def _time_axes(self, time_axis: Any) -> list[int | None]:
        arguments = self.arguments
        names = list(arguments) if isinstance(arguments, dict) else range(len(arguments))
        if isinstance(time_axis, dict):
            time_axis = [time_axis.get(name) for name in names]
        elif not isinstance(time_axis, tuple | list):
            time_axis = [time_axis] * len(names)
        if len(time_axis) != len(names):
            raise HoplineError(
                f"time_axis has {len(time_axis)} entries, but the example has {len(names)}.\n"
                "Give one for each input, with None for a static one."
            )
        by_leaf = [
            axis
            for axis, name in zip(time_axis, names, strict=True)
            for _ in pytree.tree_leaves(arguments[name])
        ]
        axes = []
        for place, example in zip(self.places, self.examples, strict=True):
            axis = by_leaf[place]
            if axis is not None and not -example.ndim <= axis < example.ndim:
                raise HoplineError(
                    f"time_axis {axis} does not exist in an example of shape "
                    f"{tuple(example.shape)}.\nName one of its axes, or None for a static input."
                )
            axes.append(None if axis is None else axis % example.ndim)
        return axes

    @property
    def takes_samples(self) -> bool:
        """Whether an input looks like audio, which needs longer probes than frames or tokens do."""
        return any(
            x.is_floating_point() and x.numel() < 8 * x.shape[axis]
            for x, axis in zip(self.examples, self.axes, strict=True)
            if axis is not None
        )

    @property
    def is_silent(self) -> bool:
        """Whether the example gives only shapes, as one of zeros does."""
        examples = zip(self.examples, self.axes, strict=True)
        return all(_is_steady(x, axis) for x, axis in examples if axis is not None)

    def signals(self, units: int, seed: int = 0) -> list[Tensor]:
        """Inputs of any length, drawn from the example's steps, so they are in its range."""
        generator = torch.Generator().manual_seed(seed)
        drawn = []
        for x, axis, steps in zip(self.examples, self.axes, self.steps_per_unit, strict=True):
            if axis is not None and steps:
                silent = _is_steady(x, axis)
                picks = torch.randint(x.shape[axis], (units * steps,), generator=generator)
                x = x.index_select(axis, picks)
                if silent and (x.is_floating_point() or x.is_complex()):
                    x = x + 0.3 * torch.randn(x.shape, dtype=x.dtype, generator=generator)
            drawn.append(x.clone())
        return drawn

    def unwritten(self, units: int) -> list[Tensor]:
        """Inputs of any length whose values mean nothing, and which take no real memory."""
        return [
            x.new_empty(*x.shape[:axis], units * steps, *x.shape[axis + 1 :])
            if axis is not None and steps
            else x.clone()
            for x, axis, steps in zip(self.examples, self.axes, self.steps_per_unit, strict=True)
        ]

    @property
    def values_per_unit(self) -> int:
        moving = (x for x, axis in zip(self.examples, self.axes, strict=True) if axis is not None)
        return sum(x.numel() for x in moving) // self.units

    def identity(self) -> list[Any]:
        """All that decides the stream. Of an example that runs in time, that is not its values."""
        leaves = list(self.leaves)
        for place, x, axis in zip(self.places, self.examples, self.axes, strict=True):
            leaves[place] = x.clone() if axis is None else (tuple(x.shape), x.dtype, axis)
        settings = [self.output, self.implied, self.says_compiling]
        return [self._model, leaves, self.names, str(self._layout), *settings]

    def _copy_of_buffer(self, buffer: Tensor) -> Tensor:
        """A large buffer's copy serves the next run too, unless the model has written to it."""
        original, kept = portable(buffer), self._copies.get(id(buffer))
        if original.numel() < _LEAST_KEPT_VALUES:
            return original.clone()
        if kept is None or not torch.equal(kept, original):
            kept = self._copies[id(buffer)] = original.clone()
        return kept.detach()

    def _copy_of_model(self) -> Any:
        """It shares the weights, and has buffers of its own."""
        memo: dict[int, Any] = dict(self._weights)
        for module in modules_in(self._model):
            for tensor in _tensors_of(module):
                if id(tensor) not in memo:
                    memo[id(tensor)] = self._copy_of_buffer(tensor)
            # Each module has a dozen empty tables of hooks, which `deepcopy` is slow to copy.
            for held in vars(module).values():
                if type(held) in (OrderedDict, set) and not held:
                    memo[id(held)] = held.copy()
        if isinstance(self._model, torch.jit.ScriptFunction):  # it holds nothing to copy
            memo[id(self._model)] = self._model
        try:
            return copy.deepcopy(self._model, memo)
        except Exception as error:
            raise CannotCopy(
                f"the model cannot be copied ({error}), and Hopline works on a copy.\n"
                "Call its .eval(), and pass a function that calls it: lambda x: model(x)."
            ) from error

    def fresh(self) -> tuple[Callable[..., list[Tensor]], dict[int, str]]:
        """A copy in evaluation mode on the CPU, and the paths of its modules.

        Each run gets its own, so that what a model caches on itself cannot leak between runs.
        """
        model = self._copy_of_model()
        paths = {}
        if modules := modules_in(model):  # a plain function has none
            root = modules[0].eval()
            paths = {id(module): path for path, module in root.named_modules()}

        def run(*inputs: Tensor) -> list[Tensor]:
            given = list(self.leaves)
            for place, tensor in zip(self.places, inputs, strict=True):
                given[place] = tensor
            for place, implied in self.implied.items():
                given[place] = implied.value(given)
            arguments = pytree.tree_unflatten(given, self._layout)
            with one_thread(), seeded_noise.counting_draws():
                result = model(**arguments) if isinstance(arguments, dict) else model(*arguments)
            if self.output is not None:
                result = model_results.picked(result, self.output)
            flat, self.output_layout = model_results.flattened(result)
            self.output_leaves = [Tensor if isinstance(y, Tensor) else None for y in flat]
            return [y for y in flat if isinstance(y, Tensor)]

        return run, paths
