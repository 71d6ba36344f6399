"""Makes an offline model of one that its caller hands its state: `y, h = model(x, h)`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hopline.compiler.analysis import Analysis
from hopline.compiler.options import Options
from hopline.compiler.rounding import ceil_div
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.traced_model import TracedModel, modules_in
from hopline.errors import HoplineError

_TRIED_BLOCKS = 3


def with_state(model: Callable[..., Any], example: Any, time_axis: Any, state: Any) -> nn.Module:
    """The model, called on one block after another from `state` on. A block is as the example.

    Many such models give the same however the signal is cut. They are called once on the whole of
    it if that can stream, so that their stream need not wait for a block.
    """
    once = _from_state(model, example, time_axis, state)
    traced = TracedModel(once, example, time_axis)
    in_blocks = InBlocks(once, traced)
    signals = traced.signals(_TRIED_BLOCKS * traced.units)
    wanted = TracedModel(in_blocks, example, time_axis).offline(signals)
    found = _outputs(traced, signals)
    if found and all(map(_agree, found, wanted)):
        with contextlib.suppress(HoplineError):
            Analysis(traced, Options())
            return once
    return in_blocks


def _from_state(model: Callable[..., Any], example: Any, time_axis: Any, state: Any) -> FromState:
    """A tuple of states may be one argument, as an LSTM's is, or an argument for each."""
    failures = []
    for is_spread in (False, True) if isinstance(state, tuple | list) else (False,):
        once = FromState(model, state, is_spread)
        failure = TracedModel(once, example, time_axis).failure_on_example()
        if not failure:
            return once
        failures.append(f"{type(failure).__name__}: {failure}")
    raise HoplineError(
        f"the model failed on the example with its state: {'; or '.join(failures)}\n"
        "With state=, the model takes the state after its inputs, and returns the next state after "
        "its outputs, in the same shapes."
    ) from failure


def _outputs(model: TracedModel, inputs: list[Tensor]) -> list[Tensor]:
    """None at all, if the model does not take inputs of this length."""
    try:
        return model.offline(inputs)
    except Exception:
        return []


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or not wanted.is_floating_point():
        return torch.equal(found, wanted)
    return bool((found - wanted).abs().max() <= 1e-5 * wanted.abs().max())


class FromState(nn.Module):
    """Calls the model once, from its first state, and gives its outputs without the last one."""

    def __init__(self, model: Callable[..., Any], state: Any, is_spread: bool) -> None:
        super().__init__()
        self.model = model
        if not isinstance(model, nn.Module):  # the compiler must see the module behind a method
            self.owner = next(iter(modules_in(model)), None)
        self._first = pytree.tree_map_only(
            (Tensor, np.ndarray), lambda x: portable(torch.as_tensor(x)).clone(), state
        )
        self._is_spread = is_spread

    def first_state(self) -> Any:
        """A copy, since the model may write to it."""
        return pytree.tree_map_only(Tensor, torch.clone, self._first)

    def step(self, args: Any, kwargs: dict[str, Any], state: Any) -> tuple[Any, Any]:
        """The outputs, and the next state."""
        given = list(state) if self._is_spread else [state]
        if kwargs:
            parameters = inspect.signature(getattr(self.model, "forward", self.model)).parameters
            names = [name for name in list(parameters)[len(args) :] if name not in kwargs]
            result = self.model(*args, **kwargs, **dict(zip(names, given, strict=False)))
        else:
            result = self.model(*args, *given)
        if not isinstance(result, tuple | list) or len(result) <= len(given):
            raise TypeError("it does not return a tuple of its outputs and then its state")
        outputs, new = result[: -len(given)], result[-len(given) :]
        new = new if self._is_spread else new[0]
        if len(pytree.tree_leaves(new)) != len(pytree.tree_leaves(state)):
            raise TypeError("the state that it returns has other parts than the one that it takes")
        return outputs[0] if len(outputs) == 1 else tuple(outputs), new

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.step(args, kwargs, self.first_state())[0]


class InBlocks(nn.Module):
    """The loop that the model's user would write. The compiler rolls it up like any other."""

    def __init__(self, once: FromState, traced: TracedModel) -> None:
        super().__init__()
        self.once = once
        timed = zip(traced.places, traced.examples, traced.axes, strict=True)
        # By its place among the arguments' leaves, each signal's time axis and the size of a block.
        self._blocks = {at: (axis, x.shape[axis]) for at, x, axis in timed if axis is not None}
        lengths = {1, max(traced.units - 1, 1)}
        self._takes_less = all(_outputs(traced, traced.signals(units)) for units in lengths)
        first, (axis, _) = next(iter(self._blocks.items()))
        rank = traced.examples[traced.places.index(first)].ndim
        one = traced.offline(traced.examples)
        two = _outputs(traced, traced.signals(2 * traced.units)) or one
        self._output_axes = [_time_axis(*pair, rank, axis) for pair in zip(one, two, strict=True)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given, layout = pytree.tree_flatten((args, kwargs))
        place, (axis, size) = next(iter(self._blocks.items()))
        steps = given[place].shape[axis]
        columns = {at: self._cut(given[at], *block) for at, block in self._blocks.items()}
        state, results = self.once.first_state(), []
        for turn in range(ceil_div(steps, size)):
            leaves = [columns[at][turn] if at in columns else x for at, x in enumerate(given)]
            positional, keywords = pytree.tree_unflatten(leaves, layout)
            outputs, state = self.once.step(positional, keywords, state)
            results.append(outputs)
        output_axes = iter(self._output_axes)

        def joined(*blocks: Any) -> Any:
            if not isinstance(blocks[0], Tensor):
                return blocks[0]
            if (along := next(output_axes)) is None:
                return torch.stack(blocks, -1)
            whole, each = torch.cat(blocks, along), blocks[0].shape[along]
            if self._takes_less or each == 1:
                return whole
            return whole.narrow(along, 0, ceil_div(steps * each, size))

        return pytree.tree_map(joined, *results)

    def _cut(self, x: Tensor, axis: int, size: int) -> tuple[Tensor, ...]:
        """If the model takes only whole blocks, zeros fill the last one."""
        if not self._takes_less:
            x = F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, -x.shape[axis] % size))
        return torch.split(x, size, axis)


def _time_axis(one: Tensor, two: Tensor, input_rank: int, input_axis: int) -> int | None:
    """Of an output, given for one block and for two. None if it has no such axis."""
    grown = [axis for axis, (a, b) in enumerate(zip(one.shape, two.shape, strict=False)) if a != b]
    if grown:
        return grown[0]
    return input_axis if one.ndim == input_rank else None
