"""Keeps the rest of the process from breaking the capture of a CUDA graph.

A capture is broken by another capture, by a wait for the whole card, and by the end of a graph or
of an allocation, in whichever thread. So all of these happen under one lock. Steps need none.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_releases: deque[Callable[[], object]] = deque()


def _release_abandoned() -> None:
    while _releases:
        _releases.popleft()()


@contextmanager
def exclusive() -> Iterator[None]:
    with _lock:
        _release_abandoned()
        try:
            yield
        finally:
            _release_abandoned()


def release_after(owner: object, release: Callable[[], object]) -> None:
    """Calls `release` under the lock, once `owner` is gone."""
    weakref.finalize(owner, _abandon, release).atexit = False


def _abandon(release: Callable[[], object]) -> None:
    """The garbage collector may call this in the middle of a capture, so it must not wait."""
    _releases.append(release)
    if _lock.acquire(blocking=False):
        try:
            _release_abandoned()
        finally:
            _lock.release()
