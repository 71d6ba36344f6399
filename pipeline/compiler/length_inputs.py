"""Finds an input that holds the signal's length, as in `forward(x, lengths)`.

Offline it is the length of the whole signal. A stream does not know that, and its caller would
pass the length of each chunk. So it cannot stay an input, and the model must be given the true one.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from hopline.compiler import origins
from hopline.compiler.tracing import implied
from hopline.compiler.tracing.calls import Ref
from hopline.compiler.tracing.probes import ProbedCall, Probes
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.errors import Blocker

_BOUNDS = {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "minimum", "maximum", "min", "max", "sign"}
_LEAST_TELLING_LENGTH = 8  # a smaller number may equal the example's length by chance
_REASON = "takes a static input for the signal's length, which a stream does not know"
_REMEDY = (
    "A stream has no padding to mask. In the example, give every row the signal's whole length in "
    "steps, or wrap the model so that it takes the signal alone. Pass any other mask as an input "
    "in time."
)


def with_whole_signals(model: TracedModel) -> Iterator[TracedModel]:
    """The model again, with the inputs that say "no padding" in the example taken for just that.

    A speaker's number or a gain of 1 may look the same by chance. So these are only for a model
    that does not stream as it is, and the likeliest come first: those that equal a length.
    """
    tensors = dict(zip(model.places, model.examples, strict=True))
    found: dict[int, implied.Implied] = {}
    for signal, example, axis in zip(model.places, model.examples, model.axes, strict=True):
        if axis is None or signal in found or example.shape[axis] < 2:
            continue
        for place, leaf in enumerate(model.leaves):
            each = implied.candidate(tensors.get(place, leaf), signal, example, axis)
            is_followed = place == signal or any(place == other.signal for other in found.values())
            if each and not is_followed:
                found.setdefault(place, each)
    counts = {place: each for place, each in found.items() if each.kind == "count"}
    if counts:
        yield model.implying(counts)
    if len(found) > len(counts):
        yield model.implying(found)


def traced_lengths(probes: Probes, calls: list[ProbedCall]) -> list[Blocker]:
    """Finds lengths among the static tensors of integers, by following them through the trace."""
    model = probes.model
    inputs = list(zip(model.examples, model.axes, probes.ports("inputs"), strict=True))
    lengths = {example.shape[axis] for example, axis, _ in inputs if axis is not None}
    blockers = []
    for example, axis, port in inputs:
        is_integer = not example.is_floating_point() and not example.is_complex()
        if axis is not None or not is_integer or not example.numel():
            continue
        largest = int(example.max())
        equals_length = largest in lengths and largest >= _LEAST_TELLING_LENGTH
        if use := _use_as_length(
            port.first, calls, equals_length and implied.has_one_value_a_row(example)
        ):
            blockers.append(Blocker(use.first.label, use.first.site.source, _REASON, _REMEDY))
    return blockers


def _use_as_length(given: Ref, calls: list[ProbedCall], equals_length: bool) -> ProbedCall | None:
    """The first call that compares the input with positions, as `arange(n) < lengths` does.

    If its example equals the signal's length, it is enough that it meets a tensor that grows.
    """
    derived = {given}  # made from it, and from nothing of the signal
    with_positions: set[Ref] = set()  # those of them that positions went into as well
    for call in calls:
        args, outputs = origins.tensor_args(call), call.first.outputs
        data = [x.first for x in args if x.first.from_data]
        if derived.isdisjoint(data) or call.name == "index" or not outputs:
            continue
        if derived.issuperset(data):
            derived.update(outputs)
            growing = (x for x in args if x.growing and not x.first.from_data)
            had_positions = not with_positions.isdisjoint(data)
            if had_positions or not all(map(origins.repeats_one_step, growing)):
                with_positions.update(outputs)
        bounds_positions = call.name in _BOUNDS and outputs[0] in with_positions
        if bounds_positions or (equals_length and call.output().growing):
            return call
    return None


def tried_lengths(model: TracedModel) -> list[Blocker]:
    """Finds lengths among Python numbers and durations, which only running the model shows.

    On a signal twice as long as the example, doubling a length changes the output from about where
    the example ends. Doubling a gain or a pitch changes it from the start.
    """
    blockers, outputs = [], None
    for name, doubled in _with_one_doubled(model):
        # A model that fails on such an input has no such output to be held to.
        with contextlib.suppress(Exception):
            outputs = outputs or model.offline(model.signals(2 * model.units))
            others = doubled.offline(doubled.signals(2 * model.units))
            short = model.offline(model.signals(model.units))
            if any(map(_differ_from_the_end_of, short, outputs, others)):
                blockers.append(Blocker("the model", f"its input {name}", _REASON, _REMEDY))
    return blockers


def _with_one_doubled(model: TracedModel) -> Iterator[tuple[str, TracedModel]]:
    """For each input that could be a length, its name and the model with that input doubled."""
    if model.units < _LEAST_TELLING_LENGTH:
        return
    for place, (name, leaf) in enumerate(zip(model.names, model.leaves, strict=True)):
        doubled = copy.copy(model)
        if type(leaf) in (int, float):
            doubled.leaves = [*model.leaves[:place], 2 * leaf, *model.leaves[place + 1 :]]
            yield name, doubled
        elif place in model.places:
            index = model.places.index(place)
            example = model.examples[index]
            if (
                model.axes[index] is None
                and example.is_floating_point()
                and implied.has_one_value_a_row(example)
            ):
                doubled.examples = [2 * x if x is example else x for x in model.examples]
                yield name, doubled


def _differ_from_the_end_of(short: Tensor, long: Tensor, other: Tensor) -> bool:
    """Whether `long` and `other` first differ at about the step where `short` ends."""
    grown = [axis for axis in range(long.ndim) if long.shape[axis] != short.shape[axis]]
    if len(grown) != 1 or long.shape != other.shape:
        return False
    same = torch.isclose(long, other, equal_nan=True).movedim(grown[0], 0)
    differing = (~same).reshape(len(same), -1).any(1).nonzero()
    end = short.shape[grown[0]]
    return bool(len(differing)) and end // 2 <= int(differing[0]) <= end + 1
