"""A connection to a Ray cluster."""

from __future__ import annotations

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.media.targets import shown_url


def _require_listener(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if not place.hostname or not place.port:
            raise ValueError("it has no port")
        socket.create_connection((place.hostname, place.port), 5).close()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HoplineError(
            f"cannot reach Ray at {shown_url(address)}: {cause}.\n"
            "Give the HOST:PORT that `ray start --head` printed, or auto."
        ) from None


def cores_on_one_node(ray: Any, threads: int | None) -> int:
    """For a task or a replica. Ray would wait for ever if it asked for more than any node has."""
    largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
    return max(min(threads or 1, int(largest)), 1)


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the `ray` module."""
    require_extra("ray", "running on a cluster", "ray")
    if address != "auto":
        _require_listener(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        raise HoplineError(f"cannot join Ray at {shown_url(address)}: {error}") from None
    signal.signal(signal.SIGTERM, handler)  # Ray's own would skip our cleaning up
    try:
        yield ray
    finally:
        ray.shutdown()
