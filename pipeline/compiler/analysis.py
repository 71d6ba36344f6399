"""Analyses a model once, and then lowers it for any hop."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction

from torch import Tensor

from hopline import progress
from hopline.compiler import ports, probing
from hopline.compiler.clock import Clock
from hopline.compiler.constants import Constants
from hopline.compiler.faults import refusing_on_faults
from hopline.compiler.length_inputs import tried_lengths
from hopline.compiler.lowering import LastState, Lowering
from hopline.compiler.options import Options
from hopline.compiler.refusal import ManyTurns, NeedsLargerHop, NeedsLongerProbes, Substitution
from hopline.compiler.tracing.calls import Call, same_values
from hopline.compiler.tracing.far_probes import with_far_probes
from hopline.compiler.tracing.probes import CallsChanged, ModelFailed
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.compiler.weights import weight_records
from hopline.errors import Blocker, NotStreamable
from hopline.program.program import Program, multiply_adds
from hopline.program.streaming import Limit, Mark, StreamingProgram
from hopline.program.value import Value, in_order

_MOST_LISTED = 3


class Analysis:
    """Whether and how a model streams. Making one raises `NotStreamable` if it does not.

    Only the rules know which hop and which probes a model needs. So we lower it with a hop of one
    and short probes, and start again with more whenever a rule asks for that.
    """

    @refusing_on_faults()
    def __init__(
        self,
        model: TracedModel,
        options: Options,
        borrows_weights: bool = False,
        prober: probing.Prober | None = None,
    ) -> None:
        """With `borrows_weights`, Programs share the model's memory, and change if that does."""
        self.model = model
        self.options = options
        self.hop = 1
        """The shortest hop that the model allows, in units."""
        self.streamed: list[bool] = []
        """For each of the model's outputs, whether a stream gives it."""
        self._prober = prober or probing.Prober(model, options)
        self._substitutions = self._prober.substitutions
        self._replaced: list[tuple[Substitution, Call]] = []
        self._approximations: dict[int, tuple[Substitution, Call]] = {}
        self._last: tuple[Lowering, StreamingProgram] | None = None  # at the shortest hop
        # Verification and the notes often ask for the same outputs.
        self._last_outputs: tuple[list[Tensor], list[Tensor]] = [], []
        self._takes: dict[int, bool] = {}
        self._weights = Constants(borrows_weights)
        self._head_start = Fraction(0)  # as the last lowering found it: see `Clock`
        self._limits: tuple[Limit, ...] = ()
        self._structure: object = None  # of the Program, to tell whether a new probe changes it
        # None unless a rule lowers this model otherwise than version 1 did: see `keeps_version_1`.
        self._as_version_1: bool | None = None
        self.probes = self._prober.probe()
        self._lower_until_stable()
        if not options.sliding:
            if blockers := tried_lengths(model):
                raise NotStreamable(blockers)
            try:
                self._try_far_probes()
            except ManyTurns as loop:
                self.probes = self._prober.probe_turns(loop)
                self._lower_until_stable()
        self._weight_records = weight_records(self.probes)

    @property
    def substituted(self) -> bool:
        """Whether the stream differs from the model on purpose, as with `max_context`."""
        return bool(self._substitutions or self._approximations)

    @property
    def notes(self) -> list[str]:
        """For the user: which operations their options have replaced."""
        places: dict[str, dict[str, None]] = {}
        for substitution, call in (*self._replaced, *self._approximations.values()):
            if substitution.note:
                places.setdefault(f"{call.label} {substitution.note}", {})[call.site.source] = None
        return [f"{_listed(list(sources))}: {note}" for note, sources in places.items()]

    def substituted_outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        """What the model gives offline with those operations replaced, as a stream must."""
        known_inputs, outputs = self._last_outputs
        if not known_inputs or not all(map(same_values, inputs, known_inputs)):
            replaced = {key: each.replacement for key, (each, _) in self._approximations.items()}
            copies = [x.clone() for x in inputs]
            _, outputs = self.probes.run(copies, real_values=True, also_substituted=replaced)
            self._last_outputs = inputs, outputs
        return outputs

    @property
    def only_limits_context(self) -> bool:
        """Whether nothing is replaced in it, but for what `max_context` replaces."""
        return not self._substitutions

    @property
    def shortest_probe(self) -> int:
        return self._prober.shortest

    @refusing_on_faults()
    def takes(self, units: int) -> bool:
        """Whether the model accepts an input of this length."""
        if units not in self._takes:
            try:
                self.probes.trace(units)
            except Exception:
                self._takes[units] = False
        return self._takes.setdefault(units, True)

    def lower(self, hop: int) -> StreamingProgram:
        """`hop`, in units, must be a multiple of `self.hop`."""
        known = self._last if hop == self.hop else None
        lowering, streaming = known or self._lower_once(hop)
        while True:
            if streaming is None:
                raise NotStreamable(lowering.blockers)
            if lowering.clock.head_start <= streaming.preroll * hop:
                return replace(streaming, weights=self._weight_records)
            self._head_start = lowering.clock.head_start  # it needs more preroll at this hop
            lowering, streaming = self._lower_once(hop)

    def _lower_until_stable(self) -> None:
        """Lowers again until no rule asks for a larger hop, other probes or a substitution."""
        while True:
            known_probes = len(self.probes.traces)
            try:
                lowering, streaming = self._lower_once(self.hop)
            except NeedsLargerHop as need:
                self.hop *= need.factor
            except NeedsLongerProbes:
                self.probes = self._prober.probe_longer()
            except CallsChanged:
                continue
            except ModelFailed as failure:
                raise probing.explained(failure, self.model) from failure.__cause__
            else:
                if not lowering.substitutions:
                    break
                self._trace_with_substitutions(lowering)
        if streaming is None:
            raise NotStreamable(lowering.blockers)
        self._head_start = lowering.clock.head_start
        self._approximations, self._limits = lowering.approximations, streaming.limits
        # A probe that a rule took midway was not held against the calls before that one.
        self._last = (lowering, streaming) if len(self.probes.traces) == known_probes else None
        operations = [(x.op.opcode, x.shape) for x in streaming.program.walk()]
        self._structure = (streaming.outputs, operations)

    def _trace_with_substitutions(self, lowering: Lowering) -> None:
        for key, (substitution, call) in lowering.substitutions.items():
            self._substitutions[key] = substitution.replacement
            self._replaced.append((substitution, call))
        self.probes = self._prober.probe()

    def _try_far_probes(self) -> None:
        """Lowers again with each very long probe, which we keep only if it changes the Program."""
        near, structure = self.probes, self._structure
        if self.options.longest and any(x.length(near.longest) >= x.steps for x in self._limits):
            return  # no signal will be longer than the probes are
        for far in with_far_probes(near, self.hop):
            self.probes = far
            self._lower_until_stable()
            if self.probes is not far:  # the model was probed anew
                self._try_far_probes()
                return
            if self._structure != structure:
                return
        self.probes = near

    def _lower_once(self, hop: int) -> tuple[Lowering, StreamingProgram | None]:
        """There is no Program if the lowering found blockers or substitutions."""
        progress.report("deriving the stream")
        as_bytes = self.options.as_bytes
        window = self.model.units if self.options.sliding else None
        clock = Clock(hop, math.ceil(self._head_start / hop), window)
        lowering = Lowering(self.probes, clock, self.options, self._weights)
        inputs = [
            ports.model_input(self.model, index, clock, ("input", index) in as_bytes)
            for index in range(len(self.model.axes))
        ]
        results = lowering.run(self.probes, [each.signal for each in inputs])
        if lowering.changed_since_version_1:
            self._as_version_1 = self.options.as_version_1
        if lowering.blockers or lowering.substitutions:
            return lowering, None
        self.streamed = [not isinstance(result, LastState) for result in results]
        found = [ports.model_output(y, clock) for y in results if not isinstance(y, LastState)]
        outputs = [output for output in found if output]
        if not outputs or len(outputs) < len(found):
            reason = "does not run along time, so there is nothing to stream"
            remedy = "Return a tensor with a step for each step or frame of the input."
            lowering.blockers.append(Blocker("it", "the model's output", reason, remedy))
            return lowering, None
        outputs = [
            output.as_bytes() if ("output", index) in as_bytes else output
            for index, output in enumerate(outputs)
        ]
        return lowering, self._assembled(lowering, inputs, outputs)

    def _assembled(
        self, lowering: Lowering, inputs: list[ports.Input], outputs: list[ports.Output]
    ) -> StreamingProgram:
        clock = lowering.clock
        placeholders = [each.value for each in inputs] + [clock.end, clock.seed]
        placeholders += [value for value, _ in lowering.controls.values()]
        return StreamingProgram(
            Program.build(placeholders, [each.value for each in outputs], clock.updates),
            clock.hop,
            self.hop,
            tuple(each.port for each in inputs),
            tuple(each.port for each in outputs),
            clock.preroll,
            tuple(clock.limits),
            {name: first_value for name, (_, first_value) in lowering.controls.items()},
            _marks(lowering),
            as_version_1=self._as_version_1,
        )


def _listed(sources: list[str]) -> str:
    """A deep model has the same operation in every layer."""
    rest = len(sources) - _MOST_LISTED
    return ", ".join(sources[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _marks(lowering: Lowering) -> dict[str, Mark]:
    """Each mark is charged with the work that leads to it and to no earlier mark."""
    marks = {}
    counted: set[Value] = set()
    for name, parts in lowering.marks.items():
        own = set(in_order(part.value for part in parts)) - counted
        counted |= own
        if time := parts[0].time:
            delays = lowering.delays.of(parts[0])
            marks[name] = Mark(time.steps, time.delay, multiply_adds(own), delays)
    return marks
