"""The command line, training, scoring and benchmarks. Only the names here are for import."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopline.run.async_live import AsyncLiveRun
    from hopline.run.live import LiveRun
    from hopline.serve.async_client import AsyncClient
    from hopline.serve.client import Client

__all__ = ["AsyncClient", "AsyncLiveRun", "Client", "LiveRun"]
_HOMES = {
    "AsyncClient": "hopline.serve.async_client",
    "AsyncLiveRun": "hopline.run.async_live",
    "Client": "hopline.serve.client",
    "LiveRun": "hopline.run.live",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hopline.tools' has no attribute '{name}'")
    if name.endswith("Client"):
        from hopline.extras import require_extra

        require_extra("serve", name, "websockets")
    return getattr(importlib.import_module(_HOMES[name]), name)
