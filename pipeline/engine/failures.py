"""Turns whatever a node raises into an error that names the node."""

from __future__ import annotations

import threading

from hopline.errors import HoplineError, RunError
from hopline.plan.bound import BoundNode


def cause_of(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({'' if error.code is None else repr(error.code)})"
    if isinstance(error, HoplineError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def is_interrupt(error: BaseException) -> bool:
    """Ctrl-C is raised in whatever the main thread is doing, and is no fault of that code."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and isinstance(error, KeyboardInterrupt)


def node_failure(bound: BoundNode, error: BaseException, slot: int | None = None) -> RunError:
    failure = RunError(f"{bound.where}: node '{bound.name}' failed: {cause_of(error)}", slot)
    failure.__cause__ = error
    return failure
