"""Keeps the interpreter and the system out of the real-time thread's way."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hopline.threads import giving_way, raise_priority, this_thread


@contextmanager
def quiet_interpreter() -> Iterator[None]:
    """Collections go on, so garbage cannot pile up, but they skip all that exists now."""
    gc.collect()
    with giving_way():
        yield


@contextmanager
def promoted() -> Iterator[bool]:
    """Makes this thread a real-time one for a while. Gives whether the system granted priority."""
    with ExitStack() as undo:
        _mark_thread(is_real_time=True)
        undo.callback(_mark_thread, is_real_time=False)
        yield raise_priority(undo)


def _mark_thread(is_real_time: bool) -> None:
    this_thread.is_real_time = is_real_time
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(is_real_time)  # the other backends do so themselves
