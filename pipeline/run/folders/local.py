"""Spreads jobs over this machine's cores."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import loky

from hopline.engine.processes import WorkerProcess
from hopline.run.folders import work
from hopline.run.folders.jobs import Job
from hopline.run.folders.work import Order, Outcome


def run_here(order: Order, jobs: Sequence[Job], processes: int | None) -> Generator[Outcome]:
    """A job whose process dies gets one more try."""
    cores = loky.cpu_count()  # by the process's affinity, and by its container's quota
    count = max(min(processes or cores // (order.recipe.threads or 1), len(jobs)), 1)
    # Each process takes no more threads than this by default, and nor does torch.
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(cores // count, 1))
    waiting, retried = deque(jobs), set[str]()
    idle: list[WorkerProcess] = []
    busy: dict[Future[Outcome], tuple[WorkerProcess, Job]] = {}

    def start(job: Job) -> None:
        worker = idle.pop() if idle else WorkerProcess({"OMP_NUM_THREADS": threads})
        try:
            busy[worker.submit(work.do, order, job)] = (worker, job)
        except loky.BrokenProcessPool:  # it died while it was idle
            worker.close()
            waiting.appendleft(job)

    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                start(waiting.popleft())
            for finished in wait(busy, return_when=FIRST_COMPLETED).done:
                worker, job = busy.pop(finished)
                if not finished.exception():
                    idle.append(worker)
                    yield finished.result()
                    continue
                worker.close()
                work.clear_drafts(job)
                if job.name in retried:
                    yield work.failure(job, "its process died twice.")
                else:
                    retried.add(job.name)
                    waiting.append(job)
    finally:
        for worker in (*idle, *(worker for worker, _ in busy.values())):
            worker.close()
        for _, job in busy.values():
            work.clear_drafts(job)
