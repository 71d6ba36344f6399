"""Hopline runs offline PyTorch models live: same output, known latency, faster.

Names load on first use, because importing torch takes seconds and a cached graph needs none of it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopline.api.graph import Graph, load
    from hopline.api.model_stream import ModelStream
    from hopline.api.streamify import streamify
    from hopline.engine.engine import Engine
    from hopline.engine.feed import Feed
    from hopline.engine.pool import Pool
    from hopline.engine.stream import Stream
    from hopline.errors import HoplineError, HoplineWarning, NotStreamable, PoolFull, RunError
    from hopline.events import Event
    from hopline.graph.node import HostNode, Live, TensorNode
    from hopline.graph.spec import Spec
    from hopline.primitives import noise, scan

__all__ = [
    "Engine",
    "Event",
    "Feed",
    "Graph",
    "HoplineError",
    "HoplineWarning",
    "HostNode",
    "Live",
    "ModelStream",
    "NotStreamable",
    "Pool",
    "PoolFull",
    "RunError",
    "Spec",
    "Stream",
    "TensorNode",
    "load",
    "noise",
    "scan",
    "streamify",
]
_HOMES = {
    "api.model_stream": ("ModelStream",),
    "api.streamify": ("streamify",),
    "errors": ("HoplineError", "HoplineWarning", "NotStreamable", "PoolFull", "RunError"),
    "events": ("Event",),
    "api.graph": ("Graph", "load"),
    "graph.node": ("HostNode", "Live", "TensorNode"),
    "graph.spec": ("Spec",),
    "primitives": ("noise", "scan"),
    "engine.engine": ("Engine",),
    "engine.feed": ("Feed",),
    "engine.pool": ("Pool",),
    "engine.stream": ("Stream",),
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("hopline.testing")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"hopline.{home}"), name)
    raise AttributeError(f"module 'hopline' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
