"""Whether the times that `hopline plan` gives for the nodes add up to that of an untimed hop."""

from __future__ import annotations

import statistics

import hopline
from hopline.engine import cost
from hopline.live.realtime import promoted
from hopline.tools.bench import Rows
from hopline.tools.bench.timing import timed

_CASES = (("denoise", 16000), ("denoise", 44100), ("dereverb", 16000), ("podcast", 48000))
_ROUNDS, _HOPS, _WARM_UP = 9, 24, 4


def _untimed_hop(engine: hopline.Engine) -> float:
    """The mean seconds of a plain feed's pushes, paced as `cost.measure` paces its own."""
    chunks = [cost.noise(engine)] * (_WARM_UP + _HOPS)
    with hopline.Feed(engine) as feed:
        return float(timed(feed.push, chunks, float(engine.hop))[_WARM_UP:].mean() / 1e6)


def _row(name: str, rate: int) -> dict[str, object]:
    """The two are measured in turns, so that both meet the same machine."""
    engine = hopline.Engine(hopline.load(name).plan_at(rate, 1, "native"))
    measured, untimed = [], []
    with promoted():
        for _ in range(_ROUNDS):
            measured.append(cost.measure(engine, _HOPS))
            untimed.append(_untimed_hop(engine))
    nodes = statistics.median(sum(each.nodes.values()) for each in measured)
    hop = statistics.median(untimed)
    return {
        "graph": f"{name} at {rate} Hz",
        "heaviest node": measured[-1].heaviest,
        "sum of nodes ms": nodes * 1000,
        "untimed hop ms": hop * 1000,
        "% apart": 100 * (nodes / hop - 1),
    }


def run() -> Rows:
    return [_row(name, rate) for name, rate in _CASES]
