"""Says so when a file has sound, but a node that listens for speech found none in it."""

from __future__ import annotations

import warnings

import numpy as np

from hopline.engine.feed import Feed
from hopline.errors import HoplineWarning
from hopline.graph.roles import Listener
from hopline.media.timeline import Timed


class UnheardSound:
    """Watches the input of a run on files, and asks its listening nodes at the end."""

    def __init__(self, feed: Feed) -> None:
        self._listeners = [node for node in feed.host_nodes if isinstance(node, Listener)]
        self._has_sound = False

    def note(self, item: Timed) -> None:
        """A constant, such as silence with an offset, is no sound."""
        if self._listeners and not self._has_sound and item.kind == "audio":
            self._has_sound = bool(np.diff(item.data).any())

    def warn(self, name: str) -> None:
        """Once the stream has been flushed."""
        missed = next((node.listens_for for node in self._listeners if not node.has_heard()), None)
        if missed and self._has_sound:
            warnings.warn(f"{name} has sound, but no {missed} was found in it", HoplineWarning, 2)
