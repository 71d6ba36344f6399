"""Measures files before a run, so that its loudness nodes can be given the right gains."""

from __future__ import annotations

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np

from hopline.api.graph import Graph
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.errors import HoplineWarning
from hopline.graph.definition import Declared, Definition, Edge
from hopline.graph.node import Node, Sink
from hopline.graph.roles import LimitsPeaks, Normaliser
from hopline.graph.spec import Spec
from hopline.media.codec_trial import CodecTrial
from hopline.program.value import Array
from hopline.run.file_items import Progress, read_in_step, steps_of
from hopline.run.inputs import InputOptions, Inputs
from hopline.run.meter import LoudnessMeter
from hopline.run.outputs import Outputs

_MOST_PASSES = 8
_LEAST_GAIN = -60
# A gain that moves this little needs no further pass. A limiter keeps back only a part of it.
_CLOSE_DB = 0.5
_LEAST_SLOPE = 0.1  # LU for each dB of gain, under heavy limiting
_LONG_SECONDS = 60  # from here on, the gain at the start hardly counts in the whole
_EXCERPT_SECONDS, _AUDIBLE_PEAK = 60, 0.01  # of the sound that a lossy codec is tried on


class _Reading:
    """What one pass hears of one tap."""

    def __init__(self, node: Normaliser, spec: Spec, trial: CodecTrial | None) -> None:
        self._node, self._spec, self._trial = node, spec, trial
        self.meter = self._meter_for(spec)
        self._excerpt: list[Array] = []
        self._room = _EXCERPT_SECONDS * spec.rate if trial else 0

    def _meter_for(self, spec: Spec) -> LoudnessMeter:
        return LoudnessMeter(int(spec.rate), self._node.weights_of_channels(spec))

    def add(self, samples: Array) -> None:
        self.meter.add(samples)
        if self._room > 0 and abs(samples).max(initial=0) > _AUDIBLE_PEAK:
            self._excerpt.append(samples.clip(-1, 1))
            self._room -= samples.shape[1]

    def loudness_as_written(self) -> float | None:
        """A lossy codec takes some away: MP3 and Opus, half a unit or more at usual bit rates."""
        lufs = self.meter.integrated()
        if lufs is None or not self._trial or not self._excerpt:
            return lufs
        excerpt = np.concatenate(self._excerpt, 1)
        before = self._loudness_of(excerpt, self._spec)
        after = self._loudness_of(*self._trial.decoded(excerpt))
        return lufs if before is None or after is None else lufs + after - before

    def _loudness_of(self, samples: Array, spec: Spec) -> float | None:
        meter = self._meter_for(spec)
        meter.add(samples)
        return meter.integrated()


class _Search:
    """The search for one node's gain. Each pass over the files brings a new reading."""

    def __init__(self, definition: Definition, name: str, node: Normaliser) -> None:
        self.name, self.node, self.gain = name, node, node.start_gain
        self.tap = f"{name}/meter"
        """The output that is added to the graph, to give what `measured_edge` carries."""
        self.measured_edge = definition.nodes[name].sources["in"]
        self.missed_by = 0.0
        self._earlier: tuple[float, float] | None = None  # the last gain, and its loudness
        if node.on_files == "exact":
            limiters = (
                each.name
                for each in definition.nodes.values()
                if isinstance(each.node, LimitsPeaks) and each.sources["in"].node == name
            )
            self.measured_edge = Edge(next(limiters, name))

    def update(self, reading: _Reading) -> bool:
        """Returns whether the new gain needs no further pass."""
        if self.node.on_files == "exact":
            return self._approach(reading.loudness_as_written())
        if (opening := reading.meter.opening()) is None:
            return True
        change = self._move_to(self.node.lufs - opening)
        return abs(change) <= _CLOSE_DB or reading.meter.seconds >= _LONG_SECONDS

    def _approach(self, lufs: float | None) -> bool:
        if lufs is None:
            return True
        miss, slope = self.node.lufs - lufs, 1.0
        if self._earlier and abs(self.gain - self._earlier[0]) > _CLOSE_DB:
            slope = (lufs - self._earlier[1]) / (self.gain - self._earlier[0])
        self._earlier = (self.gain, lufs)
        self.missed_by = miss if abs(miss) > _CLOSE_DB else 0
        change = self._move_to(self.gain + miss / min(max(slope, _LEAST_SLOPE), 1))
        return abs(change) <= _CLOSE_DB

    def _move_to(self, gain: float) -> float:
        before, self.gain = self.gain, min(max(gain, _LEAST_GAIN), self.node.most_gain)
        return self.gain - before


