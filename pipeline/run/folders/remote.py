"""Spreads jobs over a Ray cluster, whose nodes see the same files at the same paths."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hopline.run import cluster
from hopline.run.folders import work
from hopline.run.folders.jobs import Job
from hopline.run.folders.work import Order, Outcome

_RETRIES, _MOST_SUBMITTED = 3, 2000
_UNSHARED = "Mount the inputs and outputs at the same paths on every node."


def _do(order: Order, job: Job) -> Outcome:
    needed = [*map(Path, job.sources.values()), *(path.parent for path in job.outputs.values())]
    for path in needed:
        if not path.exists():
            return work.failure(job, f"{socket.gethostname()} does not see {path}. {_UNSHARED}")
    return work.do(order, job)


def run_on_ray(order: Order, jobs: Sequence[Job], address: str) -> Generator[Outcome]:
    with cluster.connected(address) as ray:
        for folder in {path.parent for job in jobs for path in job.outputs.values()}:
            folder.mkdir(parents=True, exist_ok=True)
        cores = cluster.cores_on_one_node(ray, order.recipe.threads)
        order = replace(order, recipe=replace(order.recipe, threads=cores))
        task = ray.remote(num_cpus=cores, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_do)
        waiting, running = iter(jobs), dict[Any, Job]()
        while True:
            for job in itertools.islice(waiting, _MOST_SUBMITTED - len(running)):
                running[task.remote(order, job)] = job
            if not running:
                return
            for finished in ray.wait([*running], timeout=1)[0]:
                job = running.pop(finished)
                try:
                    yield ray.get(finished)
                except ray.exceptions.RayError as error:
                    work.clear_drafts(job)
                    yield work.failure(job, f"Ray gave up on it: {str(error).splitlines()[-1]}")
