"""Changes a node's weights while its engine runs."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hopline.engine.engine import Engine
from hopline.engine.region_stage import RegionStage
from hopline.errors import HoplineError, suggest
from hopline.plan.new_weights import Retrace, Retraced, retraced
from hopline.plan.region import Region
from hopline.threads import giving_way

Swap = Callable[[], None]
_loading = threading.Lock()  # so that swaps take effect in the order in which they were prepared


def swap_weights(
    engine: Engine, node: str, path: str | Path, between_hops: Callable[[Swap], None]
) -> None:
    """Does all the slow work on this thread, and hands `between_hops` the little that is left."""
    region, stage = _home_of(engine, node)
    with _loading, giving_way(), _tracer_for(region) as retrace:
        between_hops(stage.prepare_weights(node, path, retrace))
        gc.collect()  # traces have cycles. Later, this would have to look at all other objects too


def _home_of(engine: Engine, node: str) -> tuple[Region, RegionStage]:
    nodes = engine.plan.nodes
    if node not in nodes:
        raise HoplineError(f"this graph has no node '{node}'.\n{suggest(node, nodes)}")
    for region, stage in zip(engine.plan.regions, engine.regions, strict=True):
        if any(bound.name == node for bound in region.nodes):
            return region, stage
    raise HoplineError(
        f"node '{node}' is not compiled, so it cannot change its weights while it runs.\n"
        "Open another stream with them."
    )


@contextmanager
def _tracer_for(region: Region) -> Iterator[Retrace]:
    """A cached start has not imported torch, and that would stop every thread for many hops.

    So it is left to another process, unless that could not import a user's class of node.
    """
    are_ours = all(type(bound.node).__module__.startswith("hopline.") for bound in region.nodes)
    if "torch" in sys.modules or not are_ours:
        yield retraced
        return
    from hopline.engine.processes import WorkerProcess

    with WorkerProcess() as process:

        def elsewhere(*arguments: Any) -> Retraced:
            return process.submit(retraced, *arguments).result()

        yield elsewhere
