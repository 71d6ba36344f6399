"""Reads a value's `source`, which the tracer writes as `net.py:10 (layer 'smooth.conv')`."""

from __future__ import annotations

import re

_LAYER = re.compile(r"layer '([^']*)'\)?$")


def node_in(source: str) -> str:
    """The outermost module of its layer, which in a graph is the node. Empty if it names none."""
    match = _LAYER.search(source)
    return match[1].partition(".")[0] if match else ""
