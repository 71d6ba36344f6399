"""Whether the times that `hopline plan` gives for the nodes add up to that of an untimed hop."""

from __future__ import annotations

import statistics

import hopline
from hopline.engine import cost
from hopline.tools.bench import Rows

_CASES = (("denoise", 16000), ("denoise", 44100), ("dereverb", 16000), ("podcast", 48000))
_ROUNDS, _HOPS, _WARM_UP = 5, 24, 4


def _row(name: str, rate: int) -> dict[str, object]:
    """The two are measured in turns, so that both meet the same machine."""
    engine = hopline.Engine(hopline.load(name).plan_at(rate, 1, "native"))
    timed, untimed = [], []
    for _ in range(_ROUNDS):
        timed.append(cost.measure(engine, _HOPS, rounds=2))
        pushes = cost.batch_seconds(engine, 1, _WARM_UP + _HOPS, as_pool=True)[_WARM_UP:]
        untimed.append(statistics.median(pushes))
    nodes = statistics.median(sum(each.nodes.values()) for each in timed)
    hop = statistics.median(untimed)
    return {
        "graph": f"{name} at {rate} Hz",
        "heaviest node": timed[-1].heaviest,
        "sum of nodes ms": nodes * 1000,
        "untimed hop ms": hop * 1000,
        "% apart": 100 * (nodes / hop - 1),
    }


def run() -> Rows:
    return [_row(name, rate) for name, rate in _CASES]
