"""How many threads a run may use, what the calling one is for, and who may get in its way."""

from __future__ import annotations

import gc
import numbers
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hopline.errors import HoplineError

MOST_THREADS = 256
_PRIORITY, _TIME_CRITICAL = 10, 15  # on Linux, and on Windows
# A thread that wants the GIL waits this long for a busy one, each time. Python's default is 5 ms.
# Much shorter, and the busy one takes it back so soon that a hop is spent on handing it over.
_SWITCH_MICROSECONDS = 70


class _ThisThread(threading.local):
    is_real_time = False


this_thread = _ThisThread()


def _cores() -> int:
    try:
        import loky
    except RuntimeError:  # the main thread has ended, and Python may start no more threads either
        return 1
    return min(int(loky.cpu_count()), MOST_THREADS)  # by affinity, and by the container's quota


def allowed_cores() -> int:
    """The threads that a run may take without being asked to.

    Whoever starts a process for each core sets `OMP_NUM_THREADS`, as Ray and joblib do.
    """
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(share), _cores()) if share.isdecimal() and int(share) else _cores()


def checked_threads(threads: object) -> int | None:
    """A user's `threads`, limited to the cores, since more would only wait for each other."""
    if threads is None:
        return None
    if not isinstance(threads, numbers.Integral) or isinstance(threads, bool) or int(threads) < 1:
        raise HoplineError(
            f"threads cannot be {threads!r}.\nGive a whole number from 1, or leave it out."
        )
    return min(int(threads), _cores())


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps torch to one thread.

    Probes and hops are small, and on a busy machine threads that wait for each other crawl.
    """
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def giving_way() -> Iterator[None]:
    """In this block no thread keeps the GIL for long.

    Threads switch sooner, and garbage collections are short, since they skip all older objects.
    """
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


def raise_priority(undo: ExitStack) -> bool:
    """Asks for real-time priority for the calling thread. Returns whether it was granted."""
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
