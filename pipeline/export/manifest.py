"""Turns a plan into plain numbers: its stages and edges, and their places in a stream's memory."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from hopline.codegen.target import Target
from hopline.errors import HoplineError
from hopline.export.kernels import Kernel, padded
from hopline.graph.chunk_program import Exportable, live_input
from hopline.graph.definition import Edge
from hopline.graph.node import HostNode
from hopline.graph.roles import ChangesRate
from hopline.graph.spec import Spec
from hopline.plan.bound import BoundNode
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.length import UNKNOWN_END, Length
from hopline.program.streaming import StreamingProgram, input_name, output_name
from hopline.program.value import FLOAT
from hopline.runtime.ramp import RAMP_SECONDS
from hopline.sinc import RateChange, block_program

MAX_CHUNK = 8192  # samples
_RESAMPLER_BLOCK = 96  # outputs. A step costs its whole block, however little of that is due


@dataclass
class Ring:
    """An edge, which holds its last `capacity` steps for all of its readers."""

    number: int
    spec: Spec
    ahead: Fraction
    """The most seconds by which it can be longer than the graph's input."""
    behind: Fraction
    """The most by which it can be shorter, after a push."""
    capacity: int = 1
    at: int = 0

    @property
    def rows(self) -> int:
        return math.prod(self.spec.shape)

    @property
    def width(self) -> int:
        return 2 if self.spec.dtype == "complex64" else 1


class Port(NamedTuple):
    """A stage's buffer for one edge. Each `at` in this file is an offset in a stream's memory."""

    ring: Ring
    steps: int
    at: int
    delay: int = 0
    length: Length | None = None


class Control(NamedTuple):
    """A stage's buffer for a live parameter, with its value at each step."""

    name: str
    """As `node.parameter`."""
    steps: int
    glide: int
    """The steps that a change takes."""
    at: int


class Resampling(NamedTuple):
    """What the driver needs to know of a resampler."""

    change: RateChange
    padding: str


@dataclass
class Stage:
    """One function of the object file, with its block of memory and its buffers."""

    nodes: list[str]
    kernel: Kernel
    at: int
    kind: StreamingProgram | Resampling | None
    """A region's Program, a change of rate, or None for a host node's compiled form."""
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)

    def place(self, name: str) -> int:
        """Of one of its kernel's inputs or outputs, in the stream's memory."""
        return self.at + self.kernel.places[name]


