"""A run of tensor nodes that compiles to one Program, and is cached as one."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, cast

from hopline import cache
from hopline.backends import choice, precision
from hopline.backends.executor import Executor
from hopline.errors import HoplineError, NotStreamable
from hopline.graph import registry
from hopline.graph.definition import Edge
from hopline.graph.fingerprint import fingerprint_of
from hopline.graph.node import Degradable, Solver, TensorNode
from hopline.graph.spec import Spec, unit_rate
from hopline.plan.bound import MOST_STATE_BYTES, TOO_MUCH_STATE, BoundNode
from hopline.program import store
from hopline.program.sharing import without_repeats
from hopline.program.streaming import StreamingProgram
from hopline.runtime.replay import Expected
from hopline.runtime.runner import Runner

if TYPE_CHECKING:
    from hopline.compiler.analysis import Analysis

log = logging.getLogger("hopline")
_STATELESS_SECONDS = Fraction(1, 50)  # a part of such a hop runs at once, so its size costs no wait
_RUNTIMES = ("llvmlite", "onnxruntime")  # a new version of one may run a step otherwise


@dataclass
class Region:
    """Neighbouring tensor nodes, which are traced as one module and lowered to one Program.

    It keeps the Program for each hop that was asked for, in memory and in the compile cache, and
    checks each executor against the offline module before anything runs on it.
    """

    nodes: list[BoundNode]
    inputs: dict[Edge, Spec]
    outputs: list[Edge] = field(default_factory=list)
    as_version_1: bool = False
    notes: list[str] = field(default_factory=list)
    _analysis: Analysis | None = None
    _expected: Expected | None = None
    # A cached program and its recorded output have the live values of the start that made them.
    _expected_of: dict[StreamingProgram, Expected | None] = field(default_factory=dict)
    _verified: set[tuple[StreamingProgram, str, int]] = field(default_factory=set)
    _lowered: dict[Fraction, StreamingProgram] = field(default_factory=dict)

    @property
    def rate(self) -> Fraction:
        """Units a second. A unit is the shortest time that holds whole steps of every input."""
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
                lowered, digest = store.cached(f"{key} {least_hop}", lambda: self._lower(least_hop))
                streaming, expected, self.notes = lowered
                program = dataclasses.replace(streaming.program, key=digest)
                self._lowered[least_hop] = dataclasses.replace(streaming, program=program)
            else:
                self._lowered[least_hop], expected, _ = self._lower(least_hop)
            self._expected_of[self._lowered[least_hop]] = expected
        return self._lowered[least_hop]

    def start(
        self, streaming: StreamingProgram, chosen: choice.Choice, slots: int
    ) -> tuple[choice.Choice, Executor]:
        """An executor that has given the offline output on this machine, now or earlier."""
        verify = functools.partial(self._verify_once, streaming)
        return choice.start_chosen(chosen, streaming.program, slots, verify)

    def _verify_once(self, streaming: StreamingProgram, backend: str, executor: Executor) -> None:
        def verify() -> bytes:
            self._verify(Runner(streaming, precision.in_float32(executor, backend)), backend)
            return b""

        if (trial := (streaming, backend, executor.slots)) in self._verified:
            return
        if key := streaming.program.key:
            libraries = [getattr(sys.modules.get(x), "__version__", None) for x in _RUNTIMES]
            where = (backend, executor.slots, platform.node(), libraries)
            # The Program's key alone would outlast a change to the backend's own code.
            cache.cached(f"verified {key} {cache.code_digest()} {where}", verify)
        else:
            verify()
        self._verified.add(trial)

    def _verify(self, runner: Runner, backend: str) -> None:
        expected = self._expected_of[runner.streaming]
        if not expected or not expected.mismatch(runner, runner.executor.slots - 1):
            return
        # A mismatch may only be rounding that tipped a quantiser the other way. So before we
        # refuse the backend, we compare it with the module itself, on other noise.
        from hopline.plan import composite

        # The module has this start's live values, and a cached Program those of an earlier one.
        controls = self.control_values(runner.streaming)
        runner = Runner(dataclasses.replace(runner.streaming, controls=controls), runner.executor)
        try:
            composite.check(self._analysed(), runner, 0)
        except NotStreamable as error:
            with self.nodes[0].blamed():
                raise HoplineError(
                    f"on the {backend} backend, its output {error.blockers[0].reason}.\n"
                    "This is a fault in Hopline: please report it. Another backend may work."
                ) from None

    def _key(self) -> str | None:
        """Its name in the compile cache, or None if it cannot be cached. This needs no torch."""
        parts: list[object] = [cache.code_digest(), self.inputs, self.outputs, self.as_version_1]
        for bound, node in zip(self.nodes, self._tensor_nodes, strict=True):
            with bound.blamed():
                fingerprint = fingerprint_of(node)
            if fingerprint is None:
                return None
            live = registry.live_parameters(type(node))
            fixed = {
                name: getattr(node, name) for name in node.__dataclass_fields__ if name not in live
            }
            parts += [type(node), bound.name, bound.sources, bound.inputs, fixed, fingerprint]
        return repr([*parts, self.solvers])  # `steps` is live, but each number has its own Program

    def _lower(self, least_hop: Fraction) -> tuple[StreamingProgram, Expected | None, list[str]]:
        analysis = self._analysed()
        from hopline.plan import composite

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
        if streaming.is_stateless and least_hop < _STATELESS_SECONDS:
            streaming = lasting(_STATELESS_SECONDS)
        # Only here, since it takes away state that was saved from other models.
        if any(solver.is_users for solver in self.solvers.values()):
            streaming = without_repeats(streaming)
        self._check(streaming)
        # The form for state of version 1 is not checked. It differs from the module at the start
        # of a signal, and only ever goes on from the middle of one.
        if not self._expected and not streaming.as_version_1:
            with self._blaming_a_node():
                self._expected, self.notes = composite.check_on_torch(
                    analysis, streaming.hop, as_bytes
                )
        return streaming, self._expected, self.notes

    def _analysed(self) -> Analysis:
        if self._analysis is None:
            kept = (
                "this is kept for later starts"
                if self._key()
                else "each start traces your own code"
            )
            log.info("Compiling %s (%s).", ", ".join(bound.name for bound in self.nodes), kept)
            from hopline.plan import composite

            module = composite.Composite(self.nodes, list(self.inputs), self.outputs)
            specs = list(self.inputs.values())
            with self._blaming_a_node():
                self._analysis = composite.analyse_region(
                    module, specs, self.nodes, self.as_version_1
                )
        return self._analysis

    @contextmanager
    def _blaming_a_node(self) -> Iterator[None]:
        """Blames a node that the error names, or else a user's own, or else the first."""
        try:
            yield
        except HoplineError as error:
            named = [
                b for b in self.nodes if f"'{b.name}'" in str(error) or f"'{b.name}." in str(error)
            ]
            foreign = [
                b
                for b, n in zip(self.nodes, self._tensor_nodes, strict=True)
                if fingerprint_of(n) is None
            ]
            with [*named, *foreign, *self.nodes][0].blamed():
                raise

    def _check(self, streaming: StreamingProgram) -> None:
        """Each node must give the rate that it declares, and keep no more state than allowed."""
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

    def control_values(self, streaming: StreamingProgram) -> dict[str, float]:
        """What each live parameter of the Program starts at, by `node.parameter`."""
        nodes, values = {bound.name: bound.node for bound in self.nodes}, {}
        for control in streaming.controls:
            node, _, parameter = control.rpartition(".")
            values[control] = float(getattr(nodes[node], parameter))
        return values

    @staticmethod
    def state_bytes(streaming: StreamingProgram, node: str) -> int:
        sizes = streaming.program.state_bytes.items()
        return sum(size for name, size in sizes if name.startswith((f"{node}.", f"{node}#")))

    @functools.cached_property
    def solvers(self) -> dict[str, Solver]:
        """By node."""
        return {b.name: b.node.solver_plan() for b in self.nodes if isinstance(b.node, Degradable)}

    def with_steps(self, steps: Mapping[str, int]) -> Region:
        """The same region, with these numbers of solver steps, by node."""

        def changed(bound: BoundNode) -> BoundNode:
            node = bound.node
            if not isinstance(node, Degradable) or node.solver_plan().steps == steps[bound.name]:
                return bound
            return dataclasses.replace(bound, node=node.with_steps(steps[bound.name]))

        return Region(
            [changed(bound) for bound in self.nodes], self.inputs, self.outputs, self.as_version_1
        )
