"""`hopline.load`, and the ways to run what it returns."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hopline.api import drawing
from hopline.engine.background_compiling import PlanRequest, note_request
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.keeping_up import add_threads_to_keep_up
from hopline.engine.listening import Listener
from hopline.engine.measured_plan import MeasuredPlan
from hopline.engine.pool import Pool
from hopline.engine.samples import as_channels_first, as_chunks, as_frames, as_given
from hopline.engine.stream import Stream
from hopline.errors import HoplineError
from hopline.graph import builder, reader, writer
from hopline.graph.definition import Definition
from hopline.graph.node import FeatureInput, Sink, Source
from hopline.graph.spec import Spec
from hopline.plan.bound import bind, in_order
from hopline.plan.checks import checked_nodes
from hopline.plan.plan import Plan
from hopline.plan.text import with_sound_at

if TYPE_CHECKING:
    from hopline.engine.async_pool import AsyncPool
    from hopline.engine.async_stream import AsyncStream


def load(graph: str | Path, /, **settings: Any) -> Graph:
    """Read a graph file, or a shipped graph by name.

    `settings` are the graph's `params`, or a node's as `**{"flow.steps": 2}`.
    """
    return Graph(builder.define(reader.find(graph), settings))


class Graph:
    """A checked graph. It holds no stream's state, so threads may share it.

    `rate` and `channels` describe audio. Video has `rate` frames a second, of `size`: a width and
    a height. With several inputs, each may be a dict by name.
    Text has no rate, so there `rate` is that of the sound that comes out. Default: the graph's own.
    """

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        """Its nodes and edges, as they were declared."""
        self._plans: dict[Any, Plan] = {}
        nodes = in_order(definition)
        self._sources = tuple(each.name for each in nodes if isinstance(each.node, Source))
        self.inputs = (definition.entry,) if definition.entry else self._sources
        self.outputs = tuple(each.name for each in nodes if isinstance(each.node, Sink))
        self.takes_text = any(self.kinds(port) == ("text",) for port in self.inputs)
        self._by_sound_rate: dict[int, Graph] = {}

    def _repr_svg_(self) -> str:
        """What a notebook shows. It needs no input, and compiles nothing."""
        return drawing.draw_definition(self.definition)

    def _by_input(self, given: Any, what: str) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            return dict.fromkeys(self.inputs, given)
        if set(given) != set(self.inputs):
            raise HoplineError(
                f"{what} are given for {list(given)}.\nGive them for {list(self.inputs)}."
            )
        return dict(given)

    def to_yaml(self) -> str:
        """The text of a graph file that gives this graph, with its settings, from any folder.

        It refuses a graph that holds a module or another object that is only in memory.
        """
        return writer.to_yaml(self.definition)

    def from_features(self) -> Graph:
        """The graph from its `features_in` node on. It takes (channels, values, frames).

        `rate` is then the sample rate that the features were made at.
        """
        entries = [
            n for n, each in self.definition.nodes.items() if isinstance(each.node, FeatureInput)
        ]
        if len(entries) != 1 or len(self._sources) > 1:
            raise HoplineError(
                f"{self.definition.path.name} does not take features.\n"
                "Give it audio, or mark one place in it with a `features_in` node."
            )
        return Graph(dataclasses.replace(self.definition, entry=entries[0]))

    def kinds(self, port: str) -> tuple[str, ...]:
        """The kinds of signal that an input takes or an output gives, such as "audio"."""
        node = self.definition.nodes[port].node
        return node.kinds if isinstance(node, Source | Sink) else ("features",)

    def _with_sound_at(self, rate: Any) -> Graph:
        """Itself, or for text, a graph whose sound comes out at this rate."""
        if not self.takes_text or (rate := self._by_input(rate, "rates")[self.inputs[0]]) is None:
            return self
        hertz = int(Spec.audio(rate, 1).rate)
        if hertz not in self._by_sound_rate:
            self._by_sound_rate[hertz] = Graph(with_sound_at(self.definition, hertz))
        return self._by_sound_rate[hertz]

    def _specs_at(self, rate: Any, channels: Any, size: Any) -> dict[str, Spec]:
        def given_for(name: str, given: Any) -> Any:
            return given.get(name) if isinstance(given, Mapping) else given

        rates, specs = self._by_input(rate, "rates"), {}
        # A graph that takes features is planned from the audio that they would be made of.
        for name, source in zip(self.inputs, self._sources, strict=True):
            kinds, sides = self.kinds(source), given_for(name, size)
            count = given_for(name, channels)
            if kinds == ("video",) and not sides:
                raise HoplineError(f"'{name}' takes video.\nPass size=(width, height).")
            node = self.definition.nodes[source].node
            if isinstance(node, Source) and (own := node.own_spec(count)):
                specs[source] = own
            elif rates[name] is None:
                raise HoplineError(f"'{name}' needs a rate.\nPass one, such as rate=48000.")
            elif sides and "video" in kinds:
                specs[source] = Spec.video(rates[name], *sides)
            else:
                specs[source] = Spec.audio(rates[name], count)
        if self.definition.entry:
            (audio,) = specs.values()
            if (made_at := self._rate_of_features(audio)) != audio.rate:
                raise HoplineError(f"its features are made at {made_at} Hz.\nPass rate={made_at}.")
        return specs

    def _rate_of_features(self, audio: Spec) -> Fraction:
        """The sample rate at which the graph would make its features from this audio."""
        spec = bind(self.definition, {self._sources[0]: audio})[self.inputs[0]].outputs["out"]
        assert spec.framing
        return spec.rate * spec.framing.hop

    def check(self, rate: Any = 48000, channels: Any = 1, *, size: Any = None) -> dict[str, Spec]:
        """Raise `HoplineError` unless every node fits such inputs. Returns each output's spec.

        It compiles nothing, so it cannot tell the latency. `plan` does that.
        """
        nodes = checked_nodes(
            self._with_sound_at(rate).definition, self._specs_at(rate, channels, size)
        )
        return {name: nodes[name].outputs["out"] for name in self.outputs}

    def plan_for(
        self, specs: Mapping[str, Spec], backend: str = "auto", taps: Sequence[str] = ()
    ) -> Plan:
        """The plan for inputs of these specs, by name. An `Engine` runs it."""
        if set(specs) != set(self._sources):
            raise HoplineError(
                f"specs are given for {list(specs)}.\nGive them for {list(self._sources)}."
            )
        ordered = {name: specs[name] for name in self._sources}
        key = (*ordered.values(), backend, *taps)
        note_request(PlanRequest(self.definition, ordered, backend, taps))
        if key not in self._plans:
            self._plans[key] = Plan(self.definition, ordered, backend, taps=taps)
        return self._plans[key]

    def plan_at(
        self, rate: Any, channels: Any, backend: str, size: Any = None, taps: Sequence[str] = ()
    ) -> Plan:
        """`plan_for`, with the inputs described as `open` takes them."""
        return self._with_sound_at(rate).plan_for(
            self._specs_at(rate, channels, size), backend, taps
        )

    def plan_at_own_rate(self, channels: int, backend: str, taps: Sequence[str] = ()) -> Plan:
        """For features that come with no rate: at the one that the graph makes them at."""
        rate = self._rate_of_features(Spec.audio(48000, channels))
        return self.plan_at(rate, channels, backend, taps=taps)

    def plan(
        self,
        rate: Any = 48000,
        channels: Any = 1,
        *,
        size: Any = None,
        backend: str = "auto",
        measure: bool = False,
        threads: int | None = None,
    ) -> dict[str, Any]:
        """What `hopline plan --json` prints. Only with `measure` are the nodes run and timed."""
        plan = self.plan_at(rate, channels, backend, size)
        return (MeasuredPlan(plan, threads) if measure else plan).as_json()

    def open(
        self,
        rate: Any = None,
        channels: Any = 1,
        *,
        size: Any = None,
        backend: str = "auto",
        constant: bool = False,
        taps: Sequence[Listener] = (),
        threads: int | None = None,
    ) -> Stream:
        """Start a stream. With `constant`, each push returns as many samples as it was given.

        By default it takes one thread, and more only where one would fall behind real time.
        """
        plan = self.plan_at(rate, channels, backend, size, _nodes_of(taps))
        plan.check_budget(live=True)
        engine = Engine(plan, threads=threads)
        add_threads_to_keep_up(engine)
        engine.prepare_offered_steps()
        return Stream(_tapped(Feed(engine, constant), taps))

    def open_pool(
        self,
        slots: int,
        rate: Any = None,
        channels: Any = 1,
        *,
        size: Any = None,
        backend: str = "auto",
        realtime: bool = True,
        threads: int | None = None,
    ) -> Pool:
        """Room for streams that step as one batch. With `realtime`, only as many as keep up.

        By default it then takes the threads that it needs to fill its slots, and otherwise all.
        """
        plan = self.plan_at(rate, channels, backend, size)
        plan.check_budget(live=realtime)
        engine = Engine(plan, slots, threads=threads)
        engine.prepare_offered_steps()
        return Pool(engine, realtime)

    def process(
        self,
        samples: Any,
        rate: Any = None,
        *,
        backend: str = "auto",
        taps: Sequence[Listener] = (),
        threads: int | None = None,
    ) -> Any:
        """Run whole arrays through, as `open`, `push` and `flush` would, on all allowed cores."""
        if len(self.inputs) > 1 and not isinstance(samples, Mapping):
            raise HoplineError(
                f"this graph has several inputs.\nPass a dict of {list(self.inputs)}."
            )
        given = self._by_input(samples, "samples")
        counts, sizes = dict.fromkeys(given, 1), {}
        for name, x in given.items():
            kinds = self.kinds(name)
            if kinds == ("video",) or ("video" in kinds and np.ndim(x) > 2):
                sizes[name] = as_frames(x, None).shape[2:0:-1]
            elif kinds in (("features",), ("tokens",)):
                counts[name] = len(x) if np.ndim(x) > 2 else 1
            elif kinds != ("text",):
                counts[name] = len(as_channels_first(x, None))
        plan = self.plan_at(rate, counts, backend, sizes, _nodes_of(taps))
        plan.check_budget(live=False)
        chunks, is_flat = as_chunks(given, plan.inputs)
        engine = Engine(plan, whole_files=True, threads=threads)
        with _tapped(Feed(engine), taps) as feed:
            pieces = [chunks] if plan.takes_text else _by_second(chunks, plan)
            parts = [feed.push(piece) for piece in pieces]
            parts.append(feed.flush())
        whole = {name: np.concatenate([x[name] for x in parts], -1) for name in self.outputs}
        return as_given(whole, engine.output_specs, is_flat)

    # These two import asyncio only when they are used, since that would slow every other start.

    def open_async(
        self, rate: Any = None, channels: Any = 1, *, max_unread: float = 60, **options: Any
    ) -> AsyncStream:
        """`open` for asyncio, with the same options. Use it in `async with`, or await it.

        A push waits while more than `max_unread` seconds of output have not been read.
        """
        from hopline.engine.async_stream import AsyncStream

        return AsyncStream(functools.partial(self.open, rate, channels, **options), max_unread)

    def open_pool_async(
        self, slots: int, rate: Any = None, channels: Any = 1, **options: Any
    ) -> AsyncPool:
        """`open_pool` for asyncio, with the same options. Use it in `async with`, or await it."""
        from hopline.engine.async_pool import AsyncPool

        return AsyncPool(functools.partial(self.open_pool, slots, rate, channels, **options), slots)


def _by_second(chunks: Mapping[str, Any], plan: Plan) -> Iterator[dict[str, Any]]:
    """A second at a time keeps the queues short."""
    rates = {name: spec.rate for name, spec in plan.inputs.items()}
    for start in range(math.ceil(max(x.shape[-1] / rates[name] for name, x in chunks.items()))):
        yield {
            name: x[..., int(start * rates[name]) : int((start + 1) * rates[name])]
            for name, x in chunks.items()
        }


def _nodes_of(taps: Sequence[Listener]) -> list[str]:
    if not isinstance(taps, list | tuple) or not all(hasattr(tap, "node") for tap in taps):
        raise HoplineError(
            'taps must be a list of Tap objects.\nPass taps=[hopline.Tap("stft", "spectrum.png")].'
        )
    files = [Path(file).resolve() for tap in taps if (file := getattr(tap, "file", None))]
    if repeated := [file for file in files if files.count(file) > 1]:
        raise HoplineError(f"{repeated[0]} is given for two taps.\nGive each its own file.")
    return [tap.node for tap in taps]


def _tapped(feed: Feed, taps: Sequence[Listener]) -> Feed:
    with ExitStack() as undo:
        undo.enter_context(feed)
        for tap in taps:
            feed.engine.listen(feed.slot, tap)
        undo.pop_all()
    return feed
