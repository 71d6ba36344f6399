"""Shows what a compilation is doing, once it has taken long enough for someone to wonder."""

from __future__ import annotations

import gc
import logging
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

log = logging.getLogger("hopline")
QUIET_SECONDS = 2.0
_REDRAW_SECONDS, _LOG_SECONDS = 0.25, 2.0
_ALLOCATIONS_A_COLLECTION = 100_000


class _Compilation:
    """A thread redraws one line on a terminal or in a notebook, and otherwise writes to the log."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.activity = ""  # none yet, as for a model that the cache has
        self.was_interrupted = False
        self.defers_interrupts = False
        self._started = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, name="hopline-progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _show(self) -> None:
        if self._done.wait(QUIET_SECONDS):
            return
        if sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._redraw_until_done()
        else:
            self._log_until_done()

    def _line(self) -> str:
        seconds = time.monotonic() - self._started
        doing = f"Compiling {self.subject}: {self.activity}"
        return f"{doing if self.activity else f'Loading {self.subject}'} ({seconds:.0f} s)"

    def _redraw_until_done(self) -> None:
        width = shutil.get_terminal_size().columns - 1
        while True:
            print(f"\r{self._line():{width}.{width}}", end="", file=sys.stderr, flush=True)
            if self._done.wait(_REDRAW_SECONDS):
                print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
                return

    def _log_until_done(self) -> None:
        logged = None
        while True:
            if self.activity != logged:
                logged = self.activity
                log.info("%s", self._line())
            if self._done.wait(_LOG_SECONDS):
                return


_current: ContextVar[_Compilation | None] = ContextVar("compilation", default=None)


def report(activity: str) -> None:
    """Says what the compilation does from now on. Outside one, this does nothing."""
    stop_if_interrupted()
    if compilation := _current.get():
        compilation.activity = activity


def stop_if_interrupted() -> None:
    if (compilation := _current.get()) and compilation.was_interrupted:
        raise KeyboardInterrupt


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """A first Ctrl-C then waits for `stop_if_interrupted`. A second one does not.

    Raised just anywhere in a trace, it could leave torch with our modes on for good.
    """
    compilation = _current.get()
    if compilation is None or compilation.defers_interrupts:
        yield
        return
    compilation.defers_interrupts = True
    try:
        yield
    finally:
        compilation.defers_interrupts = False


@contextmanager
def compiling(subject: str) -> Iterator[None]:
    """Surrounds work that may take seconds. Inside another such block, it adds nothing."""
    if _current.get():
        yield
        return
    compilation = _Compilation(subject)
    token = _current.set(compilation)
    try:
        with _noting_interrupts(compilation), _collecting_seldom():
            yield
    finally:
        _current.reset(token)
        compilation.close()


@contextmanager
def _noting_interrupts(compilation: _Compilation) -> Iterator[None]:
    """Python drops a Ctrl-C that arrives in a finaliser, and so may a model's own `except`."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        may_wait = compilation.defers_interrupts and not compilation.was_interrupted
        compilation.was_interrupted = True
        if not may_wait:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if not compilation.was_interrupted:  # or else the error is only a result of that
            raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if compilation.was_interrupted:
        raise KeyboardInterrupt


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Traces are many small objects that all stay. Looking them over took a sixth of the time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS_A_COLLECTION:  # as while another thread compiles
        yield
        return
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
