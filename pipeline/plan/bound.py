"""Gives each node the specs of its inputs, in an order in which they can run."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from hopline.errors import HoplineError, NotStreamable, suggest
from hopline.graph.definition import Declared, Definition, Edge
from hopline.graph.node import Mismatch, Node, Sink, Source, Specs, TensorNode
from hopline.graph.outline import error_at
from hopline.graph.roles import HidesRoom, NeedsSameFrames, RepeatsFrames
from hopline.graph.spec import Spec

MOST_STATE_BYTES = 2**30
TOO_MUCH_STATE = "the graph would keep over 1 GiB of state.\nShorten its delays or contexts."


@dataclass
class BoundNode:
    """A node in a plan: with the edges that it really reads, and the specs of all its ports."""

    name: str
    type: str
    node: Node
    where: str
    sources: dict[str, Edge]  # past any node that was left out
    inputs: Specs  # those of its references too
    outputs: Specs = field(default_factory=dict)
    left_out: bool = False

    @property
    def source_specs(self) -> list[Spec]:
        return [self.inputs[port] for port in self.sources]

    @property
    def edges(self) -> list[Edge]:
        return [Edge(self.name, port) for port in self.outputs]

    @property
    def hides_room(self) -> bool:
        return isinstance(self.node, HidesRoom) and self.node.hides_room(self.inputs)

    def by_port(self, result: Any) -> tuple[Any, ...]:
        """What the node returned, in the order of its output ports."""
        if isinstance(result, Mapping):
            return tuple(result[port] for port in self.outputs)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts this node's name and line on whatever goes wrong."""
        node = f"{self.where}: node '{self.name}'"
        try:
            yield
        except Mismatch as mismatch:
            giver = self.sources[mismatch.port].node
            problem = f"needs {mismatch.needs}, but '{giver}' gives {mismatch.gets}"
            raise HoplineError(f"{node} {problem}.\n{mismatch.fix}") from None
        except NotStreamable as error:
            raise NotStreamable(error.blockers, node) from None
        except HoplineError as error:
            raise HoplineError(f"{node}: {error}") from error.__cause__
        except (Exception, SystemExit) as error:
            raise HoplineError(f"{node} failed: {type(error).__name__}: {error}") from error


def in_order(definition: Definition) -> list[Declared]:
    """The nodes in an order in which they can run: as they were written, where the edges allow."""
    nodes = list(definition.nodes.values())
    index = {declared.name: place for place, declared in enumerate(nodes)}
    sorter = graphlib.TopologicalSorter[int]()
    for place, declared in enumerate(nodes):
        edges = [*declared.sources.values(), *declared.references.values()]
        for edge in edges:
            if edge.node not in index or isinstance(definition.nodes[edge.node].node, Sink):
                raise error_at(
                    declared.where,
                    f"'{edge.node}' is an output, and gives nothing.\nRead the node before it.",
                )
        sorter.add(place, *(index[edge.node] for edge in edges))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [nodes[place] for place in error.args[1]]
        raise error_at(
            cycle[0].where,
            f"these nodes form a cycle: {' -> '.join(each.name for each in cycle)}.\n"
            "Read from an earlier node. For feedback, use hopline.scan inside one node.",
        ) from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        ordered.append(nodes[place := heapq.heappop(ready)])
        sorter.done(place)
    return ordered


def bind(definition: Definition, given: Mapping[str, Spec]) -> dict[str, BoundNode]:
    """Passes the inputs' specs through the graph. Each node checks those that it gets."""
    bound: dict[str, BoundNode] = {}
    state_bytes = 0

    def resolved(edge: Edge, where: str) -> Edge:
        giver = bound[edge.node]
        port = edge.port or next(iter(giver.outputs))
        if port not in giver.outputs:
            raise error_at(
                where, f"'{edge.node}' has no output '{port}'.\n{suggest(port, giver.outputs)}"
            )
        return next(iter(giver.sources.values())) if giver.left_out else Edge(edge.node, port)

    for each in in_order(definition):
        edges = {
            port: resolved(e, each.where) for port, e in (each.sources | each.references).items()
        }
        specs = {port: bound[edge.node].outputs[edge.port] for port, edge in edges.items()}
        sources = {port: edges[port] for port in each.sources}
        node = bound[each.name] = BoundNode(
            each.name, each.type, each.node, each.where, sources, specs
        )
        with node.blamed():
            if any(x.in_planes for x in specs.values()) and not each.node.takes_planes(specs):
                raise HoplineError("it does not take video in planes.\nGive it (3, height, width).")
            found = each.node.output_specs(
                {"in": given[each.name]} if isinstance(each.node, Source) else specs
            )
            if found is None:
                found = _traced_specs(each.node, specs)
            node.outputs = {"out": found} if isinstance(found, Spec) else dict(found)
            if isinstance(each.node, NeedsSameFrames):
                _refuse_repeats_on_one_side(node, bound)
            node.left_out = each.node.changes_nothing(specs)
            for spec in node.outputs.values():
                spec.require_within_limits()
            if (state_bytes := state_bytes + each.node.state_bytes(specs)) > MOST_STATE_BYTES:
                raise HoplineError(TOO_MUCH_STATE)
    return bound


def _refuse_repeats_on_one_side(join: BoundNode, nodes: Mapping[str, BoundNode]) -> None:
    repeaters: dict[str, set[str]] = {}  # for each node, those that its signal has passed
    for name, bound in nodes.items():
        repeaters[name] = {x for edge in bound.sources.values() for x in repeaters[edge.node]}
        if isinstance(bound.node, RepeatsFrames) and bound.node.repeats_frames(bound.inputs):
            repeaters[name].add(name)
    for edge in join.sources.values():
        if name := min(repeaters[join.name] - repeaters[edge.node], default=""):
            raise HoplineError(
                f"its inputs must come from the same frame, but '{name}' repeats older ones on the "
                f"way to only one of them.\nRemove '{name}'. If the graph is then too slow, lower "
                "the rate of all its inputs with one `frame_rate` node."
            )


def _traced_specs(node: Node, inputs: Specs) -> Specs:
    """The output specs of a tensor node that does not declare them."""
    if not isinstance(node, TensorNode):
        raise HoplineError("its output_specs gives None.\nReturn a Spec, or a dict of them.")
    from hopline.plan.composite import traced_specs  # which imports torch

    return traced_specs(node, inputs)


def entered_at(nodes: dict[str, BoundNode], definition: Definition) -> dict[str, BoundNode]:
    """The nodes from the graph's `features_in` on, with that as the one input."""
    entry = nodes[definition.entry or ""]
    stood_for = next(iter(entry.sources.values()))
    kept = {entry.name: replace(entry, node=Source(), sources={}, left_out=False)}
    for name, bound in nodes.items():
        sources = {
            port: entry.edges[0] if edge == stood_for else edge
            for port, edge in bound.sources.items()
        }
        follows = [edge.node in kept for edge in sources.values()]
        if name != entry.name and any(follows):
            if not all(follows):
                raise error_at(
                    bound.where, f"node '{name}' needs the audio.\nGive the graph audio."
                )
            kept[name] = replace(bound, sources=sources)
    return kept