class Manifest:
    """All that the driver's table says. Every size is fixed here, for chunks up to `MAX_CHUNK`."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.memory_bytes = plan, 0
        self.stages: list[Stage] = []
        self.rings: dict[Edge, Ring] = {}
        # Resamplers with one ratio have one Program, and so share their code and filters.
        self._kernel = functools.cache(lambda program: Kernel.of(program, target))
        (self.rate,) = {spec.rate for spec in plan.inputs.values()}
        self.inputs = {name: self._add_ring(Edge(name, "out")) for name in plan.inputs}
        for stage in plan.stages:
            if isinstance(stage, Region):
                self._add_region(stage)
            elif isinstance(stage.node, ChangesRate):
                self._add_resampler(stage, stage.node)
            elif isinstance(stage.node, HostNode):
                self._add_host_node(stage, stage.node)

        self.outputs = {name: self.rings[x.sources["in"]] for name, x in plan.outputs.items()}
        (self.output_rate,) = {ring.spec.rate for ring in self.outputs.values()}
        wait = max(plan.latency_of(name).wait for name in plan.outputs)
        self.latency = math.ceil(wait * self.output_rate)
        """In the output's steps."""
        self.max_output = math.ceil(MAX_CHUNK * self.output_rate / self.rate) + self.latency + 1
        for ring in self.outputs.values():
            self._make_room(ring, (self.latency + 1) / self.output_rate)
        for ring in self.rings.values():
            ring.at = self._allocate(ring.rows * ring.capacity * ring.width * FLOAT.itemsize)

    @property
    def controls(self) -> list[Control]:
        return [control for stage in self.stages for control in stage.controls]

    @property
    def longest_seconds(self) -> Fraction | None:
        """How long a signal can last before some model runs out of positions."""
        limits = ((longest_units(x.lowered(self.plan.hop)), x.rate) for x in self.plan.regions)
        return min((units / rate for units, rate in limits if units), default=None)

    def _allocate(self, size: int) -> int:
        at = self.memory_bytes
        self.memory_bytes += padded(size)
        return at

    def _add_ring(
        self, edge: Edge, ahead: Fraction = Fraction(0), behind: Fraction = Fraction(0)
    ) -> Ring:
        self.rings[edge] = Ring(len(self.rings), self.plan.spec(edge), ahead, behind)
        return self.rings[edge]

    def _make_room(self, ring: Ring, lag: Fraction) -> None:
        """For a reader that may still need what lies `lag` seconds before the input's end."""
        steps = math.ceil((lag + MAX_CHUNK / self.rate + ring.ahead) * ring.spec.rate) + 1
        ring.capacity = max(ring.capacity, steps)

    def _add_stage(
        self, nodes: Sequence[BoundNode], kernel: Kernel, kind: StreamingProgram | Resampling | None
    ) -> Stage:
        stage = Stage([bound.name for bound in nodes], kernel, self._allocate(kernel.size), kind)
        self.stages.append(stage)
        return stage

    def _connect(
        self, stage: Stage, edges: Sequence[Edge], buffers: dict[str, int]
    ) -> tuple[Fraction, Fraction]:
        """`buffers` has the steps of each input, by name. Returns the stage's `ahead` and `behind`.

        A stage waits for its latest input, and then leaves less than a buffer of it unread.
        """
        for edge, (name, steps) in zip(edges, buffers.items(), strict=True):
            stage.inputs.append(Port(self.rings[edge], steps, stage.place(name)))
        rings = [port.ring for port in stage.inputs]
        unread = max(port.steps / port.ring.spec.rate for port in stage.inputs)
        behind = max(ring.behind for ring in rings) + unread
        for ring in rings:
            self._make_room(ring, behind)
        return max(ring.ahead for ring in rings), behind

    def _add_region(self, region: Region) -> None:
        streaming = region.lowered(self.plan.hop)
        stage = self._add_stage(region.nodes, self._kernel(streaming.program), streaming)
        buffers = {input_name(index): port.steps for index, port in enumerate(streaming.inputs)}
        ahead, behind = self._connect(stage, list(region.inputs), buffers)
        ahead += 1 / region.rate  # at the end, a part of a unit counts as a whole one
        for index, (edge, port) in enumerate(zip(region.outputs, streaming.outputs, strict=True)):
            rate = self.plan.spec(edge).rate
            extra = max(Fraction(max(-port.delay, 0)), _most_added(port.length))
            ring = self._add_ring(edge, ahead + extra / rate, behind + max(port.delay, 0) / rate)
            place = stage.place(output_name(index))
            stage.outputs.append(Port(ring, port.steps, place, port.delay, port.length))
        for name in streaming.controls:
            steps = streaming.program.inputs[name].size
            glide = math.ceil(region.rate * steps / streaming.hop * RAMP_SECONDS)
            stage.controls.append(Control(name, steps, glide, stage.place(name)))

    def _add_resampler(self, bound: BoundNode, node: ChangesRate) -> None:
        change, (spec,), (edge,) = node.rate_change(bound.inputs), bound.source_specs, bound.edges
        count = _RESAMPLER_BLOCK // change.up * change.up or _RESAMPLER_BLOCK
        program = block_program(change, spec.channels, count)
        kind = Resampling(change, node.padding(bound.inputs))
        stage = self._add_stage([bound], self._kernel(program), kind)
        buffers = {"steps": program.inputs["steps"].shape[-1]}
        ahead, behind = self._connect(stage, list(bound.sources.values()), buffers)
        ring = self._add_ring(edge, ahead + 1 / self.plan.spec(edge).rate, behind)
        stage.outputs.append(Port(ring, count, stage.place(output_name(0))))

    def _add_host_node(self, bound: BoundNode, node: HostNode) -> None:
        assert isinstance(node, Exportable)
        compiled, rate = node.chunk_program(bound.inputs), bound.source_specs[0].rate
        program = compiled.program
        stage = self._add_stage([bound], self._kernel(program), None)
        names = map(input_name, range(len(bound.sources)))
        buffers = {name: program.inputs[name].shape[-1] for name in names}
        ahead, behind = self._connect(stage, list(bound.sources.values()), buffers)
        behind += node.delay_steps(bound.inputs) / rate
        for index, port in enumerate(compiled.ports):
            ring = self._add_ring(Edge(bound.name, port), ahead, behind)
            steps = program.outputs[index].shape[-1]
            stage.outputs.append(Port(ring, steps, stage.place(output_name(index))))
        read = {edge for each in self.plan.nodes.values() for edge in each.sources.values()}
        for edge in bound.edges:
            if edge in read and edge not in self.rings:
                raise HoplineError(
                    f"{bound.where}: an export of node '{bound.name}' lacks port '{edge.port}'.\n"
                    f"Read {' or '.join(f'{bound.name}.{port}' for port in compiled.ports)}."
                )
        for parameter in compiled.live:
            name, place = f"{bound.name}.{parameter}", stage.place(live_input(parameter))
            glide = math.ceil(rate * RAMP_SECONDS)
            stage.controls.append(Control(name, stage.inputs[0].steps, glide, place))


def _most_added(length: Length) -> Fraction:
    """The most steps by which a length exceeds its share of the input's."""
    parts = [_most_added(part) for part in length.parts] or [Fraction(0)]
    inner = max(parts) if length.pick == "max" else min(parts)
    return (inner * length.scale + length.offset) / length.divisor


def longest_units(streaming: StreamingProgram) -> int:
    """The longest signal that the model has positions for, or 0 if it takes any."""

    def is_too_long(units: int) -> bool:
        return any(limit.length(units) > limit.steps for limit in streaming.limits)

    fitting = bisect.bisect_left(range(UNKNOWN_END), True, key=is_too_long)
    return 0 if fitting == UNKNOWN_END else max(fitting - 1, 1)
