"""What planning does differently for text, which has no time until a node gives it one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hopline.graph import registry
from hopline.graph.definition import Declared, Definition, Edge, build_node
from hopline.graph.node import Sink, Source
from hopline.graph.outline import Given, error_at
from hopline.plan.bound import BoundNode


def clock_edges(nodes: Mapping[str, BoundNode]) -> dict[str, Edge]:
    """The edges on which time begins, by name: an input, or what a node has made of text."""
    clocks = {}
    for name, bound in nodes.items():
        is_input = isinstance(bound.node, Source)
        if is_input or any(spec.kind == "text" for spec in bound.source_specs):
            kinds = {Edge(name, port): spec.kind for port, spec in bound.outputs.items()}
            timed = [edge for edge, kind in kinds.items() if kind != "text"]
            # An event needs a step, even where the sound that it comes with has none yet.
            for edge in [edge for edge in timed if kinds[edge] != "events"] or timed:
                clocks[name if is_input else str(edge)] = edge
    return clocks


def refuse_text_beside_others(nodes: Mapping[str, BoundNode]) -> None:
    inputs = [bound for bound in nodes.values() if isinstance(bound.node, Source)]
    if len(inputs) > 1 and any(bound.outputs["out"].kind == "text" for bound in inputs):
        raise error_at(
            inputs[1].where,
            "text has no time by which to line it up with another input.\n"
            "Speak it in a graph of its own, and give the speech to this one.",
        )


def with_sound_at(definition: Definition, rate: int) -> Definition:
    """A copy with a resampler before each output of sound. One that changes nothing is left out."""
    nodes, resample = dict(definition.nodes), registry.node_class("resample", Path())
    for output in definition.nodes.values():
        if isinstance(output.node, Sink) and output.node.kinds[0] == "audio":
            name, where = f"{output.name}/resample", output.where
            params = {"rate": Given(rate, where, Path())}
            node = build_node(resample, name, params, where)
            nodes[name] = Declared(name, "resample", node, where, output.sources, {}, params)
            nodes[output.name] = replace(output, sources={"in": Edge(name)})
    return replace(definition, nodes=nodes)
