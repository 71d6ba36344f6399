"""What the calling thread is for, and how much other threads may get in its way."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A thread that wants the GIL waits this long for a busy one, each time. Python's default is 5 ms.
# Much shorter, and the busy one takes it back so soon that a hop is spent on handing it over.
_SWITCH_MICROSECONDS = 70


class _ThisThread(threading.local):
    is_real_time = False


this_thread = _ThisThread()


@contextmanager
def one_thread() -> Iterator[None]:
    """Probes and hops are small. On a busy machine, threads that wait for each other crawl."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def giving_way() -> Iterator[None]:
    """Meanwhile no thread keeps the GIL for long, since collections skip all that exists now."""
    interval = sys.getswitchinterval()
    if round(interval * 1e6) <= _SWITCH_MICROSECONDS:  # a live run has seen to it
        yield
        return
    gc.freeze()
    sys.setswitchinterval(_SWITCH_MICROSECONDS / 1e6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.unfreeze()
