"""Keeps deep frames away from nodes that expect bytes."""

from __future__ import annotations

from hopline.graph.node import HostNode
from hopline.media.formats import refusal
from hopline.plan.plan import Plan


def refuse_bytes_only_nodes(plan: Plan) -> None:
    """A host node is promised bytes, unless it says that it takes deep frames too."""
    for bound in plan.nodes.values():
        is_deep = any(x.kind == "video" and x.dtype != "uint8" for x in bound.source_specs)
        if is_deep and isinstance(bound.node, HostNode) and not bound.node.takes_deep_video:
            problem = f"{bound.where}: node '{bound.name}' takes 8 bits, and the video has more"
            raise refusal("depth", problem, "Let it take floats, and set its `takes_deep_video`")
