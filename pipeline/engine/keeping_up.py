"""Whether a live run keeps up, and the threads that it takes to do so.

A run stays on one thread for as long as that will do, since a second is one more that the system
may interrupt in mid-hop.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from hopline.backends.executor import Executor
from hopline.engine.cost import Cost
from hopline.engine.engine import Engine
from hopline.plan.plan import Plan

_USABLE = 0.8  # the share of a hop that compute may take. The rest is for catching up
# Steps that run back to back, with warm caches and no queues, take this share of a live hop's time.
_BARE_SHARE = 0.75
_BARE_TRIALS = 3


def spare_seconds(plan: Plan) -> float:
    """How long a hop may compute before the graph is over its latency budget."""
    budget = plan.definition.budget
    return math.inf if budget is None else float(budget - plan.budgeted.wait)


def keeps_up(engine: Engine, measured: Cost) -> bool:
    return measured.high <= _USABLE * engine.hop


def with_enough_threads(engine: Engine, measure: Callable[[Engine], Cost]) -> Cost:
    """Adds threads for as long as the graph is too slow. Gives its cost with those."""
    allowed = min(_USABLE * engine.hop, spare_seconds(engine.plan))
    measured = measure(engine)
    while measured.high > allowed and engine.add_threads():
        measured = measure(engine)
    return measured


def add_threads_to_keep_up(engine: Engine) -> None:
    """As `with_enough_threads`, for a run whose hop is not measured as a whole.

    It times only the compiled steps that threads can help. So it opens no node, and costs a light
    graph nothing.
    """
    heavy = {
        stage.runner.executor: float(stage.runner.streaming.hop / region.rate)
        for stage, region in zip(engine.regions, engine.plan.regions, strict=True)
        if stage.runner.executor.useful_threads > 1
    }

    def is_too_slow() -> bool:
        seconds = {executor: bare_seconds(executor) / _BARE_SHARE for executor in heavy}
        load = sum(seconds[executor] / hop for executor, hop in heavy.items())
        return load > _USABLE or sum(seconds.values()) > spare_seconds(engine.plan)

    while heavy and not engine.given_threads and is_too_slow() and engine.add_threads():
        pass


def bare_seconds(executor: Executor) -> float:
    """The time of one step. This uses the first slot, which must be free and is reset later."""
    times = []
    executor.active[0] = True
    for _ in range(_BARE_TRIALS):
        began = time.perf_counter()
        executor.step()
        times.append(time.perf_counter() - began)
    executor.active[0] = False
    return min(times)
