"""Keeps the interpreter and the system out of the real-time thread's way."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hopline.threads import giving_way, this_thread

_PRIORITY, _TIME_CRITICAL = 10, 15  # on Linux, and on Windows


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
        yield _raise_priority(undo)


def _mark_thread(is_real_time: bool) -> None:
    this_thread.is_real_time = is_real_time
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(is_real_time)  # the other backends do so themselves


def _raise_priority(undo: ExitStack) -> bool:
    if sys.platform == "win32":
        import ctypes

        kernel = ctypes.windll.kernel32
        thread = ctypes.c_void_p(kernel.GetCurrentThread())
        undo.callback(kernel.SetThreadPriority, thread, kernel.GetThreadPriority(thread))
        return bool(kernel.SetThreadPriority(thread, _TIME_CRITICAL))
    if sys.platform != "linux":
        return False
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(_PRIORITY))
    except PermissionError:
        return False

    @undo.callback
    def restore() -> None:
        try:
            os.sched_setscheduler(0, policy, parameters)
        except PermissionError:  # only a privileged thread may clear this flag
            os.sched_setscheduler(0, policy | os.SCHED_RESET_ON_FORK, parameters)

    return True
