"""A run of tensor nodes that compiles to one Program, and is cached as one."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import math
import pickle
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, cast

from hopline import cache
from hopline.errors import HoplineError
from hopline.graph import registry
from hopline.graph.bound import MOST_STATE_BYTES, TOO_MUCH_STATE, Bound
from hopline.graph.definition import Edge
from hopline.graph.node import Degradable, TensorNode
from hopline.graph.spec import Spec, unit_rate
from hopline.program.streaming import StreamingProgram

if TYPE_CHECKING:
    from hopline.compiler.analysis import Analysis

log = logging.getLogger("hopline")
_ELASTIC_SECONDS = Fraction(1, 50)  # a part of such a hop runs at once, so its size costs no wait


@dataclass
class Region:
    nodes: list[Bound]
    inputs: dict[Edge, Spec]
    outputs: list[Edge] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _analysis: Analysis | None = None
    _lowered: dict[Fraction, StreamingProgram] = field(default_factory=dict)

    @property
    def rate(self) -> Fraction:
        """Units a second."""
        return unit_rate(list(self.inputs.values()))

    @property
    def takes_video(self) -> bool:
        return any(spec.kind == "video" for spec in self.inputs.values())

    @property
    def _tensor_nodes(self) -> list[TensorNode]:
        return [cast(TensorNode, bound.node) for bound in self.nodes]

    def lowered(self, least_hop: Fraction) -> StreamingProgram:
        """At the shortest hop that lasts `least_hop` seconds."""
        if least_hop not in self._lowered:
            if key := self._key():
                content = cache.cached(
                    f"{key} {least_hop}", lambda: pickle.dumps(self._lower(least_hop))
                )
                streaming, self.notes = pickle.loads(content)
                digest = hashlib.sha256(content).hexdigest()
                program = dataclasses.replace(streaming.program, key=digest)
                self._lowered[least_hop] = dataclasses.replace(streaming, program=program)
            else:
                self._lowered[least_hop], self.notes = self._lower(least_hop)
        return self._lowered[least_hop]

    def _key(self) -> str | None:
        """Needs no trace, and so no torch."""
        parts: list[object] = [cache.code_digest(), self.inputs, self.outputs]
        for bound, node in zip(self.nodes, self._tensor_nodes, strict=True):
            with bound.blamed():
                fingerprint = node.fingerprint()
            if fingerprint is None:
                return None
            live = registry.live_parameters(type(node))
            fixed = {
                name: getattr(node, name) for name in node.__dataclass_fields__ if name not in live
            }
            parts += [type(node), bound.name, bound.sources, bound.inputs, fixed, fingerprint]
        return repr(parts)

    def _lower(self, least_hop: Fraction) -> tuple[StreamingProgram, list[str]]:
        if self._analysis is None:
            self._analysis, self.notes = self._analyse()
        analysis = self._analysis

        made = {
            e: x
            for bound in self.nodes
            for e, x in zip(bound.edges, bound.outputs.values(), strict=True)
        }
        sides = {"input": list(self.inputs.values()), "output": [made[e] for e in self.outputs]}
        has_video = any(spec.kind == "video" for specs in sides.values() for spec in specs)
        as_bytes = {
            (side, index)
            for side, specs in sides.items()
            for index, spec in enumerate(specs)
            if spec.kind == "video" and spec.dtype == "uint8"
        }

        def lasting(seconds: Fraction) -> StreamingProgram:
            hops = 1 if has_video else max(math.ceil(seconds * self.rate / analysis.hop), 1)
            return analysis.lower(analysis.hop * hops, as_bytes)

        streaming = lasting(least_hop)
        if streaming.is_elastic and least_hop < _ELASTIC_SECONDS:
            streaming = lasting(_ELASTIC_SECONDS)
        self._check(streaming)
        return streaming, self.notes

    def _analyse(self) -> tuple[Analysis, list[str]]:
        kept = "this is kept for later starts" if self._key() else "each start traces your own code"
        log.info("Compiling %s (%s).", ", ".join(bound.name for bound in self.nodes), kept)
        from hopline.graph import composite

        module = composite.Composite(self.nodes, list(self.inputs), self.outputs)
        try:
            analysis = composite.analyse_region(module, list(self.inputs.values()), self.nodes)
            return analysis, composite.check(analysis)
        except HoplineError as error:
            named = [
                b for b in self.nodes if f"'{b.name}'" in str(error) or f"'{b.name}." in str(error)
            ]
            foreign = [
                b
                for b, n in zip(self.nodes, self._tensor_nodes, strict=True)
                if n.fingerprint() is None
            ]
            with [*named, *foreign, *self.nodes][0].blamed():
                raise

    def _check(self, streaming: StreamingProgram) -> None:
        for bound in self.nodes:
            with bound.blamed():
                for port, spec in bound.outputs.items():
                    rate = self.rate * streaming.marks[f"{bound.name}.{port}"].steps / streaming.hop
                    if rate != spec.rate:
                        raise HoplineError(
                            f"it declares {spec}, but gives {float(rate):g} Hz.\n"
                            "Correct its output_specs."
                        )
                if self.state_bytes(streaming, bound.name) > MOST_STATE_BYTES:
                    raise HoplineError(TOO_MUCH_STATE)

    @staticmethod
    def state_bytes(streaming: StreamingProgram, node: str) -> int:
        sizes = streaming.program.state_bytes.items()
        return sum(size for name, size in sizes if name.startswith((f"{node}.", f"{node}#")))

    @property
    def solver_steps(self) -> int:
        nodes = (node for node in self._tensor_nodes if isinstance(node, Degradable))
        return max((node.solver_plan().steps for node in nodes), default=0)

    def with_steps(self, most: int) -> Region:
        """The same region, with no solver taking more steps than this."""

        def capped(bound: Bound) -> Bound:
            if not isinstance(bound.node, Degradable) or bound.node.solver_plan().steps <= most:
                return bound
            return dataclasses.replace(bound, node=bound.node.with_steps(most))

        return Region([capped(bound) for bound in self.nodes], self.inputs, self.outputs)


def fuse(nodes: dict[str, Bound]) -> list[Region | Bound]:
    """The stages, in running order. A node joins the region that makes what it reads.

    It may also read that region's inputs. Nothing else joins, so fusing never adds a wait.
    """
    stages: list[Region | Bound] = []
    homes: dict[str, Region] = {}
    for bound in (bound for bound in nodes.values() if not bound.left_out):
        sources = list(bound.sources.values())
        if not isinstance(bound.node, TensorNode):
            stages.append(bound)
            continue
        home = next(
            (
                region
                for region in (homes.get(e.node) for e in sources)
                if region and _holds(region, sources, homes)
            ),
            None,
        )
        if home is None or len(home.nodes) >= _MOST_FUSED:
            home = Region([], dict(zip(sources, bound.source_specs, strict=True)))
            stages.append(home)
        home.nodes.append(bound)
        homes[bound.name] = home
    for bound in (bound for bound in nodes.values() if not bound.left_out):
        for edge in bound.sources.values():
            maker = homes.get(edge.node)
            if maker and maker is not homes.get(bound.name) and edge not in maker.outputs:
                maker.outputs.append(edge)
    return stages


_MOST_FUSED = 64  # keeps compile time linear in the size of the graph


def _holds(region: Region, sources: list[Edge], homes: dict[str, Region]) -> bool:
    return all(homes.get(edge.node) is region or edge in region.inputs for edge in sources)