class Normalising:
    """The loudness nodes of a graph that measure first. Most graphs have none."""

    def __init__(self, graph: Graph) -> None:
        self._definition = definition = graph.definition
        self._searches = [
            _Search(definition, name, each.node)
            for name, each in definition.nodes.items()
            if isinstance(each.node, Normaliser) and each.node.on_files != "follow"
        ]
        self.seconds_taken = 0.0
        """By the passes over the files, without compiling."""

    def nodes(self) -> dict[str, Node]:
        """Those that take the loudness nodes' places, with the gains that are known so far."""
        return {each.name: each.node.with_measured_gain(each.gain) for each in self._searches}

    def measure(
        self,
        sources: Mapping[str, str],
        how: InputOptions,
        outputs: Outputs,
        backend: str,
        threads: int | None,
        on_progress: Progress,
    ) -> None:
        """Reads the sources until the gains are found. Nothing is written to `outputs`."""
        graph = self._tapped_graph()
        sources = {port: sources[port] for port in graph.inputs}
        for _ in range(_MOST_PASSES):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", HoplineWarning)  # the run itself will give them
                report = functools.partial(on_progress, "Measuring")
                readings = self._one_pass(graph, sources, how, outputs, backend, threads, report)
                settled = [each.update(readings[each.tap]) for each in self._searches]
            if all(settled):
                break
        for each in self._searches:
            if each.missed_by:
                message = (
                    f"node '{each.name}' misses {each.node.lufs:g} LUFS by {each.missed_by:.1f} LU,"
                    " held back by its most_gain or by the limiter"
                )
                warnings.warn(message, HoplineWarning, 2)

    def _tapped_graph(self) -> Graph:
        """One output for each search, and only the nodes that lead to those."""
        nodes = dict(self._definition.nodes)
        for each in self._searches:
            where, sources = nodes[each.name].where, {"in": each.measured_edge}
            nodes[each.tap] = Declared(each.tap, "audio_out", Sink(), where, sources, {})
        needed, waiting = set[str](), [each.tap for each in self._searches]
        while waiting:
            needed.add(name := waiting.pop())
            edges = (nodes[name].sources | nodes[name].references).values()
            waiting += [edge.node for edge in edges if edge.node not in needed]
        kept = {name: each for name, each in nodes.items() if name in needed}
        return Graph(dataclasses.replace(self._definition, nodes=kept, aliases={}))

    def _one_pass(
        self,
        graph: Graph,
        sources: Mapping[str, str],
        how: InputOptions,
        outputs: Outputs,
        backend: str,
        threads: int | None,
        on_progress: Callable[[float, float | None], None],
    ) -> dict[str, _Reading]:
        with ExitStack() as closing:
            inputs = Inputs(graph, sources, {}, how, closing)
            engine = Engine(inputs.plan(backend, self.nodes()), whole_files=True, threads=threads)
            feed = closing.enter_context(Feed(engine))
            readings = {
                each.tap: _Reading(
                    each.node,
                    engine.output_specs[each.tap],
                    outputs.codec_trial_for(each.measured_edge.node),
                )
                for each in self._searches
            }
            began = time.perf_counter()
            for port, item in read_in_step(inputs, steady=True):
                if port is not None:
                    for tap, made in feed.push({port: steps_of(item)}, refuse_loud=False).items():
                        readings[tap].add(made)
                    on_progress(float(item.seconds), inputs.seconds)
            for tap, made in feed.flush().items():
                readings[tap].add(made)
            self.seconds_taken += time.perf_counter() - began
        return readings
