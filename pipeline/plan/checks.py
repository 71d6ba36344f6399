"""Every check of a graph against its inputs that needs no compiling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction

from hopline.graph.definition import Definition
from hopline.graph.node import Sink
from hopline.graph.outline import error_at
from hopline.graph.spec import Spec
from hopline.plan.bound import BoundNode, bind, entered_at
from hopline.plan.text import refuse_text_beside_others

_DEFAULT_HOP = Fraction(2, 1000)  # for nodes that could take any. A shorter one is mostly overhead
_MOST_HOP_VALUES = 2**26


def checked_nodes(definition: Definition, inputs: Mapping[str, Spec]) -> dict[str, BoundNode]:
    """Every node with its specs, in running order."""
    nodes = bind(definition, inputs)
    _refuse_dead_ends(definition, nodes)
    refuse_text_beside_others(nodes)
    _refuse_huge_hops(least_hop(definition), nodes)
    return entered_at(nodes, definition) if definition.entry else nodes


def least_hop(definition: Definition) -> Fraction:
    """In seconds, for the regions that keep state."""
    return _DEFAULT_HOP if definition.hop is None else definition.hop


def _refuse_dead_ends(definition: Definition, nodes: Mapping[str, BoundNode]) -> None:
    read = {edge.node for each in definition.nodes.values() for edge in each.sources.values()}
    for bound in nodes.values():
        if bound.name not in read and not isinstance(bound.node, Sink):
            raise error_at(
                bound.where,
                f"nothing reads node '{bound.name}'.\n"
                "Name it in a later node's `from`, or remove it.",
            )


def _refuse_huge_hops(hop: Fraction, nodes: Mapping[str, BoundNode]) -> None:
    for bound in nodes.values():
        specs = (spec for spec in bound.outputs.values() if spec.kind != "video")
        if any(hop * x.rate * math.prod(x.shape) > _MOST_HOP_VALUES for x in specs):
            raise error_at(
                bound.where,
                f"a hop of '{bound.name}' would hold over 64 million values.\nShorten `hop`.",
            )
