"""Checks for your own nodes, modules and graphs, to run in your own tests."""

from __future__ import annotations

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from hopline.api.graph import Graph
from hopline.api.streamify import streamify
from hopline.backends.gpu import cuda_ways
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.errors import HoplineError
from hopline.events import events_in
from hopline.extras import install_command
from hopline.graph.definition import Declared, Definition, Edge
from hopline.graph.node import Node, Sink, Source
from hopline.model_results import flattened
from hopline.plan.offline import offline_graph
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.units import milliseconds

__all__ = ["CheckFailed", "check"]
_TOLERANCE = 1e-4
_MOST_CUTS = 4000


class CheckFailed(HoplineError, AssertionError):
    """The message lists every check, passed or failed."""


@dataclass
class _Run:
    """What a stream gave for one signal, and when."""

    outputs: list[Array]  # time last
    released: list[tuple[int, list[int]]]  # after each chunk: input steps so far, and output steps


class _UnderTest(Protocol):
    """What `check` needs of a module or a graph."""

    length: int
    hop: int

    def signal(self, seed: int) -> Array: ...

    def offline(self, x: Array) -> list[Array]: ...

    def run(self, x: Array, cuts: Sequence[int], backend: str) -> _Run: ...

    def delay(self, run: _Run) -> tuple[bool, str]: ...


def _collect(
    x: Array,
    cuts: Sequence[int],
    push: Callable[[Array], list[Array]],
    flush: Callable[[], list[Array]],
) -> _Run:
    bounds = [0, *cuts, x.shape[-1]]
    parts = [push(x[..., a:b]) for a, b in itertools.pairwise(bounds)]
    counts = np.cumsum([[y.shape[-1] for y in part] for part in parts], 0).tolist()
    outputs = [np.concatenate(column, -1) for column in zip(*parts, flush(), strict=True)]
    return _Run(outputs, list(zip(bounds[1:], counts, strict=True)))


class _Module:
    """A module under test, which runs through `streamify`."""

    def __init__(self, model: Any, example: Any, time_axis: int, options: dict[str, Any]) -> None:
        self._example, self._axis = torch.as_tensor(example), time_axis
        self._open: Callable[[str], Any] = lambda backend: streamify(
            model, self._example, time_axis, backend=backend, **options
        )
        self._streams = {"native": self._open("native")}
        self._first = self._streams["native"]
        self._ports = self._first.runner.streaming.outputs
        self.hop = self._first.hop
        lag = max(math.ceil(port.delay / port.steps) for port in self._ports)
        self.length = max(self._example.shape[time_axis], (2 * max(lag, 0) + 8) * self.hop)

    def signal(self, seed: int) -> Array:
        traced = self._first.compilation.model
        return traced.signals(self.length, seed)[0].movedim(self._axis, -1).numpy()

    def _time_last(self, outputs: Any) -> list[Array]:
        flat = [y for y in flattened(outputs)[0] if y is not None]
        return [
            y.reshape(*port.shape[:-1], -1) if port.is_final else np.moveaxis(y, port.axis or 0, -1)
            for y, port in zip(flat, self._ports, strict=True)
        ]

    def offline(self, x: Array) -> list[Array]:
        from hopline.compiler.verification import offline

        given = [torch.tensor(np.moveaxis(x, -1, self._axis))]
        return self._time_last(
            offline(self._first.compilation.analysis, given, self.hop, substituted=True)
        )

    def run(self, x: Array, cuts: Sequence[int], backend: str) -> _Run:
        stream = self._streams[backend] = self._streams.get(backend) or self._open(backend)
        stream.reset()
        return _collect(
            x,
            cuts,
            lambda chunk: self._time_last(stream(np.moveaxis(chunk, -1, self._axis))),
            lambda: self._time_last(stream.flush()),
        )

    def delay(self, run: _Run) -> tuple[bool, str]:
        if self._ports[0].is_final:
            return True, "not checked, since its one result comes at the end"
        given, counts = [each for each in run.released if each[0] % self.hop == 0][-1]
        measured = [
            given // self.hop * port.steps - n for port, n in zip(self._ports, counts, strict=True)
        ]
        declared = [port.delay for port in self._ports]
        return measured == declared, f"declared {declared} steps, measured {measured}"


