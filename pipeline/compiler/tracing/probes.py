"""Traces of one model at several lengths, lined up call by call. The axis that grows is time.

Lengths here count units: see `TracedModel`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hopline import progress
from hopline.compiler.refusal import ManyTurns, NeedsLongerProbes
from hopline.compiler.tracing.calls import Call, Ref, Trace, leaves, same_values
from hopline.compiler.tracing.loops.rolling import TimeLoops
from hopline.compiler.tracing.loops.sites import TurnLimit
from hopline.compiler.tracing.shapes_only import ShapesOnly
from hopline.compiler.tracing.spellings import in_one_form
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.compiler.tracing.tracer import Tracer
from hopline.errors import Blocker, NotStreamable

_MOST_DRAWN_VALUES = 2**20  # a larger input is left unwritten
_FLAG_LOCK = threading.RLock()  # or two threads could each restore what the other had set


class ModelFailed(Exception):
    """The model itself raised. The argument is the length of its input."""


class CallsChanged(Exception):
    """A new probe showed a call that the others skipped, so lowering must start again."""


@dataclass(frozen=True)
class Varying:
    """An argument that is no tensor, and differs from length to length."""

    by_length: dict[int, Any]


@dataclass(frozen=True, eq=False)
class ProbedTensor:
    """One tensor of the model, as each probe saw it."""

    by_length: dict[int, Ref]

    @property
    def first(self) -> Ref:
        """Serves for what is the same in all probes, such as the dtype."""
        return next(iter(self.by_length.values()))

    @functools.cached_property
    def growing(self) -> list[int]:
        """The axes whose size follows the input's length."""
        sizes = zip(*(ref.shape for ref in self.by_length.values()), strict=True)
        return [axis for axis, along in enumerate(sizes) if len(set(along)) > 1]

    def sizes(self, axis: int) -> dict[int, int]:
        """The size of one axis, for each length."""
        return {units: ref.shape[axis] for units, ref in self.by_length.items()}


@dataclass(eq=False)
class ProbedCall:
    """One call of the model, as each probe saw it.

    A pad, a slice or a copy may be missing from the probes in which it would have done nothing.
    """

    by_length: dict[int, Call]
    _merged: tuple[int, dict[str, Any]] | None = None  # `args`, and for how many probes

    @property
    def first(self) -> Call:
        """Serves for what is the same in all probes, such as the place in the source."""
        return next(iter(self.by_length.values()))

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def args(self) -> dict[str, Any]:
        """With a ProbedTensor for each tensor, and a Varying for anything else that differs."""
        if self._merged is None or self._merged[0] != len(self.by_length):
            calls = self.by_length.items()
            args = {
                name: _merge({units: call.args[name] for units, call in calls})
                for name in self.first.args
            }
            self._merged = len(self.by_length), args
        return self._merged[1]

    def output(self, index: int = 0) -> ProbedTensor:
        return ProbedTensor({units: call.outputs[index] for units, call in self.by_length.items()})


def _merge(by_length: dict[int, Any]) -> Any:
    """Makes one argument of what each probe passed for it."""
    first, *others = by_length.values()
    if isinstance(first, Ref):
        return ProbedTensor(by_length)
    if isinstance(first, list) and all(len(other) == len(first) for other in others):
        return [
            _merge({units: items[index] for units, items in by_length.items()})
            for index in range(len(first))
        ]
    if all(other == first or (_is_nan(other) and _is_nan(first)) for other in others):
        return first
    return Varying(by_length)


def _is_nan(number: Any) -> bool:
    return bool(number != number)


def _is_optional(call: Call) -> bool:
    """Models and torch itself leave these out at lengths where they would change nothing."""
    return call.name in ("slice", "pad", "contiguous")


def _same_call(a: Call, b: Call) -> bool:
    if _is_optional(a):  # its name alone could match a neighbour that the other probe left out
        return a.site.key == b.site.key and a.args.get("dim") == b.args.get("dim")
    return a.name == b.name


