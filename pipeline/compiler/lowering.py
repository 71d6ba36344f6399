"""Lowering: one pass over the traced calls, which gives each tensor its `Signal`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from hopline.compiler import attention, dispatch, length_masks, origins
from hopline.compiler.clock import Clock
from hopline.compiler.constants import Constants, as_constant
from hopline.compiler.delays import DelayLedger
from hopline.compiler.dtypes import as_traced, held_as
from hopline.compiler.faults import UNFORESEEN, fault
from hopline.compiler.fft_filters import with_filters
from hopline.compiler.known_times import KnownTimes
from hopline.compiler.length_inputs import traced_lengths
from hopline.compiler.operation import Operation
from hopline.compiler.options import Options
from hopline.compiler.refusal import (
    AfterBlocker,
    FixedPlace,
    NeedsLongerProbes,
    Refusal,
    Substitution,
    needs_last_state,
)
from hopline.compiler.short_turn import ShortTurn
from hopline.compiler.signal import Complex, Signal, each_part
from hopline.compiler.tracing.calls import Call, Ref, leaves, map_leaves, same_values, tensors_read
from hopline.compiler.tracing.probes import (
    AlignedTraces,
    ProbedCall,
    ProbedTensor,
    Probes,
    Varying,
)
from hopline.errors import Blocker
from hopline.program import ops
from hopline.program.value import DOUBLE, Value, constant, made_at

_MOST_IN_A_BLOCK = 2**18  # values of the input


class LastState:
    """What only the whole signal gives, such as a recurrent layer's last state, or a loss."""


