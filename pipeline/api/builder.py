"""`hopline.GraphBuilder`: graphs from Python, of parts that may exist only in memory."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hopline.api.graph import Graph
from hopline.graph import builder, reader, registry
from hopline.graph.node import Node
from hopline.graph.outline import INCLUDE, Given, NodeOutline, Outline, Parameter, error_at

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Output:
    """What `GraphBuilder.add` returns: a node's first output, for later nodes to read."""

    source: str
    owner: GraphBuilder = field(repr=False)

    def port(self, name: str) -> Output:
        """Another output of the same node, such as the `gain` of a `flow`."""
        node = self.source.partition(".")[0]
        return replace(self, source=f"{node}.{name}")


class GraphBuilder:
    """Makes a `Graph` from calls, with the same checks as a graph file gets.

    Its arguments are the keys at the top of such a file. A mistake is reported with the file and
    line of the call that made it, even if it shows only when the graph is opened.
    """

    def __init__(
        self,
        *,
        latency: str | None = None,
        hop: str | None = None,
        overload: str | None = None,
        description: str = "",
    ) -> None:
        where = _caller()
        path = Path(where.rpartition(":")[0])
        self._outline = Outline(path, where, is_from_python=True, description=description)
        options = {"latency": latency, "hop": hop, "overload": overload}
        for key, value in options.items():
            if value is not None:
                self._outline.options[key] = _given(value, where)
        builder.check_options(self._outline)

    def param(self, name: str, default: Any) -> Parameter:
        """Declares a parameter of the graph. Pass the result to nodes in place of a value."""
        where = _caller()
        self._require_new_param(name, where)
        self._outline.params[name] = _given(default, where)
        return Parameter(name)

    def add(
        self,
        what: str | Graph | Node | type[Node] | nn.Module,
        /,
        *inputs: Output,
        name: str | None = None,
        **params: Any,
    ) -> Output:
        """Adds a node that reads `inputs`. Inputs may also be given by the names of their ports.

        `what` is the name of a type, a graph to include, a node or its class, or a module, which
        becomes a `torch` node. Modules, tensors and arrays are copied as they are now. By default,
        a node is named after its type.
        """
        return self._add(what, inputs, name, params, _caller())

    def add_with_params(
        self, graph: Graph, /, *inputs: Output, name: str | None = None, **named_inputs: Output
    ) -> Output:
        """Adds a graph as `add` does, and makes its parameters this graph's own.

        They keep their names and present values, so those that are live can be set as before.
        """
        where, outline = _caller(), graph.definition.outline
        assert outline is not None
        for key in outline.params:
            self._require_new_param(key, where)
        added = self._add(graph, inputs, name, named_inputs, where)
        self._outline.params |= outline.params
        passed_on = {key: _given(Parameter(key), where) for key in outline.params}
        self._outline.nodes[added.source] = self._outline.nodes[added.source].with_params(passed_on)
        return added

    def build(self) -> Graph:
        """The graph so far. Later calls on this builder do not change it."""
        outline = self._outline
        frozen = replace(
            outline, where=_caller(), params=dict(outline.params), nodes=dict(outline.nodes)
        )
        return Graph(builder.check(frozen))

    def _require_new_param(self, name: str, where: str) -> None:
        if earlier := self._outline.params.get(name):
            raise error_at(
                where, f"'{name}' is already set at {earlier.where}.\nUse what that call returned."
            )

    def _add(
        self,
        what: object,
        inputs: Sequence[Output],
        name: str | None,
        params: Mapping[str, Any],
        where: str,
    ) -> Output:
        if name in self._outline.nodes:
            earlier = self._outline.nodes[name].where
            raise error_at(where, f"'{name}' is already set at {earlier}.\nGive another name.")
        node = _outline_of(what, where)
        node = replace(node, name=self._unused(node.name) if name is None else str(name))
        references = () if node.is_include else builder.node_class(node).references
        named_inputs, givens = {}, {}
        for key, value in params.items():
            if not isinstance(value, Output):
                givens[key] = _given(value, where)
            elif key in references:
                givens[key] = _given(self._source(value, where), where)
            else:
                named_inputs[key] = self._source(value, where)
        in_order = [self._source(each, where) for each in inputs]
        node = replace(node.with_params(givens), sources=in_order)
        if named_inputs:
            ports = builder.input_ports(self._outline, node) or ()
            node = replace(node, sources=_by_port(ports, in_order, named_inputs, where))
        builder.check_node(self._outline, node)
        self._outline.nodes[node.name] = node
        return Output(node.name, self)

    def _unused(self, name: str) -> str:
        stem = re.sub(r"[^\w-]", "_", name).lower()
        candidates = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        return next(each for each in candidates if each not in self._outline.nodes)

    def _source(self, output: object, where: str) -> str:
        if not isinstance(output, Output):
            raise error_at(
                where,
                f"an input must be what `add` returned, not a {type(output).__name__}.\n"
                "Give each input as an argument of its own, and parameters by name, as in db=-6.",
            )
        if output.owner is not self:
            raise error_at(
                where,
                f"'{output.source}' belongs to another GraphBuilder.\n"
                "Build that graph, and add it to this one.",
            )
        return output.source


