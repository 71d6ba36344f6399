"""A plan with what it costs on this machine, as `hopline plan` shows it."""

from __future__ import annotations

import functools
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.keeping_up import with_enough_threads
from hopline.engine.timed_feed import joint_name
from hopline.errors import HoplineError
from hopline.plan.latency import Latency
from hopline.plan.parts import by_kind
from hopline.plan.plan import Plan

_ROUNDS = 3


class MeasuredPart(NamedTuple):
    """The audio or the video of a graph. Live, each has a thread of its own."""

    engine: Engine
    cost: cost.Cost

    @property
    def latency(self) -> Latency:
        return replace(self.engine.plan.budgeted, compute=Fraction(self.cost.mean))


class MeasuredPlan:
    """Making one opens the graph's nodes, and runs them on noise for about a second."""

    def __init__(self, plan: Plan, threads: int | None = None) -> None:
        self.plan = plan
        engines = (Engine(part, live=True, threads=threads) for part in _parts(plan))
        measure = functools.partial(cost.measure, rounds=_ROUNDS)
        self.parts = [MeasuredPart(each, with_enough_threads(each, measure)) for each in engines]
        self.latency = max((part.latency for part in self.parts), key=lambda each: each.total)
        """The latency of the slower part, with the measured compute."""
        self.node_seconds = {n: x for part in self.parts for n, x in part.cost.nodes.items()}
        self.worker_seconds = {n: x for part in self.parts for n, x in part.cost.workers.items()}

    def as_json(self) -> dict[str, Any]:
        figures = self.plan.as_json(self.latency)
        for node in figures["nodes"]:
            seconds = self.seconds_of(node["name"])
            node["compute_ms"] = None if seconds is None else _in_milliseconds(seconds)
            if node["name"] in self.worker_seconds:
                node["worker_ms"] = _in_milliseconds(self.worker_seconds[node["name"]])
        for index, region in enumerate(figures["regions"]):
            region["compute_ms"] = _in_milliseconds(self.seconds_of_region(index))
        figures["hop_ms"] = {
            "video" if part.engine.plan.takes_video else "audio": {
                "mean": _in_milliseconds(part.cost.mean),
                "p90": _in_milliseconds(part.cost.high),
                "period": _in_milliseconds(float(part.engine.hop)),
            }
            for part in self.parts
        }
        figures["threads"] = max(part.engine.threads for part in self.parts)
        return figures

    def seconds_of(self, node: str) -> float | None:
        """The node's time for a hop. None if its backend can only time the whole of its region."""
        regions = (x for x in self.plan.regions if any(bound.name == node for bound in x.nodes))
        is_timed_jointly = any(joint_name(x) in self.node_seconds for x in regions)
        return self.node_seconds.get(node, None if is_timed_jointly else 0.0)

    def seconds_of_region(self, index: int) -> float:
        return cost.seconds_of_region(self.plan.regions[index], self.node_seconds)


def _parts(plan: Plan) -> list[Plan]:
    try:
        return list(by_kind(plan).values())
    except HoplineError:  # its audio and video cannot be parted, so it always runs as a whole
        return [plan]


def _in_milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 4)
