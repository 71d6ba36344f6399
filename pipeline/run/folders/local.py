"""Spreads jobs over this machine's cores."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from hopline.run.folders import work
from hopline.run.folders.jobs import Job
from hopline.run.folders.work import Order, Outcome


def allowed_cores() -> int:
    """By the process's affinity, and by its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    root = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def _work(order: Order, pipe: Any, threads: int) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(work.do(order, pipe.recv()))


class _Worker:
    """It has a pipe of its own, so that a crash is traced to its job and harms no other."""

    def __init__(self, order: Order, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(order, theirs, threads))
        self.process.start()
        theirs.close()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_here(order: Order, jobs: Sequence[Job], processes: int | None) -> Generator[Outcome]:
    """A job whose process dies gets one more try."""
    waiting, retried, cores = deque(jobs), set[str](), allowed_cores()
    count = min(processes or cores, len(jobs))
    idle: list[_Worker] = []
    busy: dict[Any, tuple[_Worker, Job]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                worker = idle.pop() if idle else _Worker(order, max(cores // count, 1))
                busy[worker.pipe] = (worker, job := waiting.popleft())
                with contextlib.suppress(OSError):  # then reading finds it dead
                    worker.pipe.send(job)
            for pipe in wait([*busy]):
                worker, job = busy.pop(pipe)
                try:
                    outcome = worker.pipe.recv()
                    idle.append(worker)
                except (EOFError, OSError):
                    worker.end()
                    work.clear_drafts(job)
                    if job.name not in retried:
                        retried.add(job.name)
                        waiting.append(job)
                        continue
                    status = worker.process.exitcode
                    outcome = work.failure(job, f"its process died twice, with status {status}.")
                yield outcome
    finally:
        for worker in (*idle, *(worker for worker, _ in busy.values())):
            worker.end()
        for _, job in busy.values():
            work.clear_drafts(job)
