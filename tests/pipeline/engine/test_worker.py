"""Work off the clock: its order, its bound, and cancelling it."""

import threading
import weakref

import numpy as np
import pytest

from hopline.engine.worker import Backlog, Worker


class Doubler:
    """Work that tells when it has begun, and waits to be let go."""

    def __init__(self):
        self.began, self.may_go, self.batches = threading.Event(), threading.Event(), []

    def __call__(self, items):
        self.batches.append(items)
        self.began.set()
        assert self.may_go.wait(30)
        return [2 * item for item in items]


@pytest.fixture
def work():
    return Doubler()


@pytest.fixture
def worker(work):
    yield (worker := Worker("test", work, batch_size=2))
    work.may_go.set()
    worker.close()


def test_a_full_backlog_drops_its_own_oldest_jobs_and_no_others(worker, work):
    busy, other = Backlog(worker, limit=1), Backlog(worker, limit=1)
    jobs = [busy.submit(0, size=1)]
    assert work.began.wait(30)
    neighbour = other.submit(9, size=1)
    jobs += [busy.submit(item, size=1) for item in range(1, 5)]
    work.may_go.set()
    busy.wait()
    assert [None if job.cancelled() else job.result() for job in jobs] == [0, None, None, 6, 8]
    assert (busy.drops, other.drops, neighbour.result()) == (2, 0, 18)
    assert work.batches == [[0], [9, 3], [4]] and not busy.is_busy


def test_a_backlog_that_waits_loses_nothing(worker, work):
    backlog, jobs = Backlog(worker, limit=1, waits_when_full=True), []
    sender = threading.Thread(target=lambda: jobs.extend(backlog.submit(x, 1) for x in range(6)))
    sender.start()
    sender.join(0.1)
    assert sender.is_alive()
    work.may_go.set()
    sender.join(30)
    assert [job.result() for job in jobs] == [0, 2, 4, 6, 8, 10]


def test_cancelling_frees_what_waits_and_refuses_what_comes_later(worker, work):
    backlog, chunk = Backlog(worker, limit=9), np.zeros(9)
    running = backlog.submit(1, size=1)
    assert work.began.wait(30)
    waiting, memory = backlog.submit(chunk, size=1), weakref.ref(chunk)
    del chunk
    backlog.cancel()
    assert waiting.cancelled() and memory() is None and backlog.submit(3, size=1).cancelled()
    work.may_go.set()
    assert running.result() == 2 and backlog.drops == 2


def test_a_failure_reaches_its_job_and_the_worker_goes_on(worker, work):
    work.may_go.set()
    assert isinstance(worker.submit(None).exception(), TypeError)
    assert worker.submit(4).result() == 8


def test_closing_ends_the_thread(worker):
    worker.close()
    assert worker.submit(1).cancelled()
    assert "hopline-test" not in [thread.name for thread in threading.enumerate()]
