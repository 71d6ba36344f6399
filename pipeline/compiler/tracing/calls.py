"""What a trace is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

# Calls that no operation makes. They mark where the input's values become known to Python.
EXPORT, DATA_SHAPE = "export", "data shape"
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# They read only the shape and dtype of their first argument.
CREATIONS = {
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "empty", "rand", "randn")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")),
}


@dataclass(frozen=True)
class Site:
    """Where a call was made. `key` is the same for that call at every input length."""

    source: str
    module: str
    key: int


@dataclass(eq=False)
class Ref:
    """One version of one tensor. Only those that do not depend on the input keep their value."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: torch.Tensor | None = None
    call: Call | None = None
    index: int = 0

    @property
    def from_data(self) -> bool:
        """Whether it depends on the values of the model's inputs."""
        return self.value is None


@dataclass(eq=False)
class Call:
    """One ATen operation in one trace."""

    name: str
    args: dict[str, Any]  # by the schema's names, with a Ref for each tensor
    site: Site
    label: str  # the operation that the user called, which this one may be a part of
    operator: Any = None
    outputs: list[Ref] = field(default_factory=list)
    body: Trace | None = None  # of a scan


@dataclass(eq=False)
class Trace:
    """One run of a function. `calls` are those that depend on its inputs, in order.

    The other calls, which make weights and positions, are reached through their results' Refs.
    """

    inputs: list[Ref]
    calls: list[Call] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    computed_values: int = 0  # by the calls that do not depend on the inputs
    thresholds: set[int] = field(default_factory=set)  # see loops/thresholds.py


_SEQUENCES = (list, tuple)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, _SEQUENCES):
        tree = (tree,)
    for branch in tree:
        if isinstance(branch, (dict, list, tuple)):
            yield from leaves(branch)
        else:
            yield branch


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_leaves(change, branch) for name, branch in tree.items()}
    if isinstance(tree, _SEQUENCES):
        return [map_leaves(change, branch) for branch in tree]
    return change(tree)


def is_random(operator: Any) -> bool:
    """Such a call counts as reading the input, so that it is lowered rather than frozen."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.shape == b.shape and (a.is_set_to(b) or torch.equal(a, b)))


def values_read(call: Call) -> list[Ref]:
    """Its tensor arguments, but for one that it takes only a shape and a dtype from."""
    tensors = [x for x in leaves(call.args) if isinstance(x, Ref)]
    return tensors[1:] if call.name in CREATIONS else tensors


def tensors_read(call: Call) -> list[Ref]:
    """The body of a scan may read tensors that are not among the scan's own arguments."""
    inner = call.body.calls if call.body else []
    return [x for each in (call, *inner) for x in leaves(each.args) if isinstance(x, Ref)]


def needed_calls(trace: Trace) -> list[Call]:
    """Those that an output needs, marks, and those that hand a value to Python."""
    wanted, needed = set(trace.outputs), []
    for call in reversed(trace.calls):
        if not wanted.isdisjoint(call.outputs) or not call.outputs or call.name == "mark":
            needed.append(call)
            wanted.update(tensors_read(call))
    return needed[::-1]
