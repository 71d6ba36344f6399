"""Finds a static input that holds the signal's length, as in `forward(x, lengths)`.

Offline it is the length of the whole signal. A stream does not know that, and its caller would
pass the length of each chunk.
"""

from __future__ import annotations

from hopline.compiler.origins import tensor_args
from hopline.compiler.tracing.calls import Ref
from hopline.compiler.tracing.probes import Probes, Step
from hopline.errors import Blocker

_BOUNDS = {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "minimum", "maximum", "min", "max", "sign"}
_REMEDY = (
    "A stream has no padding to mask. Wrap the model so that it takes the signal alone, and passes "
    "torch.full((len(x),), x.shape[-1]) as the length. Pass any other mask as an input in time."
)


def length_blockers(probes: Probes, steps: list[Step]) -> list[Blocker]:
    subject = probes.subject
    lengths = {
        x.shape[a] for x, a in zip(subject.examples, subject.axes, strict=True) if a is not None
    }
    blockers = []
    for index, (example, axis) in enumerate(zip(subject.examples, subject.axes, strict=True)):
        if axis is None and example.ndim <= 2 and example.numel() and not example.is_complex():
            is_length = (
                example.numel() == example.shape[:1].numel() and example.max().item() in lengths
            )
            if is_length or not example.is_floating_point():
                blockers += _uses(probes.ports("inputs")[index].first, steps, is_length)[:1]
    return blockers


def _uses(given: Ref, steps: list[Step], is_length: bool) -> list[Blocker]:
    """Where it bounds positions. If the example is the signal's length, wherever it meets time."""
    derived, found = {given}, []  # from this input and from positions, but not from a signal
    for step in steps:
        call = step.first
        data = [x.first for x in tensor_args(step) if x.first.from_data]
        if derived.isdisjoint(data) or call.name == "index" or not call.outputs:
            continue
        is_derived, is_in_time = derived.issuperset(data), bool(step.output().growing)
        if is_in_time and (is_length or (is_derived and call.name in _BOUNDS)):
            reason = "takes a static input for the signal's length, which a stream does not know"
            found.append(Blocker(call.label, call.site.source, reason, _REMEDY))
        if is_derived:
            derived.update(call.outputs)
    return found
