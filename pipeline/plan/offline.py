"""A plan run without streaming: the oracle that a stream is checked against."""

from __future__ import annotations

import copy
import math
from typing import cast

import numpy as np
import torch

from hopline.graph.definition import Edge
from hopline.graph.node import HostNode
from hopline.graph.roles import ChangesRate
from hopline.plan.bound import BoundNode
from hopline.plan.composite import Composite
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.value import Array
from hopline.runtime.resampler import resample_whole


def offline_graph(plan: Plan, inputs: dict[str, Array]) -> list[Array]:
    """Each output as the nodes' offline forms give it: every node sees its whole signal at once."""
    signals = {Edge(name, "out"): x for name, x in inputs.items()}
    for stage in plan.stages:
        if isinstance(stage, Region):
            module = Composite(stage.nodes, list(stage.inputs), stage.outputs).eval()
            with torch.no_grad():
                results = module(*(_as_floats(signals[edge]) for edge in stage.inputs))
            for edge, y in zip(stage.outputs, results, strict=True):
                if plan.spec(edge).kind == "video" and plan.spec(edge).dtype == "uint8":
                    y = (y * 255).round().clamp(0, 255).byte()
                signals[edge] = y.resolve_conj().numpy()
        elif isinstance(stage.node, ChangesRate):
            change, padding = stage.node.rate_change(stage.inputs), stage.node.padding(stage.inputs)
            signals[stage.edges[0]] = resample_whole(signals[stage.sources["in"]], change, padding)
        elif isinstance(stage.node, HostNode):
            given = [signals[edge] for edge in stage.sources.values()]
            signals |= zip(stage.edges, _through_host_node(stage, given), strict=True)
    seconds = max(x.shape[-1] / plan.inputs[name].rate for name, x in inputs.items())
    return [
        _fitted(signals[sink.sources["in"]], math.ceil(seconds * sink.outputs["out"].rate))
        for sink in plan.outputs.values()
    ]


def _through_host_node(bound: BoundNode, given: list[Array]) -> list[Array]:
    """A copy of the node gets all its input as one chunk, and is then flushed."""
    node = copy.deepcopy(cast(HostNode, bound.node))
    if node.in_step and len({spec.rate for spec in bound.source_specs}) == 1:
        longest = max(x.shape[-1] for x in given)
        given = [_fitted(x, longest) for x in given]
    node.open(bound.inputs)
    try:
        parts = [copy.deepcopy(node.process(*given)), node.flush()]  # it may reuse its memory
    finally:
        node.close()
    columns = zip(*(bound.by_port(part) for part in parts if part is not None), strict=True)
    return [np.concatenate(column, -1) for column in columns]


def _as_floats(x: Array) -> torch.Tensor:
    return torch.tensor(x) / 255 if x.dtype == np.uint8 else torch.tensor(x)


def _fitted(x: Array, steps: int) -> Array:
    if x.dtype.hasobject:  # the last events come after the end
        return x
    return np.pad(x[..., :steps], [(0, 0)] * (x.ndim - 1) + [(0, max(steps - x.shape[-1], 0))])
