"""What a host node keeps between chunks, as arrays, and only if it would come back the same."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.graph.node import HostNode
from hopline.program.value import Array

_PLAIN = (bool, int, float, complex, str)


def saved_arrays(node: HostNode, as_declared: HostNode, strict: bool) -> dict[str, Array]:
    """`as_declared` is the node before any stream ran. Unless `strict`, nothing is refused."""
    saved = node.save()
    if type(node).save is HostNode.save:
        saved |= _changed_parameters(node, as_declared)
    if strict and type(node).restore is HostNode.restore:
        _require_round_trip(node.name, saved)
    arrays = {name: np.asarray(value) for name, value in saved.items()}
    for name, array in arrays.items():
        if strict and array.dtype.hasobject:
            raise _refusal(node.name, f"{name}, which is not an array or a number")
    return arrays


def _changed_parameters(node: HostNode, as_declared: HostNode) -> dict[str, Any]:
    """A node that writes to its own parameters keeps state in them."""
    pairs = (
        (name, getattr(node, name), getattr(as_declared, name))
        for name in node.__dataclass_fields__
    )
    return {
        name: value
        for name, value, declared in pairs
        if isinstance(declared, (*_PLAIN, list, dict, type(None))) and repr(value) != repr(declared)
    }


def _require_round_trip(node: str, saved: dict[str, Any]) -> None:
    """The default `restore` gives back arrays and numbers, each in memory of its own."""
    for name, value in saved.items():
        if type(value) not in (*_PLAIN, np.ndarray) and not isinstance(value, np.generic):
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise _refusal(node, f"{name}, which is {kind} and not an array or a number")
    arrays = [(name, value) for name, value in saved.items() if isinstance(value, np.ndarray)]
    for (name, array), (other_name, other) in itertools.permutations(arrays, 2):
        if array.base is other:
            raise _refusal(node, f"{name} and {other_name}, of which one is a view of the other")


def _refusal(node: str, kept: str) -> HoplineError:
    return HoplineError(f"node '{node}' keeps {kept}.\nDefine save() and restore() on it.")
