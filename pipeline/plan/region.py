"""A run of tensor nodes that compiles to one Program, and is cached as one."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar, cast

from hopline import cache, progress
from hopline.backends import choice, precision, verified
from hopline.backends.executor import Executor
from hopline.errors import HoplineError, NotStreamable
from hopline.graph import registry
from hopline.graph.definition import Edge
from hopline.graph.fingerprint import fingerprint_of
from hopline.graph.node import Degradable, Solver, TensorNode
from hopline.graph.spec import Spec, unit_rate
from hopline.plan.bound import MOST_STATE_BYTES, TOO_MUCH_STATE, BoundNode
from hopline.program import store
from hopline.program.program import Program
from hopline.program.sharing import without_repeats
from hopline.program.streaming import StreamingProgram
from hopline.runtime.replay import Expected
from hopline.runtime.runner import Runner

if TYPE_CHECKING:
    from hopline.compiler.analysis import Analysis
    from hopline.compiler.compilation import Compilation

T = TypeVar("T")
log = logging.getLogger("hopline")
_STATELESS_SECONDS = Fraction(1, 50)  # a part of such a hop runs at once, so its size costs no wait
_LONGEST_LIST_OF_NAMES = 24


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
    _is_announced: bool = False
    _expected: Expected | None = None  # the offline output, once this process has worked it out
    # A cached program and its recorded output have the live values of the start that made them.
    _expected_of: dict[StreamingProgram, Expected | None] = field(default_factory=dict)
    _verified: set[tuple[Program, str, int]] = field(default_factory=set)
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

    @property
    def _names(self) -> str:
        """A long list would push the progress off the end of a terminal's line."""
        names = ", ".join(bound.name for bound in self.nodes)
        is_short = len(self.nodes) == 1 or len(names) <= _LONGEST_LIST_OF_NAMES
        return names if is_short else f"{len(self.nodes)} nodes"

    def lowered(self, least_hop: Fraction) -> StreamingProgram:
        """Its Program, at the shortest hop that lasts `least_hop` seconds."""
        if least_hop not in self._lowered:
            with progress.compiling(self._names):
                lowered = self._cached(str(least_hop), lambda: self._lower(least_hop))
            self._lowered[least_hop], expected, self.notes = lowered
            self._expected_of[self._lowered[least_hop]] = expected
        return self._lowered[least_hop]

    def start(
        self, streaming: StreamingProgram, chosen: choice.Choice, slots: int
    ) -> tuple[choice.Choice, Executor]:
        """An executor that has given the offline output on this machine, now or earlier."""
        verify = functools.partial(self._verify_once, streaming)
        with progress.compiling(self._names):
            return choice.start_chosen(chosen, streaming.program, slots, verify)

    def _verify_once(self, streaming: StreamingProgram, backend: str, executor: Executor) -> None:
        def verify() -> None:
            self._verify(Runner(streaming, precision.in_float32(executor, backend)), backend)

        trial = (streaming.program, precision.without_low_precision(backend), executor.slots)
        if trial not in self._verified:
            verified.once(*trial, verify)
            self._verified.add(trial)

    def _verify(self, runner: Runner, backend: str) -> None:
        expected = self._expected_of[runner.streaming]
        if expected and runner.executor.batch_sizes and expected.mismatch_in_batches(runner):
            with self.nodes[0].blamed():
                raise HoplineError(
                    f"on the {backend} backend, its output in a batch differs from that alone.\n"
                    "This is a fault in Hopline: please report it. Another backend may work."
                )
        if not expected or not expected.mismatch(runner, runner.executor.slots - 1):
            return
        # A mismatch may only be rounding that tipped a quantiser the other way. So before we
        # refuse the backend, we compare it with the module itself, on other noise.
        from hopline.plan import composite

        # The module has this start's live values, and a cached Program those of an earlier one.
        controls = self.control_values(runner.streaming)
        streaming = dataclasses.replace(runner.streaming, controls=controls)
        try:
            composite.check(self._analysed(), streaming, lambda: runner.executor)
        except NotStreamable as error:
            with self.nodes[0].blamed():
                raise HoplineError(
                    f"on the {backend} backend, its output {error.blockers[0].reason}.\n"
                    "This is a fault in Hopline: please report it. Another backend may work."
                ) from None

    def _cached(self, purpose: str, build: Callable[[], T]) -> T:
        """Where a node has no fingerprint, the key comes from the module that the nodes build."""
        if self._declared_key:
            return store.cached(f"{self._declared_key} {purpose}", build)[0]
        if not self._is_cached:
            return build()
        declared = [(bound.name, bound.outputs) for bound in self.nodes]
        return self._compilation.cached(
            repr([self.inputs, self.outputs, declared, self.solvers, purpose]), build
        )

    @property
    def _is_cached(self) -> bool:
        if self._declared_key:
            return True
        compilation = self._compilation
        with self._blaming_a_node():
            return bool(compilation.key)

    @functools.cached_property
    def _declared_key(self) -> str | None:
        """From the nodes' fingerprints, which needs no torch. None unless each node has one."""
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
        from hopline.compiler.notes import model_notes
        from hopline.plan import composite

        has_video = any(spec.kind == "video" for specs in self._sides.values() for spec in specs)
        is_fixed = has_video or any(solver.in_blocks for solver in self.solvers.values())

        def lasting(seconds: Fraction) -> StreamingProgram:
            hops = 1 if is_fixed else max(math.ceil(seconds * self.rate / analysis.hop), 1)
            return analysis.lower(analysis.hop * hops)

        streaming = lasting(least_hop)
        if streaming.is_stateless and least_hop < _STATELESS_SECONDS:
            streaming = lasting(_STATELESS_SECONDS)
        # Not for our own models, since it would remove state that their saved streams hold.
        if any(solver.is_users for solver in self.solvers.values()):
            streaming = without_repeats(streaming)
        self._check(streaming)
        streaming = composite.with_recipe(analysis, streaming)
        if self._is_cached:
            streaming = dataclasses.replace(streaming, program=streaming.program.with_key())
        # The form for state of version 1 is not checked. It differs from the module at the start
        # of a signal, and only ever goes on from the middle of one.
        if not self._expected and not streaming.as_version_1:
            with self._blaming_a_node():
                self._expected, backend = composite.first_check(analysis, streaming)
                self.notes = model_notes(analysis, streaming)
            verified.once(streaming.program, backend, 1, lambda: None)
            self._verified.add((streaming.program, backend, 1))
        return streaming, self._expected, self.notes

    @property
    def _sides(self) -> dict[str, list[Spec]]:
        """The specs of its inputs, and those of its outputs."""
        made = {
            edge: spec
            for bound in self.nodes
            for edge, spec in zip(bound.edges, bound.outputs.values(), strict=True)
        }
        return {"input": list(self.inputs.values()), "output": [made[e] for e in self.outputs]}

    @functools.cached_property
    def _compilation(self) -> Compilation:
        from hopline.plan import composite

        as_bytes = [
            (side, index)
            for side, specs in self._sides.items()
            for index, spec in enumerate(specs)
            if spec.kind == "video" and spec.dtype == "uint8"
        ]
        module = composite.Composite(self.nodes, list(self.inputs), self.outputs)
        specs = list(self.inputs.values())
        compilation = composite.region_compilation(
            module, specs, self.nodes, self.as_version_1, as_bytes
        )
        # A node with a fingerprint has its weights from files, and nobody else can change them.
        compilation.borrows_weights = bool(self._declared_key)
        return compilation

    def _analysed(self) -> Analysis:
        if not self._is_announced:
            self._is_announced = True
            kept = "this is kept for later starts" if self._is_cached else "at each start"
            # A live run compiles a flow once for each number of steps.
            forms = [f", {name}.steps={x.steps}" for name, x in self.solvers.items() if x.steps]
            log.info("Compiling %s%s (%s).", self._names, "".join(forms), kept)
            progress.report("building the model")
        compilation = self._compilation
        with self._blaming_a_node():
            return compilation.analysis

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
        """The solver of each flow node in it, by the node's name."""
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
