"""`hopline.load`, and the ways to run what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.graph import reader
from hopline.graph.bound import in_order
from hopline.graph.definition import Definition
from hopline.graph.node import Sink, Source
from hopline.graph.plan import Plan
from hopline.graph.spec import Spec
from hopline.runtime.engine import Engine
from hopline.runtime.pool import Pool
from hopline.runtime.samples import as_channels_first
from hopline.runtime.stream import Stream

_BLOCK = 2**16


def load(graph: str | Path, /, **settings: Any) -> Graph:
    """Read a graph file, or a shipped graph by name.

    `settings` are the graph's `params`, or a node's as `**{"flow.steps": 2}`.
    """
    return Graph(reader.define(reader.find(graph), settings))


class Graph:
    """A checked graph. It holds no stream's state, so threads may share it.

    `rate` and `channels` describe the input. With several inputs they may be dicts, by name.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._plans: dict[Any, Plan] = {}
        nodes = in_order(definition)
        self.inputs = tuple(each.name for each in nodes if isinstance(each.node, Source))
        self.outputs = tuple(each.name for each in nodes if isinstance(each.node, Sink))

    def _by_input(self, given: Any, what: str) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            return dict.fromkeys(self.inputs, given)
        if set(given) != set(self.inputs):
            raise HoplineError(
                f"{what} are given for {list(given)}.\nGive them for {list(self.inputs)}."
            )
        return dict(given)

    def _plan(self, rate: Any, channels: Any, backend: str) -> Plan:
        rates, counts = self._by_input(rate, "rates"), self._by_input(channels, "channels")
        specs = {name: Spec.audio(rates[name], counts[name]) for name in self.inputs}
        return self._plan_for(specs, backend)

    def _plan_for(self, specs: Mapping[str, Spec], backend: str) -> Plan:
        key = (*specs.values(), backend)
        if key not in self._plans:
            self._plans[key] = Plan(self._definition, specs, backend)
        return self._plans[key]

    def plan(
        self, rate: Any = 48000, channels: Any = 1, *, backend: str = "auto"
    ) -> dict[str, Any]:
        """What `hopline plan --json` prints."""
        return self._plan(rate, channels, backend).as_json()

    def open(
        self, rate: Any, channels: Any = 1, *, backend: str = "auto", constant: bool = False
    ) -> Stream:
        """Start a stream. With `constant`, each push returns as many samples as it was given."""
        plan = self._plan(rate, channels, backend)
        plan.check_budget(live=True)
        return Stream(Engine(plan), 0, constant)

    def open_pool(
        self,
        slots: int,
        rate: Any,
        channels: Any = 1,
        *,
        backend: str = "auto",
        realtime: bool = True,
    ) -> Pool:
        """Room for streams that step as one batch. With `realtime`, only as many as keep up."""
        if not isinstance(slots, int) or slots < 1:
            raise HoplineError(f"a pool cannot have {slots} slots.\nGive at least one.")
        plan = self._plan(rate, channels, backend)
        plan.check_budget(live=realtime)
        return Pool(Engine(plan, slots), realtime)

    def process(self, samples: Any, rate: Any, *, backend: str = "auto") -> Any:
        """Run whole arrays through, as `open`, `push` and `flush` would."""
        if len(self.inputs) > 1 and not isinstance(samples, Mapping):
            raise HoplineError(
                f"this graph has several inputs.\nPass a dict of {list(self.inputs)}."
            )
        given = self._by_input(samples, "samples")
        arrays = {name: as_channels_first(x, None) for name, x in given.items()}
        plan = self._plan(rate, {name: len(x) for name, x in arrays.items()}, backend)
        plan.check_budget(live=False)
        with Stream(Engine(plan, whole_files=True), 0) as stream:
            parts = [
                stream._push({name: x[:, start : start + _BLOCK] for name, x in arrays.items()})
                for start in range(0, max(x.shape[1] for x in arrays.values()), _BLOCK)
            ]
            parts.append(stream._flush())
            whole = {
                name: np.concatenate([part[name] for part in parts], -1) for name in self.outputs
            }
            return stream._as_given(whole, flat=all(np.ndim(x) == 1 for x in given.values()))
