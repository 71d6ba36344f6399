"""Finds the nodes that lie between some tensors of an ONNX graph and others."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator

from onnx import GraphProto, NodeProto

from hopline.errors import HoplineError


def inner_graphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def defined_names(graph: GraphProto) -> set[str]:
    names = {each.name for each in (*graph.input, *graph.initializer)}
    return names | {name for node in graph.node for name in node.output if name}


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches or its body take from the graph around them."""
    yield from filter(None, node.input)
    for graph in inner_graphs(node):
        own = defined_names(graph)
        read = [name for inner in graph.node for name in reads(inner)]
        yield from (name for name in read + [y.name for y in graph.output] if name not in own)


def needed_nodes(graph: GraphProto, inputs: list[str], outputs: list[str]) -> list[NodeProto]:
    wanted = set(outputs) - set(inputs)
    needed = []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            needed.append(node)
            wanted.update(name for name in reads(node) if name not in inputs)
    return needed[::-1]


def model_inputs(graph: GraphProto) -> list[str]:
    """Older files list their weights among the inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [each.name for each in graph.input if each.name not in weights]


def cut(
    graph: GraphProto, inputs: list[str] | None, outputs: list[str] | None
) -> tuple[list[str], list[str]]:
    """The part's inputs and outputs, checked. By default, the file's own that it needs."""
    known = defined_names(graph)
    for name in (*(inputs or ()), *(outputs or ())):
        if name not in known:
            close = difflib.get_close_matches(str(name)[:200], sorted(known), n=3)
            fix = (
                f"Did you mean {_quoted(close)}?"
                if close
                else "A viewer such as Netron lists them."
            )
            raise HoplineError(f"the model has no tensor named {name!r}.\n{fix}")
    if inputs == [] or outputs == [] or len(set(inputs or ())) < len(inputs or ()):
        raise HoplineError("inputs or outputs is empty, or repeats a name.\nName each tensor once.")
    is_whole = inputs is None and outputs is None
    outputs = outputs or [each.name for each in graph.output]
    nodes = needed_nodes(graph, inputs or [], outputs)
    read = {*outputs, *(name for node in nodes for name in reads(node))}
    if inputs is None:
        return [name for name in model_inputs(graph) if is_whole or name in read], outputs
    if unread := [name for name in inputs if name not in read]:
        raise HoplineError(
            f"the outputs {_quoted(outputs)} do not depend on {_quoted(unread)}.\n"
            "Take that out of inputs, or name other outputs."
        )
    if lacking := _lacking(nodes, inputs, outputs, set(model_inputs(graph)) - set(inputs)):
        raise HoplineError(
            f"the part after {_quoted(inputs)} also reads {_quoted(lacking)}.\n"
            "Add that to inputs, and give an example of it."
        )
    return inputs, outputs


def _lacking(
    nodes: list[NodeProto], inputs: list[str], outputs: list[str], left_out: set[str]
) -> list[str]:
    """The tensors that come from inputs which were `left_out`, where they enter the part."""
    inside, outside = set(inputs), set(left_out)
    entering = []
    for node in nodes:
        read = list(reads(node))
        if not inside.isdisjoint(read):
            inside.update(node.output)
            entering += [name for name in read if name in outside]
        elif not outside.isdisjoint(read):
            outside.update(name for name in node.output if name not in inputs)
    return list(dict.fromkeys(entering + [name for name in outputs if name in outside]))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
