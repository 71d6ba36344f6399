"""The command line, training, scoring and benchmarks. Only the names here are for import."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopline.run.live import LiveRun
    from hopline.serve.client import Client

__all__ = ["Client", "LiveRun"]
_HOMES = {"Client": "hopline.serve.client", "LiveRun": "hopline.run.live"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hopline.tools' has no attribute '{name}'")
    if name == "Client":
        from hopline.extras import require_extra

        require_extra("serve", "Client", "websockets")
    return getattr(importlib.import_module(_HOMES[name]), name)
