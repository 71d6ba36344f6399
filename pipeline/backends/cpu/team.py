"""The threads that help a thread with its steps.

Each thread that steps has a team of its own, whatever executors it steps. So no two leaders ever
want the same helper, and a real-time thread's helpers have its priority. Helpers stay in machine
code and never take the GIL. They end when their leader does.
"""

from __future__ import annotations

import ctypes
import functools
import os
import statistics
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from hopline.backends.cpu import team_code
from hopline.backends.cpu.machine import MachineCode, host_target, object_code
from hopline.backends.cpu.team_code import (
    ACQUIRE,
    CREDIT_LINE,
    FIRST_SEAT,
    LINE_WORDS,
    LOCK,
    MOST_CREDIT,
    RELEASE,
    SIZE,
    STEP,
)
from hopline.errors import HoplineWarning
from hopline.threads import MOST_THREADS, raise_priority, this_thread

_MOST_CREDIT_SECONDS = 0.03  # several of the turns in which a system runs other programs
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
# Python's C library has locks on every system. They need no GIL, and any thread may release one.
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, _POINTER)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release = ctypes.PYFUNCTYPE(None, _POINTER)(("PyThread_release_lock", ctypes.pythonapi))


class _Code:
    """The functions of team_code.py, loaded."""

    def __init__(self) -> None:
        self._loaded = code = MachineCode(object_code(team_code.team_text(host_target())))
        self.step = code.address
        self.help = ctypes.CFUNCTYPE(None, _POINTER, _COUNT)(code.address_of("help"))
        deal = ctypes.PYFUNCTYPE(None, _POINTER, _COUNT, _POINTER, _POINTER, _COUNT)
        self.deal = deal(code.address_of("deal"))
        ticks = ctypes.PYFUNCTYPE(_COUNT)(code.address_of("ticks"))
        rate = statistics.median(_ticks_a_second(ticks) for _ in range(3))
        self.most_credit = round(_MOST_CREDIT_SECONDS * rate)


def _ticks_a_second(ticks: Callable[[], int]) -> float:
    """Measures the rate of the processor's cycle counter."""
    first, began = ticks(), time.perf_counter()
    while (seconds := time.perf_counter() - began) < 1e-4:
        pass
    return (ticks() - first) / seconds


@functools.cache
def load_code() -> _Code:
    """Call it ahead, so that no hop has to."""
    return _Code()


def _free_locks(locks: list[int], process: int) -> None:
    if os.getpid() == process:
        for lock in locks:
            _free_lock(lock)


class _Seats:
    """The memory and the locks of a team. They last until its last thread has let go of them."""

    def __init__(self) -> None:
        self._code, self._process, self._locks = load_code(), os.getpid(), list[int]()
        memory = np.zeros((FIRST_SEAT + MOST_THREADS + 1) * LINE_WORDS, np.uint64)
        start = -(memory.ctypes.data // memory.itemsize) % LINE_WORDS
        self._lines = memory[start : start - LINE_WORDS].reshape(-1, LINE_WORDS)
        self.address: int = self._lines.ctypes.data
        acquire, release = (ctypes.cast(x, _POINTER).value or 0 for x in (_acquire, _release))
        self._lines[0, [STEP, ACQUIRE, RELEASE, SIZE]] = self._code.step, acquire, release, 1
        self._lines[0, MOST_CREDIT] = self._lines[CREDIT_LINE, 0] = self._code.most_credit
        self._add_lock(0)
        weakref.finalize(self, _free_locks, self._locks, self._process).atexit = False

    @property
    def size(self) -> int:
        return int(self._lines[0, SIZE])

    def _add_lock(self, thread: int) -> None:
        """The new lock starts out held, so that whoever takes it next sleeps."""
        if not (lock := _new_lock()):
            raise RuntimeError("cannot allocate a lock")
        _acquire(lock, 1)
        self._locks.append(lock)
        self._lines[FIRST_SEAT + thread, LOCK] = lock

    def add_helper(self) -> None:
        """The seat is counted before its thread starts, or Ctrl-C could leave two in one seat.

        A seat without a thread does no harm, since the others claim its pieces.
        """
        thread = self.size
        self._add_lock(thread)
        self._lines[0, SIZE] = thread + 1
        arguments = (thread, this_thread.is_real_time, threading.get_native_id())
        threading.Thread(None, self._help, "hopline-helper", arguments, daemon=True).start()

    def _help(self, thread: int, is_real_time: bool, leader: int) -> None:
        if threading.get_native_id() == leader:  # a green thread, as gevent's, would never yield
            return
        with ExitStack() as undo:
            if is_real_time:
                raise_priority(undo)
            self._code.help(self.address, thread)

    def dismiss(self) -> None:
        if os.getpid() == self._process:  # a forked child has none of the helpers
            self._code.deal(self.address, self.size, None, None, self.size)


class _Team:
    """What only the leader holds, so that it is collected when the leader ends."""

    def __init__(self) -> None:
        self._seats = _Seats()
        self.address, self.asked_for = self._seats.address, 1
        weakref.finalize(self, self._seats.dismiss).atexit = False

    def grow(self, threads: int) -> None:
        self.asked_for = threads
        try:
            while self._seats.size < threads:
                self._seats.add_helper()
        except RuntimeError as error:  # at the system's limit, or while Python exits
            message = f"it runs on fewer than {threads} threads: {error}"
            warnings.warn(message, HoplineWarning, stacklevel=2)


class _Teams(threading.local):
    """The calling thread's teams: one for real-time work, and one for the rest."""

    def __init__(self) -> None:
        self.by_priority: dict[bool, _Team] = {}


_teams = _Teams()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _teams.by_priority.clear())


def team_address(threads: int) -> int:
    """The address of the calling thread's team, grown to at least so many threads in all."""
    teams, is_real_time = _teams.by_priority, this_thread.is_real_time
    team = teams.get(is_real_time) or teams.setdefault(is_real_time, _Team())
    if team.asked_for < threads:
        team.grow(threads)
    return team.address
