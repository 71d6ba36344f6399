"""Measures the processor time of one piece of work, on all the threads that it uses."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_PAUSE_SECONDS, _MOST_PAUSES = 0.01, 50
_IDLE_SHARE = 0.1  # of a core


def _wait_until_idle() -> None:
    """After a matrix product, NumPy's threads spin for a while, and that would count as work."""
    for _ in range(_MOST_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - before < _IDLE_SHARE * _PAUSE_SECONDS:
            return


def with_processor_seconds(work: Callable[[], Result]) -> tuple[Result, float]:
    _wait_until_idle()
    started = time.process_time()
    result = work()
    return result, time.process_time() - started
