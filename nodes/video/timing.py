"""When frames come: their rate, and branches that are slower than it."""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from concurrent.futures import Future
from fractions import Fraction
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, ValidationInfo

from hopline import units
from hopline.api.graph import Graph, load
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.stream import Stream
from hopline.engine.worker import Function, Worker, call_each, wait_for
from hopline.errors import HoplineError
from hopline.graph import reader
from hopline.graph.definition import Definition
from hopline.graph.inner_graphs import RunsGraph, refuse_cycles
from hopline.graph.node import HostNode, Specs, locate, require
from hopline.graph.roles import BlocksTransparency, HidesRoom, RepeatsFrames
from hopline.graph.spec import Spec
from hopline.media.colours import black
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.run.depth import refuse_bytes_only_nodes


class FrameRate(HostNode, RepeatsFrames):
    """Drops or repeats frames. Each one that it gives is the newest at its time."""

    references = ("like",)
    takes_deep_video = True
    rate: units.FrameRate | None = None
    """Frames a second, such as 25 or 30000/1001."""
    like: str | None = None
    """Take the rate of this node instead."""

    def __post_init__(self) -> None:
        if (self.rate is None) == (self.like is None):
            raise ValueError("give either `rate` or `like`")

    def output_specs(self, inputs: Specs) -> Spec:
        spec = require(inputs, "in", "video")
        return spec.but(rate=units.frame_rate(self.rate or inputs["like"].rate))

    def takes_planes(self, inputs: Specs) -> bool:
        return True

    def changes_nothing(self, inputs: Specs) -> bool:
        return self.output_specs(inputs).rate == inputs["in"].rate

    def repeats_frames(self, inputs: Specs) -> bool:
        return self.output_specs(inputs).rate > inputs["in"].rate

    def open(self, inputs: Specs) -> None:
        self._ratio, self._received = self.output_specs(inputs).rate / inputs["in"].rate, 0

    def process(self, *chunks: Array) -> Array:
        first, self._received = self._received, self._received + chunks[0].shape[-1]
        due = range(math.ceil(first * self._ratio), math.ceil(self._received * self._ratio))
        picks = np.array([index // self._ratio - first for index in due], int)
        return np.moveaxis(np.moveaxis(chunks[0], -1, 0)[picks], 0, -1)  # type: ignore[no-any-return]

    def save(self) -> dict[str, Any]:
        return {"_received": self._received}


def _graph_file(path: str, info: ValidationInfo) -> str:
    return path if path.lower() in reader.shipped() else str(locate(path, info))


class _Shared:
    """Each stream copies its node, but they all run one graph, which keeps its plans."""

    graph: Graph | None = None

    def __deepcopy__(self, memo: Any) -> _Shared:
        return self


class Latest(HostNode, BlocksTransparency, HidesRoom, RepeatsFrames, RunsGraph):
    """Runs another graph on only some frames, and gives its latest result for every frame.

    Port `age` has the seconds since the frame that the result came from, or -1 before the first.
    Live, that graph runs on its own thread and takes the newest frame whenever it is free.
    """

    takes_deep_video = True
    path: Annotated[str, AfterValidator(_graph_file)]
    """A file or a shipped graph, with one input and one output."""
    rate: units.FrameRate = Fraction(2)
    """The most frames a second that it is given. On files, it gets exactly this many."""
    settings: dict[str, Any] | None = None
    """Values for its `params`."""

    def __post_init__(self) -> None:
        self._shared = _Shared()

    def _graph(self) -> Graph:
        self._shared.graph = self._shared.graph or load(self.path, **self.settings or {})
        return self._shared.graph

    def inner_definition(self) -> Definition:
        return self._graph().definition

    def _plan(self, inputs: Specs) -> Plan:
        spec = require(inputs, "in", "video").but(rate=min(self.rate, inputs["in"].rate), delay=0)
        graph = self._graph()
        refuse_cycles(graph.definition)
        if len(graph.inputs) > 1 or len(graph.outputs) > 1:
            raise HoplineError(f"{self.path} has several inputs or outputs.\nGive it one of each.")
        plan = graph.plan_for({graph.inputs[0]: spec}, self.runs_on_backend)
        refuse_bytes_only_nodes(plan)
        if plan.outputs[graph.outputs[0]].outputs["out"].rate != spec.rate:
            raise HoplineError(f"{self.path} changes the rate.\nSet `rate` here instead.")
        return plan

    def hides_room(self, inputs: Specs) -> bool:
        return any(bound.hides_room for bound in self._plan(inputs).nodes.values())

    def output_specs(self, inputs: Specs) -> Specs:
        (sink,), rate = self._plan(inputs).outputs.values(), inputs["in"].rate
        return {"out": sink.outputs["out"].but(rate=rate), "age": Spec("features", rate, (1,))}

    def open(self, inputs: Specs) -> None:
        spec, self._rate = self.output_specs(inputs)["out"], inputs["in"].rate
        self._stream = Stream(Feed(Engine(self._plan(inputs), threads=self.runs_on_threads)))
        self._worker = Worker[Function, Array](self.name, call_each)
        # The thread also ends if the stream is dropped without being closed, or Python exits.
        self._close_worker = weakref.finalize(self, self._worker.close)
        self._running: Future[Array] | None = None
        self._result = np.zeros(spec.shape, spec.dtype)
        if spec.colour:
            self._result[:] = black(spec.colour, spec.dtype)
        self._position = 0  # of the next frame
        self._sent = deque[int]()  # the positions of the frames that are still inside the graph
        self._made_from = -1  # the position of the frame that `_result` came from
        self._turn = -1  # the last period of `rate` in which a frame was sent

    def _run(self, frame: Array) -> Array:
        (port,) = self._stream.feed.engine.plan.inputs
        (made,) = self._stream.feed.push({port: frame}).values()
        return made

    def _collect(self) -> None:
        if self._running and (self._running.done() or not self.runs_live):
            results, self._running = self._running.result(), None
            for result in np.moveaxis(results, -1, 0):
                self._result, self._made_from = result, self._sent.popleft()

    def process(self, *chunks: Array) -> tuple[Array, Array]:
        results, ages = [], []
        for index in range(chunks[0].shape[-1]):
            self._collect()
            turn = self._position * self.rate // self._rate
            if turn > self._turn and not self._running:
                self._turn = turn
                self._sent.append(self._position)
                frame = chunks[0][..., index : index + 1].copy("K")
                self._running = self._worker.submit(functools.partial(self._run, frame))
                self._collect()
            results.append(self._result)
            age = (self._position - self._made_from) / self._rate
            ages.append(float(age) if self._made_from >= 0 else -1)
            self._position += 1
        return np.moveaxis(np.stack(results), 0, -1), np.array([ages], np.float32)

    def close(self) -> None:
        self._close_worker()
        self._stream.close()

    def save(self) -> dict[str, Any]:
        if self._running:
            wait_for(self._running)
        self._collect()
        counts = [self._made_from, self._position, self._turn, *self._sent]
        inner = np.frombuffer(self._stream.save_state(), np.uint8)
        return {"result": self._result, "counts": counts, "inner": inner}

    def restore(self, saved: dict[str, Any]) -> None:
        self._made_from, self._position, self._turn, *sent = saved["counts"].tolist()
        self._result, self._sent = saved["result"], deque(sent)
        self._stream.load_state(saved["inner"].tobytes())
