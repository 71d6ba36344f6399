"""The threads of a live run. The first failure stops them all, and none can hold up its end."""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from hopline.engine.failures import cause_of, node_failure
from hopline.engine.host_stage import HostStage
from hopline.errors import HoplineError, RunError
from hopline.graph.node import Node
from hopline.plan.bound import BoundNode
from hopline.plan.plan import Plan

log = logging.getLogger("hopline")
_DRAIN_SECONDS = 0.3  # that the rest of the run has after a failure
_QUIET_WAIT_SECONDS = 2


class Threads:
    """Starts a live run's threads, keeps their first failure, and joins them under a deadline."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.failure: BaseException | None = None
        self._deadline = self._drain_seconds = math.inf
        self._subjects: dict[threading.Thread, str] = {}

    def start(self, name: str, subject: str, *jobs: Callable[[], None]) -> threading.Thread:
        """Does each job in turn, even after one has failed. `subject` names it in messages."""

        def work() -> None:
            for job in jobs:
                try:
                    job()
                except HoplineError as error:
                    self.fail(error)
                except BaseException as error:
                    self.fail(_failure_of(subject, error))

        thread = threading.Thread(target=work, name=f"hopline-{name}", daemon=True)
        self._subjects[thread] = subject
        thread.start()
        return thread

    def fail(self, error: HoplineError, drain_seconds: float = _DRAIN_SECONDS) -> None:
        """Only the first failure is kept, since later ones usually follow from it."""
        self._drain_seconds = min(self._drain_seconds, drain_seconds)
        if not self.failure:
            self.failure = error if isinstance(error, RunError) else _as_run_error(error)
        self.stopping.set()

    def hurry(self, seconds: float) -> None:
        """Sets the deadline of `join`, unless it is earlier already."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def join(self, thread: threading.Thread, overtime: float = 0) -> bool:
        """Returns whether it ended by `overtime` seconds after the deadline.

        A failure or a Ctrl-C meanwhile brings the deadline forward.
        """
        tell_at = time.monotonic() + _QUIET_WAIT_SECONDS
        while thread.is_alive() and time.monotonic() < self._deadline + overtime:
            try:
                if self.failure:
                    self.hurry(self._drain_seconds)
                elif time.monotonic() > tell_at:
                    log.info("Waiting for %s. Ctrl-C stops at once.", self._busy_with(thread))
                    tell_at = math.inf
                time.sleep(0.01)  # an interrupted Thread.join would mark the thread as ended
            except KeyboardInterrupt:
                self.hurry(0)
        return not thread.is_alive()

    def give_up_on(self, thread: threading.Thread) -> None:
        self.fail(RunError(f"the run was stopped before {self._busy_with(thread)} had finished."))

    def _busy_with(self, thread: threading.Thread) -> str:
        innermost = sys._current_frames().get(thread.ident or 0)
        for frame, _ in traceback.walk_stack(innermost) if innermost else ():
            if isinstance(owner := frame.f_locals.get("self"), HostStage):
                return f"node '{owner.name}'"
        return self._subjects[thread]

    @contextmanager
    def watching_nodes(self, plan: Plan) -> Iterator[None]:
        """Meanwhile, an exception also ends the run if it is in a thread that a node started.

        The program's other threads are none of the run's business.
        """
        earlier_hook, is_watching = threading.excepthook, True

        def hook(failed: threading.ExceptHookArgs) -> None:
            error, name = failed.exc_value, failed.thread.name if failed.thread else ""
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if not (is_watching and error) or is_clean_exit:
                earlier_hook(failed)
            elif bound := _node_in([x for x, _ in traceback.walk_tb(error.__traceback__)], plan):
                self.fail(node_failure(bound, error))
            elif name.startswith("hopline-"):
                self.fail(_failure_of(f"the {name.removeprefix('hopline-')} thread", error))
            else:
                earlier_hook(failed)

        threading.excepthook = hook
        try:
            yield
        finally:
            is_watching = False
            if threading.excepthook is hook:
                threading.excepthook = earlier_hook


def _failure_of(subject: str, error: BaseException) -> RunError:
    failure = RunError(f"{subject} failed: {cause_of(error)}")
    failure.__cause__ = error
    return failure


def _as_run_error(error: HoplineError) -> RunError:
    """Whatever its cause, the run had started."""
    failure = RunError(str(error))
    failure.__cause__ = error
    return failure


def _node_in(frames: list[FrameType], plan: Plan) -> BoundNode | None:
    """The node whose method is among the frames, or else one whose module is."""
    for frame in frames:
        if isinstance(owner := frame.f_locals.get("self"), Node):
            return plan.nodes.get(owner.name)
    modules = {frame.f_globals.get("__name__") for frame in frames}
    return next((x for x in plan.nodes.values() if type(x.node).__module__ in modules), None)
