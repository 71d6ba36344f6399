"""A graph that shows pictures beside what another graph makes of them, with live figures."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from hopline.api.builder import GraphBuilder
from hopline.api.graph import Graph
from hopline.nodes.video.text import Text
from hopline.program.value import Array
from hopline.run.pictures import Pictures

_READING_SECONDS = 1.0  # for which each reading stands, so that it can be read


class Readout:
    """Words for the last second's frame rate, and for the newest frame's latency."""

    def __init__(self) -> None:
        self.pictures: Pictures | None = None
        """Those of the run, once it has started."""
        self._words, self._read_at, self._shown = "", 0.0, 0

    def __call__(self) -> str:
        now = time.monotonic()
        if self.pictures and now > self._read_at + _READING_SECONDS:
            drawn = self.pictures.outlets[0].latency
            if self._read_at:
                rate = (drawn.hops - self._shown) / (now - self._read_at)
                self._words = f"{rate:.0f} frames a second, {drawn.latest * 1000:.0f} ms"
            self._read_at, self._shown = now, drawn.hops
        return self._words


class _Label(Text):
    """Writes whatever a function says at each frame."""

    says: Callable[[], str]

    def process(self, *chunks: Array) -> Array:
        self.text = self.says()
        return super().process(*chunks)


def side_by_side(effect: Graph, readout: Readout) -> Graph:
    """The effect's live parameters stay live."""
    build = GraphBuilder()
    camera = build.add("video_in", colour="auto")
    before = build.add("text", camera, text="before")
    # A stream copies its nodes, and all that they hold but functions.
    label = _Label(text="after", says=lambda: f"after   {readout()}".strip())
    after = build.add(label, build.add_with_params(effect, camera, name="effect"))
    build.add("video_out", build.add("side_by_side", before, after))
    return Graph(replace(build.build().definition, path=effect.definition.path))
