"""Joins neighbouring tensor nodes into regions."""

from __future__ import annotations

from hopline.graph.definition import Edge
from hopline.graph.node import Degradable, TensorNode
from hopline.plan.bound import BoundNode
from hopline.plan.region import Region

_MOST_FUSED = 64  # keeps compile time linear in the size of the graph


def fuse(nodes: dict[str, BoundNode], as_version_1: bool) -> list[Region | BoundNode]:
    """The stages, in running order. A node joins the region that makes what it reads.

    It may also read that region's inputs. Nothing else joins, so fusing never adds a wait.
    """
    stages: list[Region | BoundNode] = []
    homes: dict[str, Region] = {}
    running = [bound for bound in nodes.values() if not bound.left_out]
    for bound in running:
        if not isinstance(bound.node, TensorNode):
            stages.append(bound)
            continue
        home = _region_to_join(bound, homes)
        if home is None:
            inputs = dict(zip(bound.sources.values(), bound.source_specs, strict=True))
            home = Region([], inputs, [], as_version_1)
            stages.append(home)
        home.nodes.append(bound)
        homes[bound.name] = home
    for bound in running:  # what is read outside its region is an output of that region
        for edge in bound.sources.values():
            maker = homes.get(edge.node)
            if maker and maker is not homes.get(bound.name) and edge not in maker.outputs:
                maker.outputs.append(edge)
    return stages


def _region_to_join(bound: BoundNode, homes: dict[str, Region]) -> Region | None:
    sources = list(bound.sources.values())
    for region in (homes[edge.node] for edge in sources if edge.node in homes):
        if _holds(region, sources, homes) and not _fades(region, sources):
            must_be_alone = _solves_in_blocks(bound) or _solves_in_blocks(region.nodes[0])
            return None if must_be_alone or len(region.nodes) >= _MOST_FUSED else region
    return None


def _solves_in_blocks(bound: BoundNode) -> bool:
    """Such a node's hop must be one block, so it has a region to itself."""
    return isinstance(bound.node, Degradable) and bound.node.solver_plan().in_blocks


def crossfaded_edges(region: Region) -> list[Edge]:
    """The samples that solvers make. When their steps change, these fade to avoid a click.

    Frames need no such fade, since they overlap when they are played.
    """
    return [
        Edge(bound.name, port)
        for bound in region.nodes
        for port, spec in bound.outputs.items()
        if isinstance(bound.node, Degradable) and spec.kind == "audio"
    ]


def _fades(region: Region, sources: list[Edge]) -> bool:
    """Only a region's outputs can fade, so what reads such samples must run after it."""
    return not set(sources).isdisjoint(crossfaded_edges(region))


def _holds(region: Region, sources: list[Edge], homes: dict[str, Region]) -> bool:
    return all(homes.get(edge.node) is region or edge in region.inputs for edge in sources)