@dataclass(eq=False)
class AlignedTraces:
    """Traces of one function at several lengths, with the calls that correspond put together."""

    traces: dict[int, Trace] = field(default_factory=dict)
    calls: list[ProbedCall] = field(default_factory=list)

    def ports(self, side: str) -> list[ProbedTensor]:
        """`side` is "inputs" or "outputs"."""
        columns = zip(*(getattr(trace, side) for trace in self.traces.values()), strict=True)
        return [ProbedTensor(dict(zip(self.traces, refs, strict=True))) for refs in columns]

    def add(self, units: int, trace: Trace) -> None:
        """Refuses a trace that makes other calls than the earlier ones did."""
        if not self.traces:
            self.calls = [ProbedCall({units: call}) for call in trace.calls]
        else:
            position = 0
            for call in trace.calls:
                position = self._place(units, call, position) + 1
            for unmatched in self.calls[position:]:
                if not _is_optional(unmatched.first):
                    raise _diverged(unmatched.first)
        self.traces[units] = trace

    def _place(self, units: int, call: Call, start: int) -> int:
        """Files the call with its match, looking from `start` on. Returns where that is."""
        for position in range(start, len(self.calls)):
            known = self.calls[position]
            if _same_call(known.first, call):
                _share_weights(known, call)
                known.by_length[units] = call
                return position
            if not _is_optional(known.first):
                break
        if not _is_optional(call):
            raise _diverged(call)
        self.calls.insert(start, ProbedCall({units: call}))
        return start


def _diverged(call: Call) -> NotStreamable:
    reason = "runs, or not, depending on the input's length or values"
    remedy = "Branch with torch.where. In a loop over time, read a fixed number of steps a turn."
    return NotStreamable([Blocker(call.label, call.site.source, reason, remedy)])


def _share_weights(known: ProbedCall, call: Call) -> None:
    """Saves memory: each probe computes its own copy of a derived weight, and one is enough."""
    first_two = (leaves(each.args) for each in itertools.islice(known.by_length.values(), 2))
    # `second` is empty while only one probe has made the call.
    for new, old, *second in zip(leaves(call.args), *first_two, strict=False):
        if not isinstance(old, Ref) or not isinstance(new, Ref):
            continue
        if old.value is not None and new.value is not None and same_values(old.value, new.value):
            new.value = old.value
            # How it was made matters only if it grows, and the first two probes show that.
            if second and second[0].value is old.value:
                new.call = None


@contextlib.contextmanager
def _saying_compiling() -> Iterator[None]:
    """As `torch.export` does. Models then leave out their shortcuts and checks that read values."""
    with _FLAG_LOCK:
        before = torch.compiler.is_compiling()
        vars(torch.compiler)["_is_compiling_flag"] = True
        try:
            yield
        finally:
            vars(torch.compiler)["_is_compiling_flag"] = before


