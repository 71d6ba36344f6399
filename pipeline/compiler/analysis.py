"""Analyses a model once, then lowers it for any hop."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from hopline.compiler import axes
from hopline.compiler.clock import Clock, Time
from hopline.compiler.dtypes import held_as
from hopline.compiler.length_inputs import tried_lengths
from hopline.compiler.lowering import LastState, Lowering
from hopline.compiler.options import Options
from hopline.compiler.refusal import WINDOWED, NeedsLargerHop, NeedsLongerProbes
from hopline.compiler.rules import COMPLEX_RULES, RULES
from hopline.compiler.signal import Complex, Signal
from hopline.compiler.tracing.calls import Ref
from hopline.compiler.tracing.probes import ModelFailed, Probes, StepsChanged
from hopline.compiler.tracing.subject import Subject
from hopline.compiler.weights import weight_records
from hopline.errors import Blocker, HoplineError, NotStreamable
from hopline.program import ops
from hopline.program.length import Length
from hopline.program.program import Program, multiply_adds
from hopline.program.streaming import Mark, Port, StreamingProgram, input_name
from hopline.program.value import BYTE, DType, Value, cast, in_order, reshape

_SHORTEST_PROBE, _LONGEST_PROBE = 16, 2**21
_LONGEST_NEEDED = 2**16  # a model that fails on this much does not just want more
_CHEAP_PROBE = 2**20  # values
# What torch says of an input that is shorter than a window, and what models' own checks say.
_TOO_SHORT = re.compile(
    r"kernel size|padding|too small|maximum size|out of (range|bounds)|0 elements|empty|negative"
    r"|n_fft|short|at least|length|samples|frames",
    re.IGNORECASE,
)
_LARGE_STEP = 2**14  # values: with steps this large, as frames are, probes start out short


class Analysis:
    """`hop` is the least that the model allows, and `notes` say what was substituted."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self.subject, self.options = subject, options
        self.notes: list[str] = []
        self.streamed: list[bool] = []  # for each of the model's outputs
        self.hop = 1
        self.shortest_probe = 0  # that the model took, even if longer ones have replaced it
        self._substitutions: dict[int, Callable[..., Any]] = {}
        self._weights: dict[Ref, Any] = {}
        self._head_start = Fraction(0)
        self._outline: object = None  # of the step, to tell whether another probe has changed it
        self._base = max(_SHORTEST_PROBE, min(subject.units, 4096 if subject.takes_samples else 64))
        if sum(x.numel() for x in subject.examples) > _LARGE_STEP * subject.units:
            self._base = 4
        self._as_version_1: bool | None = None
        self._as_bytes: Container[tuple[str, int]] = ()
        self.probes = self._probe()
        self._settle()
        if not options.sliding:
            if blockers := tried_lengths(subject):
                raise NotStreamable(blockers)
            self._settle_far()
        self._weight_records = weight_records(self.probes)

    @property
    def substituted(self) -> bool:
        return bool(self._substitutions)

    def _probe(self) -> Probes:
        diverged = False
        while True:
            base = 2 ** math.ceil(math.log2(self._base))
            failures: list[ModelFailed] = []
            for quantum, lengths in self._plans(base):
                probes = Probes(self.subject, {*RULES, *COMPLEX_RULES}, self._substitutions)
                probes.quantum = quantum
                try:
                    for units in lengths:
                        probes.probe(units)
                        self.shortest_probe = min(self.shortest_probe or units, units)
                except ModelFailed as failure:
                    failures.append(failure)
                except NotStreamable:
                    # Some models take a short cut on short inputs, so longer ones get one try.
                    if diverged:
                        raise
                    diverged, failures = True, []
                    break
                else:
                    return probes
            if failures and not self._may_take_longer(base, probes, failures[-1]):
                raise self._failed(failures[-1]) from failures[-1].__cause__
            self._base = 4 * base

    def _may_take_longer(self, base: int, probes: Probes, failure: ModelFailed) -> bool:
        """Whether a model that has raised may only want a longer input."""
        if self.options.sliding:
            return False
        if 3 * base < self.subject.units and not self.subject.failure_on_example():
            return True
        error = failure.__cause__
        may_be_short = isinstance(error, AssertionError) or _TOO_SHORT.search(str(error))
        is_cheap = base < _SHORTEST_PROBE or base * self.subject.values_per_unit < _CHEAP_PROBE
        return bool(may_be_short) and is_cheap and base <= _LONGEST_NEEDED and not probes.traces

    def _plans(self, base: int) -> list[tuple[int, list[int]]]:
        """Lengths to try, each set with what they are all multiples of.

        First on, just past and just short of a round number, so that all roundings show.
        Then multiples of the example, for a model that does not take every length.
        """
        example, asked = self.subject.units, self.options.probe_steps
        if self.options.sliding:
            return [(example, [example])]
        plans = [(1, [base, 2 * base + 1, 3 * base - 1, base * 3 // 2 + 6])]
        if base < _SHORTEST_PROBE:
            plans = [(1, [base, base + 1, 2 * base - 1])]
        if 3 * base >= example:
            plans.append((example, [-(-base // example) * example * count for count in (1, 2, 3)]))
        return [(q, lengths + ([-(-asked // q) * q] if asked else [])) for q, lengths in plans]

    def _failed(self, failure: ModelFailed) -> HoplineError:
        cause = failure.__cause__
        return HoplineError(
            f"the model failed on an input of {failure.args[0]} steps: {type(cause).__name__}: "
            f"{cause}\nCheck the example's shape and time_axis. For a model that takes only "
            "windows of one length, pass sliding=True."
        )

    def _settle(self) -> None:
        while not self._try_to_settle():
            pass

    def _settle_far(self) -> None:
        """Settles again with each very long probe, which is kept only if it changes the step."""
        near, before = self.probes, self._outline
        for far in near.with_far_probes(self.hop):
            self.probes = far
            self._settle()
            if self.probes is not far:  # the model was probed anew
                self._settle_far()
                return
            if self._outline != before:
                return
        self.probes = near

    def _try_to_settle(self) -> bool:
        """One attempt to lower. False if it learned something and must be made again."""
        try:
            lowering, streaming = self._lower(self.hop)
        except NeedsLargerHop as need:
            self.hop *= need.factor
            return False
        except StepsChanged:
            return False
        except ModelFailed as failure:
            raise self._failed(failure) from failure.__cause__
        except NeedsLongerProbes:
            if self._base > _LONGEST_PROBE or self.options.sliding:
                reason = "shrinks time to a step or two at any length"
                raise NotStreamable([Blocker("it", "the model", reason, WINDOWED)]) from None
            self._base *= 4
            self.probes = self._probe()
            return False
        if lowering.substitutions:
            for key, (substitution, call) in lowering.substitutions.items():
                self._substitutions[key] = substitution.replacement
                self.notes.append(f"{call.site.source}: {call.label} {substitution.note}")
            self.probes = self._probe()
            return False
        if streaming is None:
            raise NotStreamable(lowering.blockers)
        self._head_start = lowering.clock.head_start
        operations = [(x.op.opcode, x.shape) for x in streaming.program.walk()]
        self._outline = (streaming.outputs, operations)
        return True

    def _lower(self, hop: int) -> tuple[Lowering, StreamingProgram | None]:
        window = self.subject.units if self.options.sliding else None
        clock = Clock(hop, math.ceil(self._head_start / hop), window)
        lowering = Lowering(self.probes, clock, self.options, self._weights)
        ports, values, signals = zip(
            *(self._input(clock, i) for i in range(len(self.subject.axes))), strict=True
        )
        results = lowering.run(self.probes, list(signals))
        if lowering.changed_since_version_1:
            self._as_version_1 = self.options.as_version_1
        if lowering.blockers or lowering.substitutions:
            return lowering, None
        self.streamed = [not isinstance(result, LastState) for result in results]
        outputs = [_output(lowering, y) for y in results if not isinstance(y, LastState)]
        if not outputs or None in outputs:
            reason = "does not run along time, so there is nothing to stream"
            remedy = "Return a tensor with a step for each step or frame of the input."
            lowering.blockers.append(Blocker("it", "the model's output", reason, remedy))
            return lowering, None
        outputs = [
            _in_bytes(*y) if y and ("output", index) in self._as_bytes else y
            for index, y in enumerate(outputs)
        ]
        given = [*values, clock.end, clock.seed, *(x for x, _ in lowering.controls.values())]
        program = Program.build(given, [y[0] for y in outputs if y], clock.updates)
        controls = {name: value for name, (_, value) in lowering.controls.items()}
        streaming = StreamingProgram(
            program, hop, self.hop, ports, tuple(y[1] for y in outputs if y), clock.preroll,
            tuple(lowering.limits), controls, _marks(lowering), as_version_1=self._as_version_1,
        )  # fmt: skip
        return lowering, streaming

    def lower(self, hop: int, as_bytes: Container[tuple[str, int]] = ()) -> StreamingProgram:
        """`hop`, in units, must be a multiple of `self.hop`.

        Each ("input", index) or ("output", index) in `as_bytes` moves its 0..1 as 0..255.
        """
        self._as_bytes = as_bytes
        while True:
            lowering, streaming = self._lower(hop)
            if streaming is None:
                raise NotStreamable(lowering.blockers)
            if lowering.clock.head_start <= streaming.preroll * hop:
                return replace(streaming, weights=self._weight_records)
            self._head_start = lowering.clock.head_start

    def _input(self, clock: Clock, index: int) -> tuple[Port, Value, Signal | Complex]:
        example, axis = self.subject.examples[index], self.subject.axes[index]
        shape, time = tuple(example.shape), None
        if axis is not None and (steps := self.subject.steps_per_unit[index]):
            time = Time(clock, axis, Fraction(steps), 0, Length(steps))
            shape = ops.resized(shape, axis, time.steps)
        dtype = held_as(example.dtype)
        if example.is_complex():
            pairs = ops.placeholder("input", input_name(index), (*shape, 2), dtype)
            parts = (reshape(ops.narrow(pairs, len(shape), part, 1), shape) for part in (0, 1))
            port = Port(shape, _complex_of(dtype), axis)
            return port, pairs, Complex(*(Signal(x, time) for x in parts))
        if ("input", index) in self._as_bytes:
            value = ops.placeholder("input", input_name(index), shape, BYTE)
            return Port(shape, BYTE, axis), value, Signal(value.float() * (1 / 255), time)
        value = ops.placeholder("input", input_name(index), shape, dtype)
        return Port(shape, dtype, axis), value, Signal(value, time)


def _complex_of(part: DType) -> DType:
    return np.result_type(part, np.complex64)


def _in_bytes(value: Value, port: Port) -> tuple[Value, Port]:
    scaled = value.float() * 255
    bounded = (scaled > 0).where(scaled, 0).map("min", 255)  # NaN becomes 0
    return cast(bounded.map("round"), BYTE), replace(port, dtype=BYTE)


def _marks(lowering: Lowering) -> dict[str, Mark]:
    marks, counted = {}, set[Value]()
    for name, parts in lowering.marks.items():
        own = set(in_order(part.value for part in parts)) - counted
        counted |= own
        if time := parts[0].time:
            marks[name] = Mark(time.steps, time.delay, multiply_adds(own))
    return marks


def _output(lowering: Lowering, result: Any) -> tuple[Value, Port] | None:
    if not isinstance(result, Signal | Complex):
        return None
    clock = lowering.clock
    parts = [
        axes.settled(part) for part in (result.parts if isinstance(result, Complex) else [result])
    ]
    if clock.window:  # one result for each window, on a new last axis
        length = Length().then(1, clock.hop - clock.window, clock.hop)
        delay = -(-(clock.window - clock.hop) // clock.hop)
        whole = [lowering.whole_window(part).value for part in parts]
        each = Time(clock, whole[0].ndim, Fraction(1, clock.hop), delay, length)
        parts = [Signal(reshape(value, (*value.shape, 1)), each) for value in whole]
    y = (
        parts[0]
        if len(parts) == 1
        else axes.concat([p.regroup(p.ndim, 0, 1) for p in parts], parts[0].ndim)
    )
    if y.time is None or y.time.outer > 1:
        return None
    # A step is released only once it is known to exist, and never before the stream starts.
    y = y.delayed(y.time.least_delay_to_see_end)
    y = y.like(y.value)
    assert y.time is not None
    shape, dtype = y.shape, y.value.dtype
    if len(parts) == 2:
        shape, dtype = shape[:-1], _complex_of(dtype)
    return y.value, Port(shape, dtype, y.time.axis, y.time.delay, y.time.length)
