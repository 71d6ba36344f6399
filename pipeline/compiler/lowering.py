"""One pass over the probes that applies a rule to each call, for one hop."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from hopline.compiler import attention, axes, origins, relative
from hopline.compiler.clock import Clock, Time
from hopline.compiler.dtypes import as_traced, held_as
from hopline.compiler.fallback import through_torch
from hopline.compiler.length_inputs import traced_lengths
from hopline.compiler.operation import Operation
from hopline.compiler.options import Options
from hopline.compiler.refusal import (
    BY_POSITION,
    WINDOWED,
    FixedPlace,
    NeedsLongerProbes,
    Refusal,
    Substitution,
)
from hopline.compiler.rules import COMPLEX_RULES, RULES, only_moves_values
from hopline.compiler.signal import Complex, Signal
from hopline.compiler.tracing.calls import Call, Ref, leaves, map_leaves
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.probes import Aligned, Probed, Probes, Step, Varying, same_values
from hopline.errors import Blocker
from hopline.program import ops
from hopline.program.streaming import Limit
from hopline.program.value import DOUBLE, FLOAT, INT, DType, Value, constant, made_at

# Their arguments each keep their own precision, whatever that of the first result.
_OWN_TYPES = ("scan", "extend_to_longest")


class LastState:
    """What a recurrent layer holds after the whole signal. A stream has no such thing."""


class Lowering:
    def __init__(
        self, probes: Probes, clock: Clock, options: Options, weights: dict[Ref, Any]
    ) -> None:
        self.probes, self.clock, self.options = probes, clock, options
        self.blockers: list[Blocker] = []
        self.substitutions: dict[int, tuple[Substitution, Call]] = {}
        self.controls: dict[str, tuple[Value, float]] = {}
        self.marks: dict[str, tuple[Signal, ...]] = {}
        self.limits: list[Limit] = []
        self.changed_since_version_1 = False
        self._weights = weights  # shared between passes, so that weights are folded once
        self._signals: dict[Ref, tuple[int, Any]] = {}
        self._times: list[Time] = []
        self._source = ""
        self._into_scores = origins.steps_into_scores(probes)
        self._is_rotary = False  # whether the step in hand is one of those

    def run(self, traces: Aligned, inputs: list[Any]) -> list[Any]:
        for probed, signal in zip(traces.ports("inputs"), inputs, strict=True):
            self._bind(probed, signal)
        steps = _needed(traces)
        if traces is self.probes:
            self.blockers += traced_lengths(self.probes, steps)
        for step in steps:
            self._lower_or_note(step)
        self._source = "the model's output"
        try:
            return [self._signal(y, lambda y=y: y) for y in traces.ports("outputs")]  # type: ignore[misc]
        except Refusal as refusal:
            self.blockers.append(Blocker("it", self._source, refusal.reason, refusal.remedy))
        except _AfterBlocker:
            pass
        return []

    def run_body(self, step: Step, inputs: list[Any]) -> list[Any]:
        body = Aligned()
        for units, call in step.calls.items():
            assert call.body is not None
            body.add(units, call.body)
        return self.run(body, inputs)

    def _bind(self, probed: Probed, signal: Any) -> None:
        entry = (len(self._times), signal)
        self._signals.update(dict.fromkeys(probed.refs.values(), entry))
        real = signal.real if isinstance(signal, Complex) else signal
        if isinstance(real, Signal) and real.time:
            self._times.append(real.time)
        elif self._times:
            self._times.append(self._times[-1])

    def _lower_or_note(self, step: Step) -> None:
        """After a blocker, stand-ins take its place, so that later ones are found too."""
        call, results = step.first, None
        self.clock.scope, self._source = call.site.module, call.site.source
        self._is_rotary = step in self._into_scores
        try:
            with made_at(call.site.source):
                results = self._lower(step, positional=False)
        except Refusal as refusal:
            self.blockers.append(
                Blocker(call.label, call.site.source, refusal.reason, refusal.remedy)
            )
        except Substitution as substitution:
            self.substitutions[call.site.key] = (substitution, call)
        except _AfterBlocker:
            pass
        except NeedsLongerProbes:
            if not self.blockers and not self.substitutions:
                raise
        for index in range(len(call.outputs)):
            output = step.output(index)
            if results is None:
                self._bind(output, self._stand_in(output))
            else:
                self._bind(output, results[index] if index < len(results) else LastState())

    def _stand_in(self, probed: Probed) -> Any:
        shape, growing, time = probed.first.shape, probed.growing, None
        if growing:
            time = self.time_like(probed.sizes(growing[0])) if len(growing) == 1 else None
            if time is None:
                return None
            time = time.but(axis=growing[0])
            shape = ops.resized(shape, time.axis, time.steps)
        signal = Signal(ops.placeholder("input", "", shape, held_as(probed.first.dtype)), time)
        return Complex(signal, signal) if probed.first.dtype.is_complex else signal

    def _lower(self, step: Step, positional: bool) -> list[Any]:
        op, traced = Operation(step, self), step.args

        def resolve(name: str, index: int, x: Any) -> Any:
            # Attention may probe longer, and must then see the new trace of its mask.
            def current() -> Probed:
                return list(leaves(step.args[name]))[index]  # type: ignore[no-any-return]

            if name == "other" and relative.takes_table(step):
                return attention.grid(current)
            return self._signal(x, current) if isinstance(x, Probed) else x

        args = {}
        for name, tree in traced.items():
            flat = iter([resolve(name, index, x) for index, x in enumerate(leaves(tree))])
            args[name] = map_leaves(lambda _, flat=flat: next(flat), tree)  # type: ignore[misc]
        if any(isinstance(x, LastState) for x in leaves(args)):
            raise Refusal(
                "uses a recurrent layer's last state, which needs the whole signal", WINDOWED
            )
        # Scores depend only on the differences of rotary angles, which float32 would lose within
        # hours. Everywhere else, positions are rounded just as the model rounds them.
        in_full = positional and self._is_rotary and op.output.first.dtype == torch.float32
        if in_full:
            args = map_leaves(_exact_positions, args)
        elif step.first.outputs and op.dtype.kind == "f" and step.first.name not in _OWN_TYPES:
            args = map_leaves(lambda x: _per_part(lambda part: _floats_as(part, op.dtype), x), args)
        try:
            results = self._apply(op, args)
        except Refusal as refusal:
            if not self.clock.window or isinstance(refusal, axes.PaddedWindow):
                raise
            results = self._apply(op, map_leaves(self.whole_window, args))
        results = results if isinstance(results, list) else [results]
        return [
            self._checked(y if in_full else _typed(y, step, index), step.output(index), positional)
            for index, y in enumerate(results)
        ]

    def _apply(self, op: Operation, args: dict[str, Any]) -> Any:
        name = op.step.first.name
        is_complex = any(isinstance(x, Complex | complex) for x in leaves(args))
        rule = (COMPLEX_RULES.get(name) if is_complex else None) or RULES.get(name)
        varying = [key for key, x in args.items() if any(isinstance(v, Varying) for v in leaves(x))]
        if varying and not (rule and rule.varying):
            raise Refusal(
                f"has an argument ({varying[0]}) that depends on the input's length",
                "Use a constant there.",
            )
        if not (rule and rule.frames):
            settle = axes.settled_unless_mirrored if rule and rule.moves else axes.settled
            args = map_leaves(lambda x: _per_part(settle, x), args)
        if attention.involves_pairs(op, args):
            return attention.lower(op, args)
        if is_complex and name not in COMPLEX_RULES:
            if not (rule and rule.linear):
                raise Refusal("has no rule for complex numbers", "Apply it to .real and .imag.")
            return Complex(*(rule(op, _one_part(args, part)) for part in (0, 1)))
        return rule(op, args) if rule else through_torch(op, args)

    def _checked(self, result: Any, traced: Probed, positional: bool) -> Any:
        """Only if the rule's length is the real one at every probe."""
        if isinstance(result, attention.Pairs | relative.Unshifted):
            return result
        real = result.real if isinstance(result, Complex) else result
        for units, ref in traced.refs.items():
            shape = real.shape
            if time := real.time:
                shape = ops.resized(shape, time.axis, time.outer * time.length(units))
                if ref.shape[time.axis] < 2 and not self.clock.window and not positional:
                    raise NeedsLongerProbes
            if shape != ref.shape:
                raise Refusal("gives a shape that does not follow its input step for step")
        return result

    def whole_window(self, x: Any) -> Any:
        """Where a sliding-window model stops sharing work: this window's steps, as static."""

        def gather(part: Signal) -> Signal:
            if not (time := part.time):
                return part
            window, hop = self.clock.window or 0, self.clock.hop
            back = -(-(window - hop) // hop) * time.steps - time.delay
            return Signal(part.span(back, time.length(window)))

        return _per_part(gather, x)

    def _signal(self, probed: Probed, current: Callable[[], Probed]) -> Any:
        known = [self._signals[ref] for ref in probed.refs.values() if ref in self._signals]
        if known:  # a probe that skipped a trim refers to the earlier tensor
            signal = max(known, key=lambda entry: entry[0])[1]
            if signal is None:
                raise _AfterBlocker
            return signal
        values = [ref.value for ref in probed.refs.values() if ref.value is not None]
        if all(same_values(values[0], other) for other in values[1:]):
            if probed.first not in self._weights:
                self._weights[probed.first] = _constant(values[0])
            return self._weights[probed.first]
        if len(probed.growing) == 2:
            return attention.grid(current)
        self._bind(probed, signal := self._from_length(probed))
        return signal

    def _from_length(self, probed: Probed) -> Any:
        """A tensor that depends on the input's length, but not on its values."""
        if not origins.repeats_one_step(probed):
            try:
                return self._from_positions(probed)
            except Refusal as refusal:
                # No rule follows `arange(n) < n`, yet it is flat. The far probe checks that.
                if isinstance(refusal, FixedPlace) or not origins.is_flat(probed):
                    raise
        longest = probed.refs[max(probed.refs)].value
        assert longest is not None
        step = _constant(longest.narrow(probed.growing[0], 0, 1))
        return _per_part(lambda part: self.spread_over_time(part, probed), step)

    def _from_positions(self, probed: Probed) -> Any:
        made = origins.maker(probed)
        if made and made.first.name == "arange":
            start, stride = made.args.get("start", 0), made.args.get("step", 1)
            if not isinstance(start, Varying) and not isinstance(stride, Varying):
                time = self._time_of(probed)
                values = time.positions() * _exact(stride) + _exact(start)
                if self._is_rotary and probed.first.dtype == torch.float32:
                    return Signal(values.map("float64"), time)
                return as_traced(Signal(values, time), probed.first.dtype)
        if made and origins.tensor_args(made):
            return self._lower(made, positional=True)[probed.first.index]
        raise Refusal(
            "uses a tensor whose values depend on the input's length, or on values that left torch",
            "Build positions with torch.arange, and keep the signal in tensors.",
        )

    def time_like(self, sizes: dict[int, int], rate: Fraction | None = None) -> Time | None:
        """The time of the latest signal whose lengths, give or take a constant, are these."""
        candidates = list(dict.fromkeys((t.rate, t.length) for t in reversed(self._times)))
        (short, low), (long, high) = min(sizes.items()), max(sizes.items())
        matches = []
        for known_rate, known in candidates:
            scale, spare = divmod(high - low, max(known(long) - known(short), 1))
            offset = low - scale * known(short)
            length = known.then(scale, offset) if scale and not spare else None
            fits = length and all(length(units) == size for units, size in sizes.items())
            if length and fits and rate in (None, known_rate * scale):
                matches.append(((scale != 1, offset != 0), known_rate * scale, length))
        if not matches:
            return None
        _, rate, length = min(matches, key=lambda match: match[0])
        return Time(self.clock, 0, rate, 0, length)

    def _time_of(self, probed: Probed) -> Time:
        axis = probed.growing[0]
        time = self.time_like(probed.sizes(axis)) if len(probed.growing) == 1 else None
        if time is None:
            raise Refusal("uses a tensor whose length matches no signal's")
        return time.but(axis=axis)

    def spread_over_time(self, step: Signal, like: Probed) -> Signal:
        """One step, repeated for as long as `like` lasts."""
        axis = like.growing[0]
        sizes = like.sizes(axis)
        time = self.time_like(sizes)
        if not time and max(sizes, key=sizes.__getitem__) == self.probes.far:
            raise FixedPlace(
                "uses a tensor that stops or starts growing at a fixed length", BY_POSITION
            )
        # Padding that only rounds a length up has no rate of its own, and needs none.
        time = (time or self._times[0]).but(axis=axis, delay=0)
        shape = ops.resized(like.first.shape, axis, time.steps)
        return Signal(ops.broadcast(step.value, shape), time)

    def table_over_time(self, table: Signal, like: Probed) -> Signal:
        """Row t of a table at step t. Offline, a longer input would fail; so will the stream."""
        time = self._time_of(like)
        self.limit(time, table.shape[time.axis])
        return Signal(ops.take(table.value, time.positions(), time.axis), time)

    def limit(self, time: Time, steps: int) -> None:
        """The stream must stop before a signal with this time is longer than `steps`."""
        self.limits.append(Limit(time.length, steps, self._source))


class _AfterBlocker(Exception):
    """An argument comes from an operation that was already refused."""


def _exact_positions(x: Any) -> Any:
    counts = isinstance(x, Signal) and x.time and x.value.dtype == INT
    return x.map(DOUBLE.name) if counts else x


def _exact(number: Any) -> Value:
    return constant(number, DOUBLE if isinstance(number, float) else None)


def _floats_as(x: Signal, dtype: DType) -> Signal:
    """An operation works in the precision of its result."""
    return x.map(dtype.name) if x.value.dtype in (FLOAT, DOUBLE) and x.value.dtype != dtype else x


def _typed(result: Any, step: Step, index: int) -> Any:
    if isinstance(result, attention.Pairs | relative.Unshifted):
        return result
    dtype, is_exact = step.first.outputs[index].dtype, only_moves_values(step.first.name)
    result = Complex.of(result) if dtype.is_complex else result
    result = result.real if isinstance(result, Complex) and not dtype.is_complex else result
    return _per_part(lambda part: as_traced(part, dtype, is_exact), result)


def _needed(traces: Aligned) -> list[Step]:
    """Those that an output needs, and those that hand a value to Python."""
    wanted = {ref for trace in traces.traces.values() for ref in trace.outputs}
    needed = []
    for step in reversed(traces.steps):
        calls = step.calls.values()
        if (
            not step.first.outputs
            or step.first.name == "mark"
            or any(ref in wanted for call in calls for ref in call.outputs)
        ):
            needed.append(step)
            inside = (inner for call in calls if call.body for inner in call.body.calls)
            wanted.update(
                x for c in (*calls, *inside) for x in leaves(c.args) if isinstance(x, Ref)
            )
    return needed[::-1]


def _constant(tensor: torch.Tensor) -> Signal | Complex:
    array, dtype = (
        np.array(portable(tensor).resolve_conj().resolve_neg().numpy()),
        held_as(tensor.dtype),
    )
    real = Signal(constant(array.real, dtype))
    return Complex(real, Signal(constant(array.imag, dtype))) if tensor.is_complex() else real


def _per_part(change: Callable[[Signal], Signal], x: Any) -> Any:
    if isinstance(x, Complex):
        return Complex(*map(change, x.parts))
    return change(x) if isinstance(x, Signal) else x


def _one_part(args: dict[str, Any], part: int) -> dict[str, Any]:
    """The arguments of a linear operation on the real parts, or on the imaginary ones."""
    operands = ("self", "other", "input", "tensors", "src", "value")

    def pick(x: Any) -> Any:
        if isinstance(x, Signal | Complex):
            return Complex.of(x).parts[part]
        return x if x is None else (complex(x).real, complex(x).imag)[part]

    return {name: map_leaves(pick, x) if name in operands else x for name, x in args.items()}
