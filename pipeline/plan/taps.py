"""Finds the edges that a user wants to look at."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hopline.errors import HoplineError, suggest
from hopline.graph.builder import with_ports_read
from hopline.graph.definition import Definition, Edge
from hopline.graph.node import Sink
from hopline.plan.bound import BoundNode


def with_tapped_ports(definition: Definition, names: Iterable[str]) -> Definition:
    """A module's result leaves it only if something reads it, and a tap may be all that does."""
    ports = [Edge(*name.split(".", 1)) for name in names if "." in name]
    return with_ports_read(definition, ports) if ports else definition


def tapped_edges(
    definition: Definition, nodes: Mapping[str, BoundNode], names: Iterable[str]
) -> dict[str, Edge]:
    """A name is `node` or `node.port`. Inside an included graph, a node is `include/node`."""
    edges, tapped = _edges_by_name(definition, nodes), {}
    for name in names:
        if name not in edges:
            shown = [x for x in edges if not x.endswith(".out")]
            raise HoplineError(f"there is no node or port '{name}' to tap.\n{suggest(name, shown)}")
        tapped[name] = edges[name]
    return tapped


def _edges_by_name(definition: Definition, nodes: Mapping[str, BoundNode]) -> dict[str, Edge]:
    edges = {}
    for name, bound in nodes.items():
        passes_on = bound.left_out or isinstance(bound.node, Sink)
        for edge in bound.edges:
            edges[str(edge)] = next(iter(bound.sources.values())) if passes_on else edge
            edges.setdefault(name, edges[str(edge)])
    # An include is no node, and only stands for others, which may be includes too.
    stands_for = {}
    for include, ports in definition.forwarded.items():
        for port, edge in ports.items():
            stands_for[f"{include}.{port}"] = str(edge)
            stands_for.setdefault(include, str(edge))
    for name, target in stands_for.items():
        while target in stands_for:
            target = stands_for[target]
        if target in edges:  # it is not, if it lies before the place where features come in
            edges[name] = edges[target]
    return edges
