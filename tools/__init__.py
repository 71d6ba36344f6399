"""The command line, training, evaluation and benchmarks. `LiveRun` alone is for import."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopline.tools.running.live import LiveRun

__all__ = ["LiveRun"]


def __getattr__(name: str) -> Any:
    if name != "LiveRun":
        raise AttributeError(f"module 'hopline.tools' has no attribute '{name}'")
    from hopline.tools.running.live import LiveRun

    return LiveRun
