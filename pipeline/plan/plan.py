"""The planner: stages, hops, delays and the latency sum, for given inputs. It opens no device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

from hopline.backends import choice, precision
from hopline.backends.gpu import cuda_ways
from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.definition import Definition, Edge
from hopline.graph.node import HostNode, Sink, Source
from hopline.graph.spec import Spec
from hopline.plan.bound import BoundNode
from hopline.plan.checks import checked_nodes, least_hop
from hopline.plan.fusion import fuse
from hopline.plan.latency import Latency
from hopline.plan.region import Region
from hopline.plan.rows import NodePlan, row_in_region, row_outside_regions
from hopline.plan.taps import tapped_edges, with_tapped_ports
from hopline.plan.text import clock_edges
from hopline.plan.timings import edge_timings
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.units import milliseconds

FILE_HOP = Fraction(1, 8)
# Python takes about 40 µs to step a hop, which matters little beside this many multiply-adds.
_OUTWEIGHS_PYTHON = 15_000_000
Count = TypeVar("Count", int, Array)  # of one stream, or of each


class Plan:
    """A graph fitted to inputs of given specs: its stages, their hops and delays, and its latency.

    A stage is a host node, a resampler, or a region of tensor nodes. Making a plan lowers each
    region to a Program, since only that shows its delay. A plan holds no stream's state, so engines
    share it.
    """

    def __init__(
        self,
        definition: Definition,
        inputs: Mapping[str, Spec],
        backend: str,
        as_version_1: bool = False,
        taps: Collection[str] = (),
    ) -> None:
        """`as_version_1` is for going on from state of that version: see `in_form`.

        `taps` name the edges that an engine must be able to show, though they lie inside a region.
        """
        choice.require_usable(backend)
        self._current_definition = definition = with_tapped_ports(definition, taps)
        definition = definition.as_in_version_1() if as_version_1 else definition
        self.definition, self.backend = definition, backend
        self.given, self.as_version_1 = inputs, as_version_1
        self.nodes, self.hop = checked_nodes(definition, inputs), least_hop(definition)
        self.stages = fuse(self.nodes, as_version_1)
        self.regions = [stage for stage in self.stages if isinstance(stage, Region)]
        # For each tensor node, the index of its region.
        self._homes = {
            bound.name: index for index, region in enumerate(self.regions) for bound in region.nodes
        }
        self.taps = tapped_edges(definition, self.nodes, taps)
        for edge in self.taps.values():
            home = self._homes.get(edge.node)
            if home is not None and edge not in self.regions[home].outputs:
                self.regions[home].outputs.append(edge)
        self.inputs = {
            name: b.outputs["out"] for name, b in self.nodes.items() if isinstance(b.node, Source)
        }
        self.outputs = {name: b for name, b in self.nodes.items() if isinstance(b.node, Sink)}
        self.takes_text = any(spec.kind == "text" for spec in self.inputs.values())
        self.clocks = clock_edges(self.nodes)
        """The edges whose lengths decide those of the outputs: the inputs, unless they are text."""
        self._timings = edge_timings(self.stages, self.hop)
        self._rate_ratios = {name: self._ratios_to_inputs(name) for name in self.outputs}
        self.slow_outputs = {
            name
            for name in self.outputs
            if any(isinstance(x.node, HostNode) and x.node.slow for x in self._upstream(name))
        }
        # The budget is for the outputs that can be played. Events carry their own times.
        played = [
            name
            for name, sink in self.outputs.items()
            if name not in self.slow_outputs and sink.outputs["out"].kind != "events"
        ]
        self.latency = self.latency_of(*(played or self.outputs))
        self.takes_video = any(spec.kind == "video" for spec in self.inputs.values())
        self.budgeted_by_track = self._budgeted_by_track(played or [*self.outputs])
        self.budgeted = max(self.budgeted_by_track.values(), key=lambda each: each.total)
        """The latency that the graph's budget bounds."""
        self._precision_errors = list(map(self._give_warnings, self.regions))

    def _give_warnings(self, region: Region) -> float | None:
        """Tells the user what is not exact in it. Returns the error of a low precision, if any."""
        streaming, chosen = region.lowered(self.hop), self.backend_of(region)
        notes, error = list(region.notes), None
        if chosen.is_fallback:
            notes.append(chosen.fallback_note)
        if choice.precision_of(chosen.name) != "fp32":
            rates = [spec.rate if spec.kind == "audio" else None for spec in region.inputs.values()]
            signal = precision.speech_for(rates, streaming.inputs)
            error = precision.precision_error(streaming, chosen.name, signal)
            notes.append(precision.describe(error or 0, signal))
        for note in notes:
            warnings.warn(f"{region.nodes[0].where}: {note}", HoplineWarning, stacklevel=6)
        return error

    def _budgeted_by_track(self, outputs: list[str]) -> dict[str, Latency]:
        """The latency of the outputs that are made from video, and that of all others, as audio."""
        frames = {}
        for name in outputs:
            specs = (spec for bound in self._upstream(name) for spec in bound.outputs.values())
            if lengths := [1 / spec.rate for spec in specs if spec.kind == "video"]:
                frames[name] = max(lengths)
        latencies = {}
        if others := [name for name in outputs if name not in frames]:
            latencies["audio"] = self.latency_of(*others)
        if frames:
            latencies["video"] = self.latency_of(*frames).without_frame(min(frames.values()))
        return latencies

    def _upstream(self, node: str) -> list[BoundNode]:
        """This node, and all whose signals reach it."""
        reaching = {node}
        for name, bound in reversed(self.nodes.items()):
            if name in reaching:
                reaching.update(edge.node for edge in bound.sources.values())
        return [bound for name, bound in self.nodes.items() if name in reaching]

    def _ratios_to_inputs(self, output: str) -> list[tuple[str, int, int]]:
        """Each clock that decides the output's length, and the ratio of their rates."""
        spec = self.outputs[output].outputs["out"]
        upstream = {bound.name for bound in self._upstream(output)}
        clocks = {name: self.spec(x) for name, x in self.clocks.items() if x.node in upstream}
        if spec.kind == "video":  # it does not run on for audio that only its captions came from
            clocks = {name: x for name, x in clocks.items() if x.kind == "video"} or clocks
        return [(name, *(spec.rate / x.rate).as_integer_ratio()) for name, x in clocks.items()]

    def length_of(self, output: str, input_steps: Mapping[str, int]) -> int:
        """The output's steps. It lasts as long as the longest of the `clocks` that reach it."""
        return max(self.lengths_by_input(output, input_steps))

    def lengths_by_input(self, output: str, input_steps: Mapping[str, Count]) -> list[Count]:
        """What each of those inputs lasts, in the output's steps and rounded up."""
        ratios = self._rate_ratios[output]
        return [-(-input_steps[name] * up // down) for name, up, down in ratios]

    def in_form(self, as_version_1: bool) -> Plan:
        """The plan that fits saved state: this one, or the graph as version 1 of state knew it.

        The two differ only if a model, its delay or its state has changed since then.
        """
        definition = self._current_definition
        forms = {region.lowered(self.hop).as_version_1 for region in self.regions} - {None}
        if definition.as_in_version_1() is not definition:
            forms.add(self.as_version_1)
        if forms <= {as_version_1}:
            return self
        return Plan(definition, self.given, self.backend, as_version_1, self.taps)

    def spec(self, edge: Edge) -> Spec:
        """The edge's spec, with the delay that the planner found for it."""
        bound = self.nodes[edge.node]
        if bound.left_out:
            return self.spec(next(iter(bound.sources.values())))
        spec = bound.outputs[edge.port]
        return spec.but(delay=math.ceil(self._timings[edge].delay * spec.rate))

    def delay_of(self, node: str) -> Fraction:
        """Seconds of look-ahead from the input to this node's first output."""
        return self._timings[self.nodes[node].edges[0]].delay

    def latency_of(self, *outputs: str) -> Latency:
        return Latency.of([self._timings[self.outputs[name].edges[0]] for name in sorted(outputs)])

    def held_for(self, output: str) -> Fraction:
        """How long an output must wait, to be played in step with the latest one."""
        return max(self.latency.wait - self.latency_of(output).wait, Fraction(0))

    def backend_of(self, region: Region, slots: int = 1) -> choice.Choice:
        return choice.choose(self.backend, region.lowered(self.hop), slots)

    @property
    def resamplers_backend(self) -> str:
        """A GPU only if it was asked for: `auto` times regions, which says nothing about these.

        Of the backend's options, only its way applies. The others are for matrices.
        """
        name, options = choice.parse(self.backend)
        if name not in ("cuda", "opencl"):
            return "native"
        device = self.backend.lower().partition("+")[0]
        return "+".join([device, *(each for each in options if each in cuda_ways.WAYS)])

    def program_of(self, region: Region, whole_files: bool) -> StreamingProgram:
        """Files take a long hop, unless the live one already makes good use of its weights."""
        live = region.lowered(self.hop)
        reuses_weights = live.program.multiply_adds >= 2 * live.program.weight_bytes
        efficient = reuses_weights and live.program.multiply_adds >= _OUTWEIGHS_PYTHON
        efficient &= self.backend_of(region).name.startswith("native")
        if not whole_files or efficient or region.takes_video:
            return live
        return region.lowered(max(FILE_HOP, self.hop))

    def check_budget(self, live: bool) -> None:
        """Files have no deadline, so only their algorithmic latency counts. It measures nothing."""
        budget, latency = self.definition.budget, self.budgeted
        if budget is not None and (latency.total if live else latency.algorithmic) > budget:
            raise HoplineError(
                f"{self.definition.budget_where}: the latency budget is {milliseconds(budget)}, "
                f"but the graph needs {latency.sum(live)}.\n"
                f"Set `latency: {math.ceil(latency.total * 1000)}ms`, or shorten "
                f"{self._longest_wait()}."
            )

    def _longest_wait(self) -> str:
        """What adds most to the latency, in words."""
        waits, words = {}, "the hop and look-ahead of {}"
        for bound in (bound for bound in self.nodes.values() if not bound.left_out):
            before = max((self._timings[edge].delay for edge in bound.sources.values()), default=0)
            look_ahead = self.delay_of(bound.name) - before
            waits[words.format(f"'{bound.name}'")] = look_ahead + self._own_hop(bound)
        for region in self.regions:
            streaming = region.lowered(self.hop)
            least = streaming.smallest_hop / region.rate
            # A stride inside a model sets the hop too, though no edge shows it.
            if not region.takes_video and all(self._own_hop(b) < least for b in region.nodes):
                working = [row for row in map(self._row, region.nodes) if row.multiply_adds]
                names = " or ".join(f"'{each.name}'" for each in working or region.nodes)
                waits[f"the stride inside {names}"] = least
            if self.definition.hop and not streaming.is_stateless and self.hop > least:
                waits["the graph's `hop`"] = self.hop
        return max(waits, key=waits.__getitem__)

    def _own_hop(self, bound: BoundNode) -> Fraction:
        """The least signal that a node works on at once, in seconds. A frame of video is none."""
        spec = next(iter(bound.outputs.values()))
        hop = Fraction(0) if spec.kind == "video" else 1 / spec.rate
        if isinstance(bound.node, HostNode) and (steps := bound.node.hop_steps(bound.inputs)) > 1:
            return max(hop, steps / bound.source_specs[0].rate)
        return hop

    def rows(self) -> list[NodePlan]:
        return [self._row(bound) for bound in self.nodes.values()]

    def _row(self, bound: BoundNode) -> NodePlan:
        spec, home = self.spec(bound.edges[0]), self._homes.get(bound.name)
        if home is None:
            return row_outside_regions(bound, spec, self.resamplers_backend)
        region = self.regions[home]
        row = row_in_region(bound, spec, region, region.lowered(self.hop))
        return replace(row, backend=self.backend_of(region).name, region=home)

    def as_json(self, measured: Latency | None = None) -> dict[str, Any]:
        """`measured` takes the place of `budgeted`, in which compute is only assumed."""
        budget, bounded = self.definition.budget, (measured or self.budgeted).as_milliseconds()
        regions = []
        for region, error in zip(self.regions, self._precision_errors, strict=True):
            chosen, names = self.backend_of(region), [bound.name for bound in region.nodes]
            about: dict[str, Any] = {"nodes": names, "backend": chosen.name, "why": chosen.why}
            if error is not None:
                about["precision_error"] = error
            regions.append(about)
        return {
            "graph": str(self.definition.path),
            "nodes": [vars(row) for row in self.rows()],
            "regions": regions,
            "held_ms": {name: round(float(self.held_for(name) * 1000), 4) for name in self.outputs},
            "latency_ms": self.latency.as_milliseconds()
            | {"compute": bounded["compute"], "total": bounded["total"]}
            | {"budget": budget and float(budget * 1000)},
        }
