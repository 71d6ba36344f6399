"""Traces at several lengths, lined up call by call. The axis that grows is time."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hopline.compiler.refusal import NeedsLongerProbes
from hopline.compiler.tracing.calls import Call, Ref, Trace, leaves
from hopline.compiler.tracing.recorder import Recorder
from hopline.compiler.tracing.shapes_only import MOST_STEPS, MOST_UNWRITTEN_VALUES, ShapesOnly
from hopline.compiler.tracing.subject import Subject
from hopline.errors import Blocker, NotStreamable


class ModelFailed(Exception):
    """The model itself raised, for inputs `units` long."""


class StepsChanged(Exception):
    """A new probe showed a call that the others skipped: lowering must start again."""


@dataclass(frozen=True)
class Varying:
    """An argument that differs from length to length."""

    values: dict[int, Any]


@dataclass(frozen=True, eq=False)
class Probed:
    """One tensor, at each length."""

    refs: dict[int, Ref]

    @property
    def first(self) -> Ref:
        return next(iter(self.refs.values()))

    @property
    def growing(self) -> list[int]:
        sizes = zip(*(ref.shape for ref in self.refs.values()), strict=True)
        return [axis for axis, along in enumerate(sizes) if len(set(along)) > 1]

    def sizes(self, axis: int) -> dict[int, int]:
        return {units: ref.shape[axis] for units, ref in self.refs.items()}


@dataclass(eq=False)
class Step:
    """One call, at each length. A pad, slice or copy may be missing where it would do nothing."""

    calls: dict[int, Call]

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def args(self) -> dict[str, Any]:
        """With a Probed for each tensor, and a Varying for what differs."""
        given = {units: call.args for units, call in self.calls.items()}
        return {
            name: _merge({n: args[name] for n, args in given.items()}) for name in self.first.args
        }

    def output(self, index: int = 0) -> Probed:
        return Probed({units: call.outputs[index] for units, call in self.calls.items()})


def _merge(values: dict[int, Any]) -> Any:
    first, *others = values.values()
    if isinstance(first, Ref):
        return Probed(values)
    if isinstance(first, list) and all(len(other) == len(first) for other in others):
        return [_merge({n: items[i] for n, items in values.items()}) for i in range(len(first))]
    same = all(other == first or (other != other and first != first) for other in others)
    return first if same else Varying(values)


def _is_optional(call: Call) -> bool:
    return call.name in ("slice", "pad", "contiguous")


def _same_call(a: Call, b: Call) -> bool:
    if _is_optional(a):
        return a.site.key == b.site.key and a.args.get("dim") == b.args.get("dim")
    return a.name == b.name


@dataclass(eq=False)
class Aligned:
    """Traces of one function."""

    traces: dict[int, Trace] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    def ports(self, side: str) -> list[Probed]:
        columns = zip(*(getattr(trace, side) for trace in self.traces.values()), strict=True)
        return [Probed(dict(zip(self.traces, refs, strict=True))) for refs in columns]

    def add(self, units: int, trace: Trace) -> None:
        if not self.traces:
            self.steps = [Step({units: call}) for call in trace.calls]
        else:
            at = 0
            for call in trace.calls:
                at = self._place(units, call, at) + 1
            if left := [step.first for step in self.steps[at:] if not _is_optional(step.first)]:
                raise _diverged(left[0])
        self.traces[units] = trace

    def _place(self, units: int, call: Call, start: int) -> int:
        for at in range(start, len(self.steps)):
            known = self.steps[at].first
            if _same_call(known, call):
                _share_weights(self.steps[at], call)
                self.steps[at].calls[units] = call
                return at
            if not _is_optional(known):
                break
        if not _is_optional(call):
            raise _diverged(call)
        self.steps.insert(start, Step({units: call}))
        return start


def _diverged(call: Call) -> NotStreamable:
    reason = "runs, or not, depending on the input's length or values"
    remedy = "Write a loop over time with hopline.scan, and a branch with torch.where."
    return NotStreamable([Blocker(call.label, call.site.source, reason, remedy)])


def _share_weights(step: Step, call: Call) -> None:
    """Each run computes its own copy of a derived weight. One is enough."""
    earlier = (leaves(each.args) for each in itertools.islice(step.calls.values(), 2))
    for new, old, *second in zip(leaves(call.args), *earlier, strict=False):
        if not isinstance(old, Ref) or not isinstance(new, Ref):
            continue
        if old.value is not None and new.value is not None and same_values(old.value, new.value):
            new.value = old.value
            # How it was made matters only if it grows, and the first two probes show that.
            if second and second[0].value is old.value:
                new.call = None


def same_values(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and (a.is_set_to(b) or torch.equal(a, b)))


class Probes(Aligned):
    def __init__(
        self,
        subject: Subject,
        has_rule: Container[str],
        substitutions: Mapping[int, Callable[..., Any]],
    ) -> None:
        super().__init__()
        self.subject, self._has_rule, self._substitutions = subject, has_rule, substitutions
        self.quantum = 1  # the model takes only multiples of this length
        self.far: int | None = None  # the length of the one probe that has shapes alone
        self.far_has_masks = False

    @property
    def longest(self) -> int:
        """Of the lengths that the model was really run at."""
        return max(units for units in self.traces if units != self.far)

    def run(
        self, inputs: list[Tensor], real_values: bool, shapes_only: ShapesOnly | None = None
    ) -> tuple[Trace, list[Tensor]]:
        model, paths = self.subject.fresh()
        recorder = Recorder(self._has_rule, paths, self._substitutions, shapes_only)
        with torch.random.fork_rng([]):
            return recorder.record(model, inputs, real_values)

    def probe(self, units: int) -> None:
        if units not in self.traces:
            try:
                trace, _ = self.run(self.subject.signals(units), real_values=False)
            except Exception as error:
                raise ModelFailed(units) from error
            self.add(units, trace)

    def with_far_probes(self, hop: int) -> Iterator[Probes]:
        """These, with one for shapes alone that is as long as the model and the memory allow.

        Python can read the input's length, and no trace shows what it makes of it. Only a longer
        input does. If that probe had to skip attention's masks, a shorter one with them follows.
        Each is valid until the next is asked for.
        """
        longest, period, skips_pairs = self.longest, math.lcm(hop, self.quantum), True
        # A little under the limit, so that padding fits too.
        units = min(MOST_STEPS * 15 // 16, MOST_UNWRITTEN_VALUES // self.subject.values_per_unit)
        while units > 2 * longest + period:
            units -= (units - longest) % period  # so that it rounds as the longest probe does
            shapes_only = ShapesOnly(self.traces[longest].computed_values, skips_pairs)
            try:
                trace, _ = self.run(self.subject.unwritten(units), False, shapes_only)
            except Exception:  # too costly, or past a limit that the model has offline as well
                shapes_only.free()
                units //= 4
                continue
            probes = copy.copy(self)
            probes.traces, probes.far = dict(self.traces), units
            probes.far_has_masks = not shapes_only.has_skipped_pairs
            probes.steps = [Step(dict(step.calls)) for step in self.steps]
            probes.add(units, trace)
            yield probes
            shapes_only.free()
            if probes.far_has_masks:
                return
            units, skips_pairs = units // 4, False

    def probe_more(self, units: int) -> None:
        """As `probe`, from inside a rule."""
        before = len(self.steps)
        try:
            self.probe(units)
        except NotStreamable as error:
            if units < max(self.traces):
                raise
            raise NeedsLongerProbes from error  # the shorter ones took a short cut
        if len(self.steps) != before:
            raise StepsChanged
