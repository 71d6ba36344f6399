"""Runs a batch, shows how it goes, and sums it up."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hopline.backends import choice
from hopline.run.folders.jobs import find_jobs
from hopline.run.folders.local import run_here
from hopline.run.folders.remote import run_on_ray
from hopline.run.folders.work import Order
from hopline.tools import console

_MOST_NAMED = 5


def run_batch(
    order: Order,
    sources: Mapping[str, str],
    sinks: Mapping[str, str],
    formats: Sequence[str],
    processes: int | None,
    ray_address: str | None,
    records: Sequence[str],
) -> dict[str, Any]:
    """Returns the run's report. `records` are the files that the caller will write."""
    choice.parse(order.recipe.backend)
    jobs, left_out = find_jobs(order.recipe.graph(), sources, sinks, formats, records)
    for name, reason in [*left_out.items()][:_MOST_NAMED]:
        console.say(f"Leaving out {name}: {reason}.")
    if len(left_out) > _MOST_NAMED:
        console.say(f"Leaving out {len(left_out) - _MOST_NAMED} more, which --report lists.")
    parts = (order.recipe.digest(), order.seconds, order.track, order.encoding, order.start)
    method = hashlib.sha256(repr(parts).encode()).hexdigest()
    order = dataclasses.replace(order, recipe=order.recipe.portable(), method=method)
    running = (
        run_on_ray(order, jobs, ray_address) if ray_address else run_here(order, jobs, processes)
    )
    began, outcomes = time.perf_counter(), []
    with contextlib.closing(running), console.progress_bar() as bar:
        task = bar.add_task(f"0/{len(jobs)} files", total=len(jobs))
        for outcome in running:
            outcomes.append(outcome)
            done = f"{len(outcomes)}/{len(jobs)}"
            bar.update(task, advance=1, description=f"{done} files")
            if bar.disable:
                console.say(f"{done} {outcome.name}: {outcome.status}")
            for message in outcome.messages * (outcome.status != "failed"):
                console.say(f"warning: {outcome.name}: {message}.")
    counts, seconds = Counter(each.status for each in outcomes), sum(x.seconds for x in outcomes)
    return {status: counts[status] for status in ("written", "skipped", "failed")} | {
        "damaged": sum(each.damaged for each in outcomes),
        "left_out": len(left_out),
        "seconds": seconds,
        "speed": seconds / (time.perf_counter() - began),
        "files": [vars(each) for each in sorted(outcomes, key=lambda each: each.name)],
        "left_out_files": left_out,
    }
