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
from hopline.graph import registry
from hopline.graph.node import Node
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
    with _loading, giving_way(), _tracer_for(region, engine.is_live) as retrace:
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


def can_be_built_elsewhere(node: Node) -> bool:
    """False for a user's class of node, and for a model that only this process has."""
    values = [getattr(node, name) for name in registry.parameters(type(node))]
    is_local = any(callable(x) or (isinstance(x, str) and x.startswith("__main__")) for x in values)
    return type(node).__module__.startswith("hopline.") and not is_local


@contextmanager
def _tracer_for(region: Region, is_live: bool) -> Iterator[Retrace]:
    """Importing torch, which a cached start has not done, would stop every thread for many hops.
    So does collecting the garbage of a trace, which a device would notice.

    In those cases another process traces the model, if it can build the nodes.
    """
    would_stall = is_live or "torch" not in sys.modules
    if not would_stall or not all(can_be_built_elsewhere(bound.node) for bound in region.nodes):
        yield retraced
        return
    from hopline.engine.processes import WorkerProcess

    with WorkerProcess() as process:

        def elsewhere(*arguments: Any) -> Retraced:
            return process.submit(retraced, *arguments).result()

        yield elsewhere
