"""`hopline.load`, and the ways to run what it returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hopline.engine.engine import Engine
from hopline.engine.pool import Pool
from hopline.engine.samples import as_channels_first, as_frames
from hopline.engine.stream import Stream
from hopline.errors import HoplineError
from hopline.graph import reader
from hopline.graph.definition import Definition
from hopline.graph.node import Entry, Sink, Source
from hopline.graph.spec import Spec
from hopline.plan.bound import bind, in_order
from hopline.plan.plan import Plan

MOST_SLOTS, MOST_POOL_BYTES = 65536, 2**36


def load(graph: str | Path, /, **settings: Any) -> Graph:
    """Read a graph file, or a shipped graph by name.

    `settings` are the graph's `params`, or a node's as `**{"flow.steps": 2}`.
    """
    return Graph(reader.define(reader.find(graph), settings))


class Graph:
    """A checked graph. It holds no stream's state, so threads may share it.

    `rate` and `channels` describe audio. Video has `rate` frames a second, of `size`: a width and
    a height. With several inputs, each may be a dict by name.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._plans: dict[Any, Plan] = {}
        nodes = in_order(definition)
        self.inputs = tuple(each.name for each in nodes if isinstance(each.node, Source))
        self._sources = self.inputs
        self.inputs = (definition.entry,) if definition.entry else self.inputs
        self.outputs = tuple(each.name for each in nodes if isinstance(each.node, Sink))

    def _by_input(self, given: Any, what: str) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            return dict.fromkeys(self.inputs, given)
        if set(given) != set(self.inputs):
            raise HoplineError(
                f"{what} are given for {list(given)}.\nGive them for {list(self.inputs)}."
            )
        return dict(given)

    def from_features(self) -> Graph:
        """The graph from its `features_in` node on. It takes (channels, values, frames).

        `rate` is then the sample rate that the features were made at.
        """
        entries = [n for n, each in self._definition.nodes.items() if isinstance(each.node, Entry)]
        if len(entries) != 1 or len(self._sources) > 1:
            raise HoplineError(
                f"{self._definition.path.name} does not take features.\n"
                "Give it audio, or mark one place in it with a `features_in` node."
            )
        return Graph(dataclasses.replace(self._definition, entry=entries[0]))

    def _kinds(self, port: str) -> tuple[str, ...]:
        node = self._definition.nodes[port].node
        return node.kinds if isinstance(node, Source | Sink) else ("features",)

    def _plan(self, rate: Any, channels: Any, backend: str, size: Any = None) -> Plan:
        def each(given: Any, name: str) -> Any:
            return given.get(name) if isinstance(given, Mapping) else given

        specs = {}
        for source, name in zip(self._sources, self._by_input(rate, "rates"), strict=True):
            source = source if self._definition.entry else name
            kinds, sides = self._kinds(source), each(size, name)
            if kinds == ("video",) and not sides:
                raise HoplineError(f"'{name}' takes video.\nPass size=(width, height).")
            node = self._definition.nodes[source].node
            own = node.own_spec(each(channels, name)) if isinstance(node, Source) else None
            specs[source] = own or (
                Spec.video(each(rate, name), *sides)
                if sides and "video" in kinds
                else Spec.audio(each(rate, name), each(channels, name))
            )
        plan = self._plan_for({name: specs[name] for name in self._sources}, backend)
        for spec in plan.inputs.values() if self._definition.entry else ():
            if spec.framing and (made_at := spec.rate * spec.framing.hop) != specs[source].rate:
                raise HoplineError(f"its features are made at {made_at} Hz.\nPass rate={made_at}.")
        return plan

    def _plan_at_own_rate(self, channels: int, backend: str) -> Plan:
        """For features that come with no rate: that of the audio which the graph makes them of."""
        stand_in = {self._sources[0]: Spec.audio(48000, channels)}
        spec = bind(self._definition, stand_in)[self.inputs[0]].outputs["out"]
        assert spec.framing
        return self._plan(spec.rate * spec.framing.hop, channels, backend)

    def _plan_for(self, specs: Mapping[str, Spec], backend: str) -> Plan:
        key = (*specs.values(), backend)
        if key not in self._plans:
            self._plans[key] = Plan(self._definition, specs, backend)
        return self._plans[key]

    def plan(
        self, rate: Any = 48000, channels: Any = 1, *, size: Any = None, backend: str = "auto"
    ) -> dict[str, Any]:
        """What `hopline plan --json` prints."""
        return self._plan(rate, channels, backend, size).as_json()

    def open(
        self,
        rate: Any,
        channels: Any = 1,
        *,
        size: Any = None,
        backend: str = "auto",
        constant: bool = False,
    ) -> Stream:
        """Start a stream. With `constant`, each push returns as many samples as it was given."""
        plan = self._plan(rate, channels, backend, size)
        plan.check_budget(live=True)
        return Stream(Engine(plan), 0, constant)

    def open_pool(
        self,
        slots: int,
        rate: Any,
        channels: Any = 1,
        *,
        size: Any = None,
        backend: str = "auto",
        realtime: bool = True,
    ) -> Pool:
        """Room for streams that step as one batch. With `realtime`, only as many as keep up."""
        if not isinstance(slots, int) or not 1 <= slots <= MOST_SLOTS:
            raise HoplineError(f"a pool cannot have {slots} slots.\nGive 1 to {MOST_SLOTS}.")
        plan = self._plan(rate, channels, backend, size)
        plan.check_budget(live=realtime)
        if (each := sum(row.state_bytes for row in plan.rows())) * slots > MOST_POOL_BYTES:
            raise HoplineError(
                f"{slots} slots would keep over {MOST_POOL_BYTES >> 30} GiB of state.\n"
                f"Give at most {MOST_POOL_BYTES // each}."
            )
        return Pool(Engine(plan, slots), realtime)

    def process(self, samples: Any, rate: Any, *, backend: str = "auto") -> Any:
        """Run whole arrays through, as `open`, `push` and `flush` would."""
        if len(self.inputs) > 1 and not isinstance(samples, Mapping):
            raise HoplineError(
                f"this graph has several inputs.\nPass a dict of {list(self.inputs)}."
            )
        given = self._by_input(samples, "samples")
        counts, sizes = dict.fromkeys(given, 1), {}
        for name, x in given.items():
            kinds = self._kinds(name)
            if kinds == ("video",) or ("video" in kinds and np.ndim(x) > 2):
                sizes[name] = as_frames(x, None).shape[2:0:-1]
            elif kinds in (("features",), ("tokens",)):
                counts[name] = len(x) if np.ndim(x) > 2 else 1
            else:
                counts[name] = len(as_channels_first(x, None))
        plan = self._plan(rate, counts, backend, sizes)
        plan.check_budget(live=False)
        with Stream(Engine(plan, whole_files=True), 0) as stream:
            arrays, rates = stream._by_input(given), {n: x.rate for n, x in plan.inputs.items()}
            seconds = max(x.shape[-1] / rates[name] for name, x in arrays.items())
            parts = [
                stream._push(
                    {
                        n: x[..., int(at * rates[n]) : int((at + 1) * rates[n])]
                        for n, x in arrays.items()
                    }
                )
                for at in range(math.ceil(seconds))
            ]
            parts.append(stream._flush())
            whole = {
                name: np.concatenate([part[name] for part in parts], -1) for name in self.outputs
            }
            return stream._as_given(whole, stream._flat)
