"""Follows the signal through a plan's stages, to find when each edge's steps are ready."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from hopline.graph.definition import Edge
from hopline.graph.node import HostNode
from hopline.graph.roles import ChangesRate
from hopline.plan.bound import BoundNode
from hopline.plan.latency import Timing
from hopline.plan.region import Region
from hopline.program.streaming import StreamingProgram


def edge_timings(stages: Sequence[Region | BoundNode], least_hop: Fraction) -> dict[Edge, Timing]:
    """This lowers each region, since only its Program shows its hop and its delay."""
    timings: dict[Edge, Timing] = {}
    for stage in stages:
        edges = stage.inputs if isinstance(stage, Region) else stage.sources.values()
        start = Timing.joined([timings[edge] for edge in edges] or [Timing()])
        if isinstance(stage, Region):
            timings |= _through_region(stage, stage.lowered(least_hop), start)
        else:
            timings |= dict.fromkeys(stage.edges, _through_node(stage, start))
    return timings


def _through_region(
    region: Region, streaming: StreamingProgram, start: Timing
) -> dict[Edge, Timing]:
    if not streaming.is_stateless:  # without state, it runs on any part of a hop
        start = start.after_hop(streaming.hop / region.rate)
    released = {
        edge: port.delay for edge, port in zip(region.outputs, streaming.outputs, strict=True)
    }
    timings = {}
    for bound in region.nodes:
        for edge, spec in zip(bound.edges, bound.outputs.values(), strict=True):
            delay = released.get(edge, streaming.marks[str(edge)].delay)
            timings[edge] = start.after_delay(max(delay, 0) / spec.rate)
    return timings


def _through_node(bound: BoundNode, start: Timing) -> Timing:
    if isinstance(bound.node, HostNode):
        rate = bound.source_specs[0].rate
        with bound.blamed():
            hop = bound.node.hop_steps(bound.inputs)
            delay = bound.node.delay_steps(bound.inputs)
        if hop > 1:
            start = start.after_hop(hop / rate)
        return start.after_delay(delay / rate)
    if isinstance(bound.node, ChangesRate):
        reach = bound.node.rate_change(bound.inputs).reach
        return start.after_delay(reach / bound.source_specs[0].rate)
    return start
