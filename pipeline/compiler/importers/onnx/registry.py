"""The table of ONNX operators, and what their functions have in common.

A function gets a node's inputs by position, with None for one that is left out, and its attributes
by name. Where a later opset made an attribute into an input, one parameter so serves for both. A
function that names a keyword `call` also gets the `Call`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from hopline.compiler.importers.fixed_sizes import ExportedShape, FixedSizes
from hopline.compiler.importers.interpreter import Unchanging

Function = Callable[..., Any]
Integers = Tensor | Sequence[int]

OPERATORS: dict[str, Function] = {}

# Half precision runs in float32, as it does for any other model's weights.
_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float32,
    TensorProto.BFLOAT16: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


class Unsupported(ValueError):
    """A form of an operator that the importer lacks."""

    def __init__(self, form: str) -> None:
        super().__init__(f"Hopline cannot import {form}")


@dataclass
class Node:
    """One use of an operator, with what the importer knows of its inputs."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int
    is_constant: list[bool]
    """For each input, whether it is the same in every run."""
    is_signal: list[bool]
    """For each input, whether it depends on the values of the model's inputs, not just shapes."""
    layer: str = ""
    input_shape: ExportedShape = None
    """Of its first input, in a file whose inputs have a fixed shape."""
    output_shape: ExportedShape = None


@dataclass(frozen=True)
class Graph(Unchanging):
    """The file's main graph, a branch, or the body of a loop."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, str]
    """The attribute of the module that holds each."""
    nodes: list[Node]
    finished: list[list[str]]
    """After each node, the values that are no longer needed."""


@dataclass(frozen=True)
class Call:
    """One run of one node."""

    node: Node
    sizes: FixedSizes
    run: Callable[[Graph, Sequence[Any]], list[Any]]
    """Runs a graph that the node holds, on these inputs."""


def operator(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def integers(given: Integers) -> list[int]:
    """The numbers in an attribute, or in an input that the graph works out from shapes."""
    return given.reshape(-1).tolist() if isinstance(given, Tensor) else list(given)


def number(given: Tensor | float) -> Any:
    return given.item() if isinstance(given, Tensor) else given


def torch_dtype(code: int) -> torch.dtype:
    if code not in _DTYPES:
        raise Unsupported(f"the type {TensorProto.DataType.Name(code).lower()}")
    return _DTYPES[code]