class Probes(AlignedTraces):
    """The aligned traces of the whole model, and the means to take more of them."""

    def __init__(
        self,
        model: TracedModel,
        has_rule: Container[str],
        substitutions: Mapping[int, Callable[..., Any]],
    ) -> None:
        super().__init__()
        self.model = model
        self._has_rule = has_rule
        self._substitutions = substitutions
        self.quantum = 1
        """The model takes only multiples of this length."""
        self.far: int | None = None
        """The length of the far probe, if there is one: see far_probes.py."""
        self.far_has_masks = False
        self.longest_at_first = 0
        """The longest length before any rule asked for more."""
        self.fails_from = math.inf
        """The least length that a search has found too long for the model."""
        self.attention_reach = 0
        """The length from which on all attention has left the start of the signal behind."""
        self.feedback_hops = 0
        """For a model that feeds blocks back, the hops after which its longest cache is full."""
        self.loops = TimeLoops(model.axes)

    @property
    def longest(self) -> int:
        """The longest length but for the far probe's."""
        return max(units for units in self.traces if units != self.far)

    def run(
        self,
        inputs: list[Tensor],
        real_values: bool,
        shapes_only: ShapesOnly | None = None,
        also_substituted: Mapping[int, Callable[..., Any]] | None = None,
        turn_limit: TurnLimit | None = None,
    ) -> tuple[Trace, list[Tensor]]:
        """Traces the model once, with the substitutions in place. Also gives its outputs."""
        function, module_paths = self.model.fresh()
        substitutions = {**self._substitutions, **(also_substituted or {})}
        tracer = Tracer(self._has_rule, module_paths, substitutions, shapes_only, turn_limit)
        saying = _saying_compiling() if self.model.says_compiling else contextlib.nullcontext()
        with progress.deferring_interrupts(), torch.random.fork_rng([]), saying:
            return tracer.record(function, inputs, real_values)

    def trace(self, units: int, turn_limit: TurnLimit | None = None) -> Trace:
        """Costly operations are skipped, so that only their shapes are right.

        If the model then reads values in Python, or fails, it is traced again with all of them.
        """
        shapes_only = ShapesOnly(self.model.derived_weights)
        is_large = units * self.model.values_per_unit > _MOST_DRAWN_VALUES
        if is_large and all(x.is_floating_point() for x in self.model.examples):
            inputs, shapes_only.has_skipped = self.model.unwritten(units), True
        else:
            inputs = self.model.signals(units)
        try:
            trace, _ = self.run(inputs, False, shapes_only, turn_limit=turn_limit)
            if not shapes_only.has_skipped or all(call.outputs for call in trace.calls):
                return trace
        except Exception as error:
            if isinstance(error, ManyTurns) or not shapes_only.has_skipped:
                raise
        return self.run(self.model.signals(units), False, turn_limit=turn_limit)[0]

    def probe(
        self,
        units: int,
        turn_limit: TurnLimit | None = None,
        taken: Trace | Exception | None = None,
    ) -> None:
        """`taken` is what came of tracing at this length, if that was done already."""
        if units in self.traces:
            return
        progress.report(f"tracing {units} steps")
        if isinstance(taken, Exception):
            raise ModelFailed(units) from taken
        try:
            trace = taken or self.trace(units, turn_limit)
        except ManyTurns:
            raise
        except Exception as error:
            raise ModelFailed(units) from error
        rolled = self.loops.rolled(units, trace)
        if len(rolled) > 1:  # it has shown a loop, so the earlier traces have changed too
            self.traces = {}
        for length, each in rolled.items():
            self.add(length, each)

    def add(self, units: int, trace: Trace) -> None:
        super().add(units, replace(trace, calls=in_one_form(trace.calls)))

    def copy(self) -> Probes:
        """To which a trace can be added without changing these."""
        probes = copy.copy(self)
        probes.traces = dict(self.traces)
        probes.calls = [ProbedCall(dict(call.by_length)) for call in self.calls]
        return probes

    @property
    def total_stride(self) -> int:
        """The product of the strides along the deepest path, on whichever axes they lie."""
        strides: dict[Ref, int] = {}
        for call in next(iter(self.traces.values())).calls:
            before = (strides.get(x, 1) for x in leaves(call.args) if isinstance(x, Ref))
            is_transposed = "transpose" in call.name or call.args.get("transposed")
            own = None if is_transposed else call.args.get("stride", call.args.get("step"))
            stride = math.lcm(*before) * math.lcm(*(x for x in leaves(own) if type(x) is int and x))
            strides.update(dict.fromkeys(call.outputs, stride))
        return math.lcm(*strides.values())

    def probe_more(self, units: int) -> None:
        """As `probe`, for a rule to call. It raises if lowering has to start again."""
        known_calls = len(self.calls)
        try:
            self.probe(units)
        except NotStreamable as error:
            if units < max(self.traces):
                raise
            # The model may have a branch for short inputs, which the earlier probes all took.
            raise NeedsLongerProbes from error
        if len(self.calls) != known_calls:
            raise CallsChanged
