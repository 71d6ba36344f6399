"""Keeps a compilation on one thread from holding up an event loop on another.

A thread alone is not enough. Importing torch, and collecting a trace's garbage, keep the GIL for
tenths of a second. So where it can, another process fills the compile cache, and this one reads it.
"""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from hopline import cache, progress
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.weight_swap import can_be_built_elsewhere
from hopline.errors import HoplineError
from hopline.graph.definition import Definition
from hopline.graph.spec import Spec
from hopline.plan.plan import Plan
from hopline.threads import giving_way

_POLL_SECONDS = 0.05


class PlanRequest(NamedTuple):
    """All that another process needs to make the same plan."""

    definition: Definition
    specs: Mapping[str, Spec]
    backend: str
    taps: Sequence[str]


_requests: ContextVar[list[PlanRequest] | None] = ContextVar("requests", default=None)


def note_request(request: PlanRequest) -> None:
    """`Graph.plan_for` calls it, since a live run learns its inputs' specs only while it opens."""
    if (requests := _requests.get()) is not None:
        requests.append(request)


@contextmanager
def compiling_in_background(is_unwanted: threading.Event, slots: int = 1) -> Iterator[None]:
    """For a thread that opens a graph. If the cache has all that it needs, this does nothing."""
    requests: list[PlanRequest] = []
    with ExitStack() as afterwards:

        def on_first_miss() -> None:
            afterwards.enter_context(giving_way())
            if requests and "torch" not in sys.modules and _is_portable(requests[-1].definition):
                _fill_cache_elsewhere(requests[-1], slots, is_unwanted)

        afterwards.callback(_requests.reset, _requests.set(requests))
        afterwards.enter_context(cache.before_first_miss(on_first_miss))
        yield


def _is_portable(definition: Definition) -> bool:
    return all(can_be_built_elsewhere(each.node) for each in definition.nodes.values())


def _fill_cache_elsewhere(request: PlanRequest, slots: int, is_unwanted: threading.Event) -> None:
    """If that fails, this process compiles too, and so meets the same error and raises it."""
    from hopline.engine.processes import WorkerProcess

    progress.report("in another process")
    with WorkerProcess() as process:
        job = process.submit(_fill_cache, request, slots)
        while not concurrent.futures.wait([job], _POLL_SECONDS).done:
            if is_unwanted.is_set():
                raise HoplineError("it was closed while it compiled.\nOpen it again.")


def _fill_cache(request: PlanRequest, slots: int) -> None:
    plan = Plan(request.definition, request.specs, request.backend, taps=request.taps)
    Feed(Engine(plan, slots)).close()  # some nodes compile their model when they open
