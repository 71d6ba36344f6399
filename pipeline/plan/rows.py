"""What a plan shows of each node: its hop, its delay, its state and its work."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from hopline.graph.node import HostNode
from hopline.graph.roles import ChangesRate
from hopline.graph.spec import Spec
from hopline.plan.bound import BoundNode
from hopline.plan.region import Region
from hopline.program.sources import node_in
from hopline.program.streaming import StreamingProgram


@dataclass(frozen=True)
class NodePlan:
    """One line of `hopline plan`. `hop` and `delay` count steps of its first output."""

    name: str
    type: str
    kind: str
    shape: tuple[int, ...]
    rate: float
    hop: int | None = None
    delay: int = 0
    state_bytes: int = 0
    multiply_adds: int = 0
    backend: str = "host"
    region: int | None = None
    added_delay_ms: dict[str, float] = field(default_factory=dict)
    """The places in its model that add to the delay, as `file:line (layer 'path')`."""


def row_outside_regions(bound: BoundNode, spec: Spec, resamplers_backend: str) -> NodePlan:
    """`spec` is that of the node's first output, with its delay."""
    row, node = _plain_row(bound, spec), bound.node
    if bound.left_out:
        return replace(row, backend="left out")
    if isinstance(node, ChangesRate):
        return replace(row, backend=resamplers_backend, state_bytes=node.state_bytes(bound.inputs))
    if isinstance(node, HostNode):
        steps = node.hop_steps(bound.inputs)
        hop = int(steps * spec.rate / bound.source_specs[0].rate) if steps > 1 else None
        return replace(row, hop=hop, state_bytes=node.state_bytes(bound.inputs))
    return row


def row_in_region(
    bound: BoundNode, spec: Spec, region: Region, streaming: StreamingProgram
) -> NodePlan:
    """Without its backend and the region's number, which only the plan knows."""
    marks = [streaming.marks[str(edge)] for edge in bound.edges]
    latest = max(marks, key=lambda mark: mark.delay / mark.steps)
    added: dict[str, float] = {}
    for source, units in latest.added_delays:
        if node_in(source) == bound.name:
            added[source] = added.get(source, 0) + float(units / region.rate * 1000)
    return replace(
        _plain_row(bound, spec),
        hop=None if streaming.is_stateless else marks[0].steps,
        state_bytes=region.state_bytes(streaming, bound.name),
        multiply_adds=sum(mark.multiply_adds for mark in marks),
        added_delay_ms=added,
    )


def _plain_row(bound: BoundNode, spec: Spec) -> NodePlan:
    return NodePlan(
        bound.name, bound.type, spec.kind, spec.shape, float(spec.rate), delay=spec.delay
    )
