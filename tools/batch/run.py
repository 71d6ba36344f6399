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
from hopline.tools import console
from hopline.tools.batch.jobs import find_jobs
from hopline.tools.batch.local import run_here
from hopline.tools.batch.remote import run_on_ray
from hopline.tools.batch.work import Order


def run_batch(
    order: Order,
    sources: Mapping[str, str],
    sinks: Mapping[str, str],
    formats: Sequence[str],
    processes: int | None,
    ray_address: str | None,
) -> dict[str, Any]:
    """Returns the run's report."""
    choice.parse(order.recipe.backend)
    jobs, ignored = find_jobs(order.recipe.graph(), sources, sinks, formats)
    if ignored:
        some = ", ".join(ignored[:3]) + ", …" * (len(ignored) > 3)
        console.say(f"Leaving out {len(ignored)} file(s) that are not media by name: {some}")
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
        "seconds": seconds,
        "speed": seconds / (time.perf_counter() - began),
        "files": [vars(each) for each in sorted(outcomes, key=lambda each: each.name)],
    }
