"""The module that runs an ONNX graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopline.compiler.importers.fixed_sizes import ExportedShape, FixedSizes
from hopline.compiler.importers.interpreter import Interpreter
from hopline.compiler.importers.onnx.registry import OPERATORS, Call, Graph, Unsupported
from hopline.errors import HoplineError


@dataclass(frozen=True)
class Input:
    """One of the model's inputs, as the file declares it."""

    name: str
    shape: ExportedShape
    dtype: torch.dtype | None

    def checked(self, given: Any) -> Tensor:
        """In the type that the file declares, since NumPy's and Python's defaults are wider."""
        x = torch.as_tensor(given, dtype=self.dtype) if not isinstance(given, Tensor) else given
        if self.shape is not None and x.ndim != len(self.shape):
            raise HoplineError(
                f"input '{self.name}' has {len(self.shape)} axes, but was given {x.ndim}.\n"
                f"Give it the shape {self.shape}, where None is any size."
            )
        if self.dtype is None or x.dtype == self.dtype:
            return x
        if x.is_floating_point() and not self.dtype.is_floating_point:
            raise HoplineError(
                f"input '{self.name}' takes {self.dtype}, but was given {x.dtype}.\nConvert it."
            )
        return x.to(self.dtype)


@functools.cache
def takes_call(operator: str) -> bool:
    return "call" in inspect.signature(OPERATORS[operator]).parameters


def evaluate(call: Call, inputs: Sequence[Any]) -> dict[str, Any]:
    """A node's outputs, by name."""
    node = call.node
    extra = {"call": call} if takes_call(node.operator) else {}
    result = OPERATORS[node.operator](*inputs, **node.attributes, **extra)
    results = result if isinstance(result, tuple) else (result,)
    if lacking := [name for name in node.outputs[len(results) :] if name]:
        raise Unsupported(f"the output '{lacking[0]}' of {node.operator}")
    return {name: y for name, y in zip(node.outputs, results, strict=False) if name}


def _shape(value: Any) -> ExportedShape:
    return tuple(value.shape) if isinstance(value, Tensor) else None


class OnnxModel(Interpreter):
    """Takes its inputs in order or by name. Returns its one output, or a tuple of them."""

    inputs: list[Input]
    graph: Graph
    _is_recording = False

    def record_shapes(self) -> None:
        """Freeing a fixed length needs each tensor's shape at that length. One run gives them."""
        if any(each.shape is None or None in each.shape[1:] for each in self.inputs):
            return
        zeros = [
            torch.zeros([size or 1 for size in each.shape or ()], dtype=each.dtype)
            for each in self.inputs
        ]
        self._is_recording = True
        # A model whose first axis is a free length may not take one step, and needs no freeing.
        with contextlib.suppress(HoplineError), torch.no_grad(), torch.random.fork_rng([]):
            self(*zeros)
        self._is_recording = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        names = self.graph.inputs
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise HoplineError(
                f"the model's inputs are {', '.join(map(repr, names))}.\n"
                "Give one tensor for each, in that order or by name."
            )
        given = [*args, *(kwargs[name] for name in names[len(args) :])]
        tensors = [each.checked(x) for each, x in zip(self.inputs, given, strict=True)]
        sizes = self.sizes_for([each.shape for each in self.inputs], tensors)
        outputs = self._run(ChainMap(), sizes, self.graph, tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(
        self, outer: ChainMap[str, Any], sizes: FixedSizes, graph: Graph, inputs: Sequence[Any]
    ) -> list[Any]:
        """A branch or a loop's body also sees the values of the graphs around it."""
        own = {name: getattr(self, attribute) for name, attribute in graph.constants.items()}
        own.update(zip(graph.inputs, inputs, strict=True))
        values = outer.new_child(own)
        run_inner: Callable[..., list[Any]] = functools.partial(self._run, values, sizes)
        for node, finished in zip(graph.nodes, graph.finished, strict=True):
            given: list[Any] = [values[name] if name else None for name in node.inputs]
            if sizes.have_changed:
                inputs_of_node = zip(given, node.is_constant, strict=True)
                given = [
                    sizes.stretched(x) if is_constant else x for x, is_constant in inputs_of_node
                ]
            operation = functools.partial(evaluate, Call(node, sizes, run_inner), given)
            own.update(self.run_layer(node.layer, operation, sizes))
            result = own.get(node.outputs[0])
            if self._is_recording:
                node.input_shape = _shape(given[0]) if given else None
                node.output_shape = _shape(result)
            sizes.note(node.output_shape, result)
            for name in finished:
                own.pop(name, None)
        return [values[name] for name in graph.outputs]
