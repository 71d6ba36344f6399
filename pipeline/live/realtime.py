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
_PRIORITY = 10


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


def promote_this_thread() -> bool:
    """Returns whether the system granted real-time priority."""
    this_thread.is_real_time = True
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(True)  # the other backends do so themselves
    if sys.platform == "win32":
        import ctypes

        kernel, time_critical = ctypes.windll.kernel32, 15
        return bool(
            kernel.SetThreadPriority(ctypes.c_void_p(kernel.GetCurrentThread()), time_critical)
        )
    if sys.platform != "linux":
        return False
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(_PRIORITY))
    except PermissionError:
        return False
    return True
