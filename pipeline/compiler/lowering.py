"""One pass over the probes that applies a rule to each call, for one hop."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from hopline.compiler import attention, axes, relative
from hopline.compiler.clock import Clock, Time
from hopline.compiler.fallback import through_torch
from hopline.compiler.operation import Operation
from hopline.compiler.options import Options
from hopline.compiler.refusal import WINDOWED, NeedsLongerProbes, Refusal, Substitution
from hopline.compiler.rules import COMPLEX_RULES, RULES
from hopline.compiler.rules.pointwise import as_traced
from hopline.compiler.signal import Complex, Signal, static
from hopline.compiler.tracing.calls import Call, Ref, leaves, map_leaves
from hopline.compiler.tracing.probes import Aligned, Probed, Probes, Step, Varying, same_values
from hopline.errors import Blocker
from hopline.program import ops
from hopline.program.streaming import Limit
from hopline.program.value import DOUBLE, INT, Value, constant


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
        self._weights = weights  # shared between passes, so that weights are folded once
        self._signals: dict[Ref, tuple[int, Any]] = {}
        self._times: list[Time] = []
        self._source = ""

    def run(self, traces: Aligned, inputs: list[Any]) -> list[Any]:
        for probed, signal in zip(traces.ports("inputs"), inputs, strict=True):
            self._bind(probed, signal)
        for step in _needed(traces):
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
        try:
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
        signal = Signal(ops.placeholder("input", "", shape, constant(0.0).dtype), time)
        signal = as_traced(signal, probed.first.dtype, positional=False)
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
        if positional and op.output.first.dtype.is_floating_point:
            args = map_leaves(_exact_positions, args)
        try:
            results = self._apply(op, args)
        except Refusal as refusal:
            if not self.clock.window or isinstance(refusal, axes.PaddedWindow):
                raise
            results = self._apply(op, map_leaves(self.whole_window, args))
        results = results if isinstance(results, list) else [results]
        return [self._checked(y, step.output(i), positional) for i, y in enumerate(results)]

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
            args = map_leaves(lambda x: _per_part(axes.settled, x), args)
        if attention.involves_pairs(op, args):
            return attention.lower(op, args)
        if is_complex and name not in COMPLEX_RULES:
            if not (rule and rule.linear):
                raise Refusal("has no rule for complex numbers", "Apply it to .real and .imag.")
            return Complex(*(rule(op, _one_part(args, part)) for part in (0, 1)))
        return rule(op, args) if rule else through_torch(op, args)

    def _checked(self, result: Any, traced: Probed, positional: bool) -> Any:
        """In the traced dtype, and only if the rule's length is the real one at every probe."""
        if isinstance(result, attention.Pairs | relative.Unshifted):
            return result
        dtype = traced.first.dtype
        result = Complex.of(result) if dtype.is_complex else result
        result = result.real if isinstance(result, Complex) and not dtype.is_complex else result
        result = _per_part(lambda part: as_traced(part, dtype, positional), result)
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
        self._bind(probed, signal := self._from_length(probed, values))
        return signal

    def _from_length(self, probed: Probed, values: list[torch.Tensor]) -> Any:
        """A tensor that depends on the input's length, but not on its values."""
        if len(probed.growing) == 1:
            axis = probed.growing[0]
            step = max(values, key=lambda value: value.shape[axis]).narrow(axis, 0, 1)
            if all((value == step).all() for value in values):
                return _per_part(lambda part: self.spread_over_time(part, probed), _constant(step))
        calls = {units: ref.call for units, ref in probed.refs.items() if ref.call}
        if len(calls) == len(values) and len({call.name for call in calls.values()}) == 1:
            made = Step(calls)
            start, stride = made.args.get("start", 0), made.args.get("step", 1)
            if (
                made.first.name == "arange"
                and not isinstance(start, Varying)
                and not isinstance(stride, Varying)
            ):
                time = self._time_of(probed)
                return Signal(
                    time.positions() * constant(stride, _exact(stride))
                    + constant(start, _exact(start)),
                    time,
                )
            if any(isinstance(x, Probed) for x in leaves(made.args)):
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
        # Padding that only rounds a length up has no rate of its own, and needs none.
        time = (self.time_like(like.sizes(axis)) or self._times[0]).but(axis=axis, delay=0)
        shape = ops.resized(like.first.shape, axis, time.steps)
        return Signal(ops.broadcast(step.value, shape), time)

    def table_over_time(self, table: Signal, like: Probed) -> Signal:
        """Row t of a table at step t. Offline, a longer input would fail; so will the stream."""
        time = self._time_of(like)
        self.limits.append(Limit(time.length, table.shape[time.axis], self._source))
        return Signal(ops.take(table.value, time.positions(), time.axis), time)


class _AfterBlocker(Exception):
    """An argument comes from an operation that was already refused."""


def _exact_positions(x: Any) -> Any:
    counts = isinstance(x, Signal) and x.time and x.value.dtype == INT
    return x.map(DOUBLE.name) if counts else x


def _exact(number: Any) -> Any:
    return DOUBLE if isinstance(number, float) else None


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
    array = np.array(tensor.detach().resolve_conj().resolve_neg().numpy())
    return Complex(static(array.real), static(array.imag)) if tensor.is_complex() else static(array)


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
