"""Finds an input that holds the signal's length, as in `forward(x, lengths)`.

Offline it is the length of the whole signal. A stream does not know that, and its caller would
pass the length of each chunk.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from hopline.compiler import origins
from hopline.compiler.tracing.calls import Ref
from hopline.compiler.tracing.probes import Probes, Step
from hopline.compiler.tracing.subject import Subject
from hopline.errors import Blocker

_BOUNDS = {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "minimum", "maximum", "min", "max", "sign"}
_LEAST_TELLING_LENGTH = 8  # a smaller number may equal the example's length by chance
_REASON = "takes a static input for the signal's length, which a stream does not know"
_REMEDY = (
    "A stream has no padding to mask. Wrap the model so that it takes the signal alone, and passes "
    "torch.full((len(x),), x.shape[-1]) as the length. Pass any other mask as an input in time."
)


def traced_lengths(probes: Probes, steps: list[Step]) -> list[Blocker]:
    """Static tensors of integers, which the trace can follow to the line that uses them."""
    subject, blockers = probes.subject, []
    inputs = list(zip(subject.examples, subject.axes, probes.ports("inputs"), strict=True))
    lengths = {x.shape[axis] for x, axis, _ in inputs if axis is not None}
    for example, axis, port in inputs:
        if (
            axis is None
            and example.numel()
            and not (example.is_floating_point() or example.is_complex())
        ):
            largest = int(example.max())
            is_one_a_row = example.numel() == example.shape[:1].numel()
            is_length = is_one_a_row and largest in lengths and largest >= _LEAST_TELLING_LENGTH
            blockers += _uses(port.first, steps, is_length)[:1]
    return blockers


def _uses(given: Ref, steps: list[Step], is_length: bool) -> list[Blocker]:
    """Where it bounds positions. If the example is the signal's length, wherever it meets time."""
    derived, with_positions, found = {given}, set[Ref](), []  # neither holds any of the signal
    for step in steps:
        call, args = step.first, origins.tensor_args(step)
        data = [x.first for x in args if x.first.from_data]
        if derived.isdisjoint(data) or call.name == "index" or not call.outputs:
            continue
        if derived.issuperset(data):
            derived.update(call.outputs)
            moving = (x for x in args if x.growing and not x.first.from_data)
            if not with_positions.isdisjoint(data) or not all(
                map(origins.repeats_one_step, moving)
            ):
                with_positions.update(call.outputs)
        bounds_positions = call.name in _BOUNDS and call.outputs[0] in with_positions
        if bounds_positions or (is_length and step.output().growing):
            found.append(Blocker(call.label, call.site.source, _REASON, _REMEDY))
    return found


def tried_lengths(subject: Subject) -> list[Blocker]:
    """Python's numbers, and durations, which only running the model shows.

    On a signal twice as long as the example, doubling a length changes the output from about where
    the example ends. Doubling a gain or a pitch changes it from the start.
    """
    blockers, outputs = [], None
    for name, doubled in _with_one_doubled(subject):
        # A model that fails on such an input has no such output to be held to.
        with contextlib.suppress(Exception):
            outputs = outputs or subject.offline(subject.signals(2 * subject.units))
            others = doubled.offline(doubled.signals(2 * subject.units))
            short = subject.offline(subject.signals(subject.units))
            if any(map(_differ_from_the_end_of, short, outputs, others)):
                blockers.append(Blocker("the model", f"its input {name}", _REASON, _REMEDY))
    return blockers


def _with_one_doubled(subject: Subject) -> Iterator[tuple[str, Subject]]:
    if subject.units < _LEAST_TELLING_LENGTH:
        return
    examples = iter(range(len(subject.examples)))
    for place, (name, leaf) in enumerate(zip(subject.names, subject.leaves, strict=True)):
        doubled = copy.copy(subject)
        if type(leaf) in (int, float):
            doubled.leaves = [*subject.leaves[:place], 2 * leaf, *subject.leaves[place + 1 :]]
            yield name, doubled
        elif place in subject.places:
            index = next(examples)
            example = subject.examples[index]
            is_one_a_row = example.numel() == example.shape[:1].numel()
            if subject.axes[index] is None and example.is_floating_point() and is_one_a_row:
                doubled.examples = [2 * x if x is example else x for x in subject.examples]
                yield name, doubled


def _differ_from_the_end_of(short: Tensor, long: Tensor, other: Tensor) -> bool:
    grown = [axis for axis in range(long.ndim) if long.shape[axis] != short.shape[axis]]
    if len(grown) != 1 or long.shape != other.shape:
        return False
    same = torch.isclose(long, other, equal_nan=True).movedim(grown[0], 0)
    differing = (~same).reshape(len(same), -1).any(1).nonzero()
    end = short.shape[grown[0]]
    return bool(len(differing)) and end // 2 <= int(differing[0]) <= end + 1
