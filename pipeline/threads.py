"""What the calling thread is for, and how many threads torch may add to it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
