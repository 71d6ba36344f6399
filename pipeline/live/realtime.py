"""Keeps the interpreter and the system out of the real-time thread's way."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hopline.threads import this_thread

# A thread that wants the GIL waits this long for a busy one, each time. Python's default is 5 ms.
# Much shorter, and the busy one takes it back so soon that a hop is spent on handing it over.
_SWITCH_SECONDS = 0.00007
_PRIORITY, _TIME_CRITICAL = 10, 15  # on Linux, and on Windows


@contextmanager
def quiet_interpreter() -> Iterator[None]:
    """Collections go on, so garbage cannot pile up, but they skip all that exists now."""
    interval = sys.getswitchinterval()
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.unfreeze()


@contextmanager
def promoted() -> Iterator[bool]:
    """Makes this thread a real-time one. Gives whether the system granted the priority."""
    try:
        yield _set_real_time(True)
    finally:
        _set_real_time(False)


def _set_real_time(is_on: bool) -> bool:
    this_thread.is_real_time = is_on
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(is_on)  # the other backends do so themselves
    if sys.platform == "win32":
        import ctypes

        kernel, priority = ctypes.windll.kernel32, _TIME_CRITICAL if is_on else 0
        return bool(kernel.SetThreadPriority(ctypes.c_void_p(kernel.GetCurrentThread()), priority))
    if sys.platform != "linux":
        return False
    policy, priority = (os.SCHED_FIFO, _PRIORITY) if is_on else (os.SCHED_OTHER, 0)
    try:
        os.sched_setscheduler(0, policy | os.SCHED_RESET_ON_FORK, os.sched_param(priority))
    except PermissionError:
        return False
    return True