class Lowering:
    """Builds the values of a Program for one hop, by applying a rule to each call in turn.

    It does not stop at a call that cannot stream. It notes a blocker and goes on, so that the user
    learns of all of them at once. Each attempt of `Analysis` makes a new one.
    """

    def __init__(self, probes: Probes, clock: Clock, options: Options, weights: Constants) -> None:
        self.probes = probes
        self.clock = clock
        self.options = options
        self.times = KnownTimes(clock, probes)
        self.blockers: list[Blocker] = []
        self.substitutions: dict[int, tuple[Substitution, Call]] = {}
        """The calls that the next trace must replace, by the key of their site."""
        self.approximations: dict[int, tuple[Substitution, Call]] = {}
        """Those that a rule has replaced itself, so that only the offline model still must."""
        self.controls: dict[str, tuple[Value, float]] = {}
        """For each live parameter, the Program's input and its first value."""
        self.marks: dict[str, tuple[Signal, ...]] = {}
        """The signals that leave each node of a graph, for the plan's figures."""
        self.delays = DelayLedger()
        self.changed_since_version_1 = False
        self._weights = weights  # shared between passes, so that each is converted once
        self._signals: dict[Ref, tuple[int, Any]] = {}  # with the number of its binding
        self._bindings = 0  # so far, which tells the later of two
        self._short_turn: ShortTurn | None = None  # while a loop's body is being lowered
        self._calls_before_scores = origins.calls_before_scores(probes)
        self._is_before_scores = False  # whether the call being lowered is one of those

    def run(self, traces: AlignedTraces, inputs: list[Any]) -> list[Any]:
        """Gives a signal for each output, or none if a blocker is in the way."""
        for tensor, signal in zip(traces.ports("inputs"), inputs, strict=True):
            self._bind(tensor, signal)
        outputs, is_whole_model = traces.ports("outputs"), traces is self.probes  # or a scan's body
        wanted = _without_side_outputs(outputs) if is_whole_model else outputs
        calls = _needed_calls(traces, wanted)
        if is_whole_model:
            self.blockers += traced_lengths(self.probes, calls)
        for call in calls:
            self._lower_or_note(call)
        source = self.clock.source = "the model's output"
        try:
            return [self._signal(y) if y in wanted else LastState() for y in outputs]
        except Refusal as refusal:
            self.blockers.append(Blocker("it", source, refusal.reason, refusal.remedy))
        except AfterBlocker:
            pass
        return []

    def run_body(
        self, scan: ProbedCall, inputs: list[Any], short_turn: ShortTurn | None = None
    ) -> list[Any]:
        """Lowers the function that a loop or a `hopline.scan` repeats."""
        body = AlignedTraces()
        for units, call in scan.by_length.items():
            assert call.body is not None
            body.add(units, call.body)
        clock = self.clock
        outer = (self._short_turn, clock.scope, clock.source)
        self._short_turn = short_turn
        try:
            return self.run(body, inputs)
        finally:
            self._short_turn, clock.scope, clock.source = outer

    def _bind(self, tensor: ProbedTensor, signal: Any) -> None:
        self._bindings += 1
        for ref in tensor.by_length.values():
            self._signals[ref] = (self._bindings, signal)
        real = signal.real if isinstance(signal, Complex) else signal
        if isinstance(real, Signal) and real.time:
            self.times.add(real.time)

    def _lower_or_note(self, call: ProbedCall) -> None:
        site, label = call.first.site, call.first.label
        self.clock.scope = site.module
        self.clock.source = site.source
        self._is_before_scores = call in self._calls_before_scores
        results = None
        try:
            with made_at(site.source):
                results = self._lower(call, positional=False)
        except Refusal as refusal:
            if isinstance(refusal, FixedPlace) and self._may_be_first_block(call):
                raise NeedsLongerProbes from None
            self.blockers.append(Blocker(label, site.source, refusal.reason, refusal.remedy))
        except Substitution as substitution:
            self.substitutions[site.key] = (substitution, call.first)
        except AfterBlocker:
            pass
        except NeedsLongerProbes:
            if not self.blockers and not self.substitutions:
                raise
        except UNFORESEEN as error:
            if not self.blockers and not self.substitutions:  # else a stand-in may be the cause
                self.blockers.append(fault(error, label, site.source))
        self._bind_outputs(call, results)

    def _bind_outputs(self, call: ProbedCall, results: list[Any] | None) -> None:
        """`results` is None for a call that could not be lowered."""
        for index in range(len(call.first.outputs)):
            output = call.output(index)
            if results is None:
                self._bind(output, self._stand_in(output))
            elif index < len(results):
                self._bind(output, results[index])
            else:  # a rule leaves out the results that only the end of the signal gives
                self._bind(output, LastState())

    def _may_be_first_block(self, call: ProbedCall) -> bool:
        """Whether a slice that outlasts every probe may be a loop's first block."""
        units, longest = max(call.by_length.items())
        if call.name != "slice" or self.blockers or self._calls_before_scores or self.probes.far:
            return False
        end, size = longest.args["end"], longest.args["self"].shape[longest.args["dim"]]
        if not isinstance(end, int) or end < size:
            return False
        return bool(end / size * units * self.probes.model.values_per_unit < _MOST_IN_A_BLOCK)

    def _stand_in(self, tensor: ProbedTensor) -> Signal | Complex | None:
        """Takes the place of a refused call's result. None if we cannot tell its time."""
        shape, dtype, growing = tensor.first.shape, tensor.first.dtype, tensor.growing
        time = None
        if growing:
            time = self.times.matching(tensor.sizes(growing[0])) if len(growing) == 1 else None
            if time is None:
                return None
            time = time.but(axis=growing[0])
            shape = ops.resized(shape, time.axis, time.steps)
        signal = Signal(ops.placeholder("input", "", shape, held_as(dtype)), time)
        return Complex(signal, signal) if dtype.is_complex else signal

    def _lower(self, call: ProbedCall, positional: bool) -> list[Any]:
        """A `positional` call works on positions in time, and on nothing from the input."""
        args = {name: self._argument(call, name, traced) for name, traced in call.args.items()}
        if any(isinstance(x, LastState) for x in leaves(args)):
            raise needs_last_state()
        op = Operation(call, self)
        # Scores depend only on the differences of rotary angles, which float32 would lose within
        # hours. Everywhere else, positions are rounded just as the model rounds them.
        in_float64 = positional and self._is_rotary_angle(op.output)

        def lower(given: dict[str, Any]) -> list[Any]:
            return dispatch.apply_rule(op, given, positional, in_float64)

        results = self._short_turn.lowered(op, args, lower) if self._short_turn else lower(args)
        self.delays.note(call.first.site, args, results)
        return results

    def _is_rotary_angle(self, positions: ProbedTensor) -> bool:
        return self._is_before_scores and positions.first.dtype == torch.float32

    def _argument(self, call: ProbedCall, name: str, traced: Any) -> Any:
        """An argument with a signal in place of each tensor. It may be a list of them."""

        def look_again(index: int) -> ProbedTensor:
            # Attention may take longer probes, and must then see its mask in those too.
            tensor: ProbedTensor = list(leaves(call.args[name]))[index]
            return tensor

        resolved = []
        for index, leaf in enumerate(leaves(traced)):
            current = functools.partial(look_again, index)
            if name == "other" and attention.takes_table(call):
                resolved.append(attention.grid(current))
            elif isinstance(leaf, ProbedTensor):
                resolved.append(self._signal(leaf, current))
            else:
                resolved.append(leaf)
        in_order = iter(resolved)
        return map_leaves(lambda _: next(in_order), traced)

    def _signal(
        self, tensor: ProbedTensor, current: Callable[[], ProbedTensor] | None = None
    ) -> Any:
        """An earlier call's result, a weight, a mask, or something else that follows the length."""
        refs = tensor.by_length.values()
        if bound := [self._signals[ref] for ref in refs if ref in self._signals]:
            # A probe that skipped a trim refers to the tensor before it, so we take the latest.
            _, signal = max(bound, key=lambda entry: entry[0])
            if signal is None:
                raise AfterBlocker
            return signal
        values = [ref.value for ref in refs if ref.value is not None]
        if all(same_values(values[0], other) for other in values[1:]):
            return self._weights.of(tensor.first)
        if len(tensor.growing) == 2:
            return attention.grid(current or (lambda: tensor))
        signal = self._from_length(tensor)
        self._bind(tensor, signal)
        return signal

    def _from_length(self, tensor: ProbedTensor) -> Any:
        """For a tensor that depends on the input's length, but not on its values."""
        if not origins.repeats_one_step(tensor):
            try:
                return self._from_positions(tensor)
            except FixedPlace:
                raise
            except Refusal:
                # No rule can follow `arange(n) < n`, so we read it. The far probe checks that.
                if mask := length_masks.hiding_the_end(tensor, self.probes, self.times):
                    return mask
                if not origins.is_flat(tensor):
                    raise
        longest = tensor.by_length[max(tensor.by_length)].value
        assert longest is not None
        one_step = as_constant(longest.narrow(tensor.growing[0], 0, 1))
        return each_part(lambda part: self.times.repeated(part, tensor), one_step)

    def _from_positions(self, tensor: ProbedTensor) -> Any:
        """Follows the calls that made the tensor back to `arange`, which is the stream's clock."""
        maker = origins.maker(tensor)
        if maker and maker.name == "arange":
            start, stride = maker.args.get("start", 0), maker.args.get("step", 1)
            if not isinstance(start, Varying) and not isinstance(stride, Varying):
                time = self.times.of(tensor)
                values = time.positions() * _exact(stride) + _exact(start)
                if self._is_rotary_angle(tensor):
                    return Signal(values.map("float64"), time)
                return as_traced(Signal(values, time), tensor.first.dtype)
        if maker and origins.tensor_args(maker):
            return self._lower(maker, positional=True)[tensor.first.index]
        raise Refusal(
            "uses a tensor whose values depend on the input's length, or on values that left torch",
            "Build positions with torch.arange, and keep the signal in tensors.",
        )


def _without_side_outputs(outputs: list[ProbedTensor]) -> list[ProbedTensor]:
    """Those that run along time, if any does: not a loss, a length or attention's weights."""
    return [y for y in outputs if len(y.growing) == 1] or outputs


def _needed_calls(traces: AlignedTraces, outputs: list[ProbedTensor]) -> list[ProbedCall]:
    """Those that an output needs, marks, and those that hand a value to Python."""
    wanted = {ref for output in outputs for ref in output.by_length.values()}
    needed = []
    for probed in reversed(with_filters(traces.calls)):
        calls = list(probed.by_length.values())
        is_wanted = any(ref in wanted for call in calls for ref in call.outputs)
        if is_wanted or not probed.first.outputs or probed.name == "mark":
            needed.append(probed)
            wanted.update(x for call in calls for x in tensors_read(call))
    return needed[::-1]


def _exact(number: Any) -> Value:
    return constant(number, DOUBLE if isinstance(number, float) else None)
