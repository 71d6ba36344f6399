"""Where a tensor comes from, if not from the input: what the probes show of it proves nothing."""

from __future__ import annotations

from collections.abc import Iterator

from hopline.compiler.tracing.calls import Ref, leaves
from hopline.compiler.tracing.probes import Aligned, Probed, Step

_FILLS = {
    *("zeros", "ones", "full", "empty"),
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")),
}
_COUNTING = {"arange", "add", "unsqueeze", "expand", "view", "reshape", "to", "clone", "repeat"}


def maker(probed: Probed) -> Step | None:
    """The call that made it, if every probe made it with the same operation."""
    calls = {units: ref.call for units, ref in probed.refs.items() if ref.call}
    is_one_call = len(calls) == len(probed.refs) and len({c.name for c in calls.values()}) == 1
    return Step(calls) if is_one_call else None


def tensor_args(step: Step) -> list[Probed]:
    return [x for x in leaves(step.args) if isinstance(x, Probed)]


def _growing_ancestry(probed: Probed) -> Iterator[tuple[Probed, Step | None]]:
    """It, and each tensor that it was made from whose size follows the input's length."""
    seen, waiting = set[Ref](), [probed]
    while waiting:
        if (tensor := waiting.pop()).first not in seen:
            seen.add(tensor.first)
            yield tensor, (step := maker(tensor))
            if step and step.first.name not in _FILLS:  # which read only a shape
                waiting += [x for x in tensor_args(step) if x.growing]


def is_flat(probed: Probed, axis: int | None = None) -> bool:
    """Whether every step of every probe is the same. Later steps may still differ."""
    if axis is None:
        if len(probed.growing) != 1:
            return False
        axis = probed.growing[0]
    values = [ref.value for ref in probed.refs.values() if ref.value is not None]
    step = max(values, key=lambda value: value.shape[axis]).narrow(axis, 0, 1)
    return all((value == step).all() for value in values)


def repeats_one_step(probed: Probed) -> bool:
    """Whether it is the same at every step however long the signal is, as `zeros_like(x)` is."""
    if not is_flat(probed):
        return False
    for tensor, step in _growing_ancestry(probed):
        if step is None:
            return False
        name, sources = step.first.name, tensor_args(step)
        if name in _FILLS:
            continue
        if not is_flat(tensor) or name == "slice_scatter":
            return False
        if any(source.growing for source in sources) or name in ("expand", "repeat"):
            continue
        # It is cut from a table, which may be flat only as far as the probes reach.
        if name != "slice" or not is_flat(sources[0], tensor.growing[0]):
            return False
    return True


def counts_steps(probed: Probed) -> bool:
    """Whether it is the position itself, give or take a constant."""
    ancestry = _growing_ancestry(probed)
    return all(step and step.first.name in _COUNTING for _, step in ancestry)


def steps_into_scores(traces: Aligned) -> set[Step]:
    """Those between a projection and attention's scores, where rotary positions are applied."""
    steps, wanted = set(), set[Ref]()
    for step in reversed(traces.steps):
        call = step.first
        if call.name == "matmul" or call.name.startswith("conv"):
            leads_there = call.name == "matmul" and len(step.output().growing) == 2
        else:
            leads_there = not wanted.isdisjoint(call.outputs)
        if leads_there:
            steps.add(step)
            wanted.update(x for x in leaves(call.args) if isinstance(x, Ref))
    return steps
