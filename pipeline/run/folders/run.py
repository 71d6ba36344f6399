"""Runs a graph on every file of a folder, and sums the run up."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hopline.backends import choice
from hopline.run.folders.jobs import find_jobs
from hopline.run.folders.local import run_here
from hopline.run.folders.remote import run_on_ray
from hopline.run.folders.work import Order, Outcome

log = logging.getLogger("hopline")
_MOST_NAMED = 5


def run_batch(
    order: Order,
    sources: Mapping[str, str],
    sinks: Mapping[str, str],
    formats: Sequence[str],
    processes: int | None,
    ray_address: str | None,
    records: Sequence[str],
    on_outcome: Callable[[Outcome, int, int], None],
) -> dict[str, Any]:
    """Returns the run's report. `records` are the files that the caller will write.

    `on_outcome` hears of each file, with the number that are done and the number in all.
    """
    choice.parse(order.recipe.backend)
    jobs, left_out = find_jobs(order.recipe.graph(), sources, sinks, formats, records)
    for name, reason in [*left_out.items()][:_MOST_NAMED]:
        log.info("Leaving out %s: %s.", name, reason)
    if len(left_out) > _MOST_NAMED:
        log.info("Leaving out %d more, which the report option lists.", len(left_out) - _MOST_NAMED)
    parts = (order.recipe.digest(), order.seconds, order.track, order.encoding, float(order.start))
    method = hashlib.sha256(repr(parts).encode()).hexdigest()
    order = dataclasses.replace(order, recipe=order.recipe.portable(), method=method)
    running = (
        run_on_ray(order, jobs, ray_address) if ray_address else run_here(order, jobs, processes)
    )
    began, outcomes = time.perf_counter(), []
    with contextlib.closing(running):
        for outcome in running:
            outcomes.append(outcome)
            on_outcome(outcome, len(outcomes), len(jobs))
    counts, seconds = Counter(each.status for each in outcomes), sum(x.seconds for x in outcomes)
    return {status: counts[status] for status in ("written", "skipped", "failed")} | {
        "damaged": sum(each.damaged for each in outcomes),
        "left_out": len(left_out),
        "seconds": seconds,
        "speed": seconds / (time.perf_counter() - began),
        "files": [vars(each) for each in sorted(outcomes, key=lambda each: each.name)],
        "left_out_files": left_out,
    }