def _caller() -> str:
    """The file and line that called the method which calls this."""
    frame = sys._getframe(2)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _given(value: Any, where: str) -> Given:
    return Given(_snapshot(value, where), where, Path.cwd())


def _is_module(value: object) -> bool:
    """Does not import torch, which takes seconds. Whoever has a module has imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _snapshot(value: Any, where: str) -> Any:
    """Copies the modules, tensors and arrays in a value.

    A graph compiles when it is first opened, and again for each new rate. Without a copy, it
    would mix weights from different moments of the caller's training, and it would move the
    caller's module to the CPU.
    """
    if type(value) is dict:
        return {key: _snapshot(item, where) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, where) for item in value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if "torch" not in sys.modules:
        return value
    import torch

    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if not isinstance(value, torch.nn.Module):
        return value
    # deepcopy refuses tensors that autograd computed, such as the weights under weight_norm.
    computed = {
        id(tensor): tensor.detach().clone()
        for module in value.modules()
        for tensor in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(tensor, torch.Tensor) and not tensor.is_leaf
    }
    try:
        return copy.deepcopy(value, computed)
    except Exception as error:  # whatever its attributes raise
        raise error_at(
            where,
            f"the {type(value).__name__} cannot be copied: {error}\n"
            "Remove the attribute that holds a file, a lock or the like.",
        ) from error


def _outline_of(what: object, where: str) -> NodeOutline:
    """The node that `add` was given, still without inputs and under its default name."""
    blank = NodeOutline("", "", {}, [], where, Path.cwd())
    if isinstance(what, str):
        return replace(blank, name=what.rpartition(":")[2], type=what)
    if isinstance(what, Graph):
        return _included(what, blank)
    if isinstance(what, type) and issubclass(what, Node):
        type_name = registry.type_name(what)
        return replace(blank, name=type_name or what.__name__, type=type_name or what)
    if isinstance(what, Node):
        return _from_object(what, _outline_of(type(what), where))
    if _is_module(what):
        params = {"module": _given(what, where)}
        return replace(blank, name=type(what).__name__, type="torch", params=params)
    raise error_at(
        where,
        f"cannot add {repr(what)[:100]}.\n"
        "Give a type's name, a Graph, a Node, or an instance of an nn.Module.",
    )


def _included(graph: Graph, blank: NodeOutline) -> NodeOutline:
    outline = graph.definition.outline
    assert outline is not None
    if graph.definition.entry:
        raise error_at(
            blank.where,
            "a graph that starts from features cannot be added.\n"
            "Add the whole graph, and call from_features() on the one that you build.",
        )
    if outline.path in reader.shipped().values():  # by name, which keeps its YAML short
        params = {"path": _given(outline.path.stem, blank.where), **outline.settings}
        return replace(blank, name=outline.path.stem, type=INCLUDE, params=params)
    return replace(
        blank, name="graph" if outline.is_from_python else outline.path.stem, type=outline
    )


def _from_object(node: Node, of_class: NodeOutline) -> NodeOutline:
    """Takes the object apart, since making it directly did not check its parameters."""
    cls, where = type(node), of_class.where
    fields = {each.name: each for each in dataclasses.fields(cls) if each.init}
    params, attributes = {}, {}
    for key, value in vars(node).items():
        is_cached = isinstance(getattr(cls, key, None), functools.cached_property)
        if key in fields:
            if value is not fields[key].default:
                params[key] = _given(value, where)
        elif key != "name" and not is_cached and not cls.__module__.startswith("hopline."):
            # Our own nodes make all else from their parameters. A user's may have been given more.
            attributes[key] = _snapshot(value, where)
    return replace(of_class, params=params, attributes=attributes)


def _by_port(
    ports: Sequence[str], in_order: list[str], named: Mapping[str, str], where: str
) -> dict[str, str]:
    """As in any Python call, the inputs that come without a name fill the first ports."""
    names = itertools.chain(ports, map(str, itertools.count(len(ports))))
    sources = dict(zip(names, in_order, strict=False))
    for port, source in named.items():
        if port in sources:
            raise error_at(where, f"input '{port}' is given twice.\nRemove one.")
        sources[port] = source
    return sources
