"""Takes a file's transparency round a graph, which sees only the three planes of colour."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from hopline.graph.node import Source
from hopline.graph.roles import BlocksTransparency, MovesPixels
from hopline.media.pixels import OPAQUE, Converter
from hopline.plan.bound import BoundNode
from hopline.plan.plan import Plan
from hopline.program.value import Array


def _video_sources(bound: BoundNode) -> list[str]:
    return [edge.node for port, edge in bound.sources.items() if bound.inputs[port].kind == "video"]


def picture_path(plan: Plan, node: str) -> Iterator[BoundNode]:
    """This node, and all whose pictures reach it."""
    yield (bound := plan.nodes[node])
    for source in _video_sources(bound):
        yield from picture_path(plan, source)


def obstacle(plan: Plan, output: str) -> BoundNode | None:
    """The first node on the way to this output that transparency cannot follow."""
    path = picture_path(plan, output)
    return next((bound for bound in path if isinstance(bound.node, BlocksTransparency)), None)


class Mattes:
    """One output's mattes: its inputs', cut, scaled and placed as their frames are.

    A model is taken to leave everything in its place, whatever size it gives.
    """

    def __init__(self, plan: Plan, output: str) -> None:
        self._plan, self._output, self._converter = plan, output, Converter()
        sources = (x.name for x in picture_path(plan, output) if isinstance(x.node, Source))
        self._waiting: Mapping[str, dict[int, Array | None]] = {name: {} for name in sources}
        self._received, self._made = dict.fromkeys(self._waiting, 0), 0

    def push(self, port: str, matte: Array | None) -> None:
        """With each frame that goes in. None stands for an opaque one."""
        if port in self._waiting:
            self._waiting[port][self._received[port]] = matte
            self._received[port] += 1

    def pop(self) -> Array:
        """For the next frame that comes out."""
        oldest_used: dict[str, int] = {}
        matte = self._matte(self._output, self._made, oldest_used)
        self._made += 1
        for port, oldest in oldest_used.items():
            for index in [index for index in self._waiting[port] if index < oldest]:
                del self._waiting[port][index]
        return matte

    def _matte(self, name: str, index: int, oldest_used: dict[str, int]) -> Array:
        bound = self._plan.nodes[name]
        node, spec = bound.node, next(x for x in bound.outputs.values() if x.kind == "video")
        opaque = np.broadcast_to(np.uint16(OPAQUE), spec.size[::-1])
        if isinstance(node, Source):
            index = min(index, self._received[name] - 1)
            oldest_used[name] = min(index, oldest_used.get(name, index))
            matte = self._waiting[name].get(index)
            return opaque if matte is None else matte
        rates = [each.rate for each in bound.source_specs if each.kind == "video"]
        given = [
            self._matte(source, math.floor(index * rate / spec.rate), oldest_used)
            for source, rate in zip(_video_sources(bound), rates, strict=True)
        ]
        if not given:
            return opaque
        if isinstance(node, MovesPixels):
            return node.moved_matte(given, spec)
        return self._converter.resized_matte(given[0], spec.size, "bicubic")