class _Graph:
    """A graph under test. Its inputs all get the same signal."""

    def __init__(self, graph: Graph, rate: Any, channels: int, size: Any) -> None:
        if graph.takes_text:
            raise HoplineError(
                "these checks need a signal in time, and this graph takes text.\n"
                "Check the nodes after its voice in a graph of their own."
            )
        self._plan: Callable[[str], Plan] = lambda backend: graph.plan_at(
            rate, channels, backend, size
        )
        self._engines: dict[str, Engine] = {}
        plan = self._plan("native")
        self._spec = next(iter(plan.inputs.values()))
        self.hop = max(math.ceil(plan.latency.hop * self._spec.rate), 1)
        uneven_rest = 2003 if self._spec.kind == "audio" else 5  # so that the last hop is short
        self.length = 4 * math.ceil(plan.latency.wait * self._spec.rate) + uneven_rest

    def signal(self, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        noise = rng.standard_normal((*self._spec.shape, self.length), np.float32)
        if self._spec.codebooks:
            return rng.integers(2**self._spec.codebooks.bits, size=noise.shape)
        if self._spec.kind != "video":
            return 0.1 * noise
        # Waves that drift, so that there is motion to follow.
        plane, y, x, time = np.ix_(*map(range, noise.shape))
        waves = np.sin(0.2 * x + 0.1 * time + seed + plane) + np.sin(0.3 * y - 0.1 * time)
        return np.asarray(128 + 40 * waves + 3 * noise, np.uint8)

    def offline(self, x: Array) -> list[Array]:
        return offline_graph(self._plan("native"), dict.fromkeys(self._plan("native").inputs, x))

    def run(self, x: Array, cuts: Sequence[int], backend: str) -> _Run:
        engine = self._engines[backend] = self._engines.get(backend) or Engine(self._plan(backend))
        with Feed(engine) as feed:
            return _collect(
                x,
                cuts,
                lambda chunk: list(feed.push(dict.fromkeys(engine.plan.inputs, chunk)).values()),
                lambda: list(feed.flush().values()),
            )

    def delay(self, run: _Run) -> tuple[bool, str]:
        plan, fits, said = self._plan("native"), True, []
        for index, (name, sink) in enumerate(plan.outputs.items()):
            rate, declared = sink.outputs["out"].rate, plan.latency_of(name).wait
            measured = max(
                given / self._spec.rate - counts[index] / rate for given, counts in run.released
            )
            # A hop includes the wait for a step to be whole. Without one, that wait is extra.
            has_hop = plan.latency_of(name).hop > 0
            fits &= measured <= declared if has_hop else measured < declared + 1 / rate
            said.append(f"declared {milliseconds(declared)}, measured {milliseconds(measured)}")
        return fits, "; ".join(said)


class _AnyInput(Source):
    kinds = ("audio", "video")


def _graph_of(node: Node) -> Graph:
    where, ports = type(node).__name__, node.input_ports or ("0",)
    node.name = "node"
    nodes = [
        Declared("input", "media_in", _AnyInput(), where, {}, {}),
        Declared("node", where, node, where, dict.fromkeys(ports, Edge("input")), {}),
        Declared("output", "features_out", Sink(), where, {"in": Edge("node")}, {}),
    ]
    return Graph(Definition(Path(where), nodes={each.name: each for each in nodes}))


def _comparable(x: Array) -> Array:
    """Events are compared by their times and the length of their text."""
    if not x.dtype.hasobject:
        return x
    return np.array([(event.start, event.end, len(event.text)) for event in events_in(x)])


def _agreement(found: Sequence[Array], wanted: Sequence[Array]) -> tuple[bool, str]:
    found, wanted = ([_comparable(x) for x in side] for side in (found, wanted))
    if (shapes := [x.shape for x in found]) != [x.shape for x in wanted]:
        return False, f"shapes are {shapes}, not {[x.shape for x in wanted]}"
    errors = [  # a byte may round either way
        max(abs(a * 1.0 - b).max(initial=0) - (b.dtype == np.uint8), 0)
        / abs(b * 1.0).max(initial=1e-30)
        for a, b in zip(found, wanted, strict=True)
    ]
    return bool(np.max(errors) <= _TOLERANCE), f"within {np.max(errors):.1g} of the peak"


def check(
    subject: Any,
    example: Any = None,
    time_axis: int = -1,
    *,
    rate: int | str = 48000,
    channels: int = 1,
    size: tuple[int, int] | None = None,
    **options: Any,
) -> dict[str, str]:
    """Check a module, a node or a graph. Returns what each check measured.

    A module takes one input like `example` (by default (1, 1, samples)), and `streamify`'s options.
    A node or a graph is given noise at `rate`, with `channels` channels. With `size`, it is given
    frames of that width and height instead, `rate` a second.

    Raises:
        CheckFailed: if any check fails.
    """
    under: _UnderTest
    if isinstance(subject, Node | Graph):
        graph = subject if isinstance(subject, Graph) else _graph_of(subject)
        under = _Graph(graph, rate, channels, size)
    else:
        example = torch.zeros(1, 1, 4096) if example is None else example
        under = _Module(subject, example, time_axis, options)
    results = _results(under)
    if not all(passed for passed, _ in results.values()):
        lines = (
            f"{'ok    ' if passed else 'FAILED'}  {name}: {said}"
            for name, (passed, said) in results.items()
        )
        raise CheckFailed("\n".join(lines))
    return {name: said for name, (_, said) in results.items()}


def _results(under: _UnderTest) -> dict[str, tuple[bool, str]]:
    """For each check, whether it passed and what it measured."""
    x, other, length = under.signal(1), under.signal(2), under.length
    wanted, first = under.offline(x), under.run(x, [], "native")
    ragged = sorted([1, 2, 2, *np.random.default_rng(0).integers(length, size=12).tolist()])
    # A wait is longest just before a hop completes.
    hop_ends = range(under.hop, length, under.hop)
    fine = sorted({cut for end in hop_ends for cut in (end - 1, end)})[-_MOST_CUTS:]

    # What was released before `known` must not depend on the input after it.
    known = length * 2 // 3
    released = under.run(x, [known], "native").released[0][1]
    changed = under.offline(np.concatenate([x[..., :known], other[..., known:]], -1))
    before, after = (
        [y[..., :n] for y, n in zip(ys, released, strict=True)] for ys in (wanted, changed)
    )

    results = {
        "offline": _agreement(first.outputs, wanted),
        "chunking": _agreement(under.run(x, ragged, "native").outputs, first.outputs),
        "causality": _agreement(after, before),
        "delay": under.delay(under.run(x, fine, "native")),
    }
    under.run(other, [], "native")  # another signal must leave nothing behind
    results["reset"] = _agreement(under.run(x, [], "native").outputs, first.outputs)
    backends = ["torch"] if cuda_ways.why_unusable(list(cuda_ways.WAYS)) else ["torch", "cuda"]
    if importlib.util.find_spec("onnxruntime"):
        backends.insert(0, "onnx")
    else:
        results["onnx backend"] = (True, f"not checked. To add it, run:  {install_command('onnx')}")
    for backend in backends:
        results[f"{backend} backend"] = _agreement(under.run(x, [], backend).outputs, first.outputs)
    return results
