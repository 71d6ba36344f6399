"""Follows a tensor that does not come from the input back to how it was made.

Its values in the probes are no proof of what it holds later: `arange(n) < 5000` is all true in
every short probe.
"""

from __future__ import annotations

from collections.abc import Iterator

from hopline.compiler.tracing.calls import Ref, leaves
from hopline.compiler.tracing.probes import AlignedTraces, ProbedCall, ProbedTensor

_FILLS = {
    *("zeros", "ones", "full", "empty"),
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")),
}
_COUNTING = {"arange", "add", "unsqueeze", "expand", "view", "reshape", "to", "clone", "repeat"}


def maker(tensor: ProbedTensor) -> ProbedCall | None:
    """The call that made it, if every probe made it with the same operation."""
    calls = {units: ref.call for units, ref in tensor.by_length.items() if ref.call}
    if len(calls) < len(tensor.by_length) or len({call.name for call in calls.values()}) > 1:
        return None
    return ProbedCall(calls)


def tensor_args(call: ProbedCall) -> list[ProbedTensor]:
    return [x for x in leaves(call.args) if isinstance(x, ProbedTensor)]


def _growing_ancestors(start: ProbedTensor) -> Iterator[tuple[ProbedTensor, ProbedCall | None]]:
    """The tensor and all that it was made from that grow with the input, each with its maker."""
    seen: set[Ref] = set()
    waiting = [start]
    while waiting:
        tensor = waiting.pop()
        if tensor.first in seen:
            continue
        seen.add(tensor.first)
        call = maker(tensor)
        yield tensor, call
        if call and call.name not in _FILLS:  # those read only a shape
            waiting += [x for x in tensor_args(call) if x.growing]


def is_flat(tensor: ProbedTensor, axis: int | None = None) -> bool:
    """Whether every step of every probe is the same. Later steps may still differ."""
    if axis is None:
        if len(tensor.growing) != 1:
            return False
        axis = tensor.growing[0]
    values = [ref.value for ref in tensor.by_length.values() if ref.value is not None]
    step = max(values, key=lambda value: value.shape[axis]).narrow(axis, 0, 1)
    return all((value == step).all() for value in values)


def repeats_one_step(tensor: ProbedTensor) -> bool:
    """Whether it is the same at every step however long the signal is, as `zeros_like(x)` is."""
    return is_flat(tensor) and all(_stays_flat(*each) for each in _growing_ancestors(tensor))


def _stays_flat(tensor: ProbedTensor, call: ProbedCall | None) -> bool:
    """Whether the call gives a flat tensor at any length, if its growing arguments are flat."""
    if call is None:
        return False
    if call.name in _FILLS:
        return True
    if not is_flat(tensor) or call.name == "slice_scatter":
        return False
    sources = tensor_args(call)
    if any(source.growing for source in sources) or call.name in ("expand", "repeat"):
        return True
    # It is cut from a table, which may be flat only as far as the probes reach.
    return call.name == "slice" and is_flat(sources[0], tensor.growing[0])


def counts_steps(tensor: ProbedTensor) -> bool:
    """Whether it is the position itself, give or take a constant."""
    return all(call and call.name in _COUNTING for _, call in _growing_ancestors(tensor))


def calls_before_scores(traces: AlignedTraces) -> set[ProbedCall]:
    """The calls between a projection and attention's scores, where rotary positions are applied."""
    found = set()
    wanted: set[Ref] = set()
    for call in reversed(traces.calls):
        if call.name == "matmul":
            leads_to_scores = len(call.output().growing) == 2  # any other is a projection
        elif call.name.startswith("conv"):
            leads_to_scores = False
        else:
            leads_to_scores = not wanted.isdisjoint(call.first.outputs)
        if leads_to_scores:
            found.add(call)
            wanted.update(x for x in leaves(call.first.args) if isinstance(x, Ref))
    return found


def followers(traces: AlignedTraces, tensor: ProbedTensor) -> list[ProbedCall]:
    """The calls that read a tensor, or what is made from it, up to the first whose results grow."""
    reached, found = set(tensor.by_length.values()), []
    for call in traces.calls:
        if call.first.outputs and _reads(call, reached):
            found.append(call)
            if not call.output().growing:
                reached.update(ref for each in call.by_length.values() for ref in each.outputs)
    return found


def is_read(traces: AlignedTraces, tensor: ProbedTensor) -> bool:
    """Whether a call takes it, or the model returns it."""
    refs = set(tensor.by_length.values())
    is_returned = any(output.first in refs for output in traces.ports("outputs"))
    return is_returned or any(_reads(call, refs) for call in traces.calls)


def _reads(call: ProbedCall, refs: set[Ref]) -> bool:
    return any(isinstance(x, Ref) and x in refs for x in leaves(call.first.args))
