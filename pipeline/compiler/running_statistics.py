"""With `running_stats`, a statistic of the whole signal becomes that of the signal so far.

The running form has a step for each step of the signal. Where the model keeps the axis of time, it
simply gets that longer tensor. Where it drops the axis and puts it back later, its own code could
not take one. It then gets the final value, in the shape that it expects, and the running form
travels beside that through each call, until it meets the signal again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hopline.compiler import last_step, origins
from hopline.compiler.clock import Time
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal, Substitution
from hopline.compiler.rules import pointwise
from hopline.compiler.tracing.probes import ProbedCall, ProbedTensor, Varying
from hopline.compiler.tracing.spellings.sources import RESHAPES

_NOTE = "now uses the signal so far, not the whole of it"
_REMEDY = (
    "Pass running_stats=True to use the signal so far instead (the error is measured), "
    "or use a norm over each frame."
)
_KINDS = {"mean": "mean", "var": "var", "amax": "max", "max": "max", "amin": "min", "min": "min"}

_running_forms: Any = WeakIdKeyDictionary()  # by the final value. Time is a new first axis


def replace(op: Operation, time: Time, over: list[int], keepdim: bool) -> NoReturn:
    """For a reduction over these axes, time among them. Raises a substitution or a refusal."""
    probes, x = op.lowering.probes, op.traced("self")
    followers = origins.followers(probes, op.output)
    divisions = _divisions_by_count(op, over, followers)
    kind = "mean" if divisions else _KINDS.get(op.name)
    has_indices = len(op.call.first.outputs) > 1
    uses_indices = has_indices and origins.is_read(probes, op.call.output(1))

    steps = {units: size // time.outer for units, size in x.sizes(time.axis).items()}
    rejoins = any(call.output().growing for call in followers)
    can_travel = rejoins and all(_can_pass(call, steps) for call in followers)
    fits_in_place = time.outer == 1 and (keepdim or len(over) == len(x.first.shape))
    if can_travel and any(call.name in RESHAPES for call in followers):
        fits_in_place = False
    if not kind or uses_indices or not (fits_in_place or can_travel or last_step.leads_to_head(op)):
        raise Refusal("needs the whole signal", WINDOWED)
    if not op.options.running_stats:
        raise Refusal("takes a statistic of the whole signal", _REMEDY)

    def statistic(signal: Tensor, *_: Any) -> Any:
        if fits_in_place:
            result = _so_far(kind, signal, over, time.axis)
        else:
            result = _final_value(kind, signal, over, time, keepdim)
        return (result, torch.zeros((), dtype=torch.int64)) if has_indices else result

    later = {call: _passing(call) for call in followers if can_travel and not fits_in_place}
    later |= dict.fromkeys(divisions, lambda mean, *_: mean)
    for call, replacement in later.items():
        substitution = Substitution(replacement, _NOTE)
        op.lowering.substitutions[call.first.site.key] = (substitution, op.call.first)
    raise Substitution(statistic, _NOTE)


def _divisions_by_count(
    op: Operation, over: list[int], followers: list[ProbedCall]
) -> list[ProbedCall]:
    """The calls that make a mean of this sum. None of them, unless that is its only use."""
    total = op.output.first
    uses = [call for call in followers if total in (x.first for x in origins.tensor_args(call))]
    shapes = {units: ref.shape for units, ref in op.traced("self").by_length.items()}
    counts = {units: math.prod(shape[axis] for axis in over) for units, shape in shapes.items()}

    def divides_by_count(call: ProbedCall) -> bool:
        if call.name != "div" or call.output().first.shape != total.shape:
            return False
        divisor = call.args["other"]
        if isinstance(divisor, ProbedTensor) and not divisor.first.from_data:
            by_length = divisor.by_length.items()
            return all(bool((ref.value == counts[units]).all()) for units, ref in by_length)  # type: ignore[union-attr]
        return isinstance(divisor, Varying) and divisor.by_length == counts

    return uses if op.name == "sum" and all(map(divides_by_count, uses)) else []


def _so_far(kind: str, x: Tensor, over: list[int], time_axis: int) -> Tensor:
    """It keeps all the axes, and has a step for each step of `x`."""
    others = [axis for axis in over if axis != time_axis]

    def count() -> Tensor:
        steps = torch.arange(1, x.shape[time_axis] + 1).float()
        return steps.reshape(-1, *[1] * (x.ndim - 1 - time_axis))

    def mean(y: Tensor) -> Tensor:
        return (y.mean(others, keepdim=True) if others else y).cumsum(time_axis) / count()

    if kind == "mean":
        return mean(x)
    if kind == "var":  # the mean is trusted more as steps arrive, so the first is not 0 / 0
        shrunk = mean(x).square() * (1 - 1 / count())
        return (mean(x * x) - shrunk).clamp(min=1e-12)
    sign = 1 if kind == "max" else -1
    x = x * sign
    return (x.amax(others, keepdim=True) if others else x).cummax(time_axis).values * sign


def _final_value(kind: str, x: Tensor, over: list[int], time: Time, keepdim: bool) -> Tensor:
    kept = [1 if axis in over else size for axis, size in enumerate(x.shape)]
    shape = [size for axis, size in enumerate(kept) if keepdim or axis not in over]
    # The axis may hold several signals end to end, as in `x.view(batch, -1)`.
    apart = x.unflatten(time.axis, (time.outer, -1))
    reduced = [time.axis, *(axis + (axis >= time.axis) for axis in over)]
    running = _so_far(kind, apart, reduced, time.axis + 1).movedim(time.axis + 1, 0)
    running = running.reshape(len(running), *shape)
    final = running[-1]
    _running_forms[final] = running
    return final


def _can_pass(call: ProbedCall, steps: dict[int, int]) -> bool:
    """Whether `_passing` can take the running form through this call."""
    is_pointwise = pointwise.is_pointwise(call.name)
    result = call.output()
    if result.growing:
        fits = len(result.growing) == 1 and result.sizes(result.growing[0]) == steps
        return fits and (is_pointwise or call.name == "expand")
    is_layer = call.name == "matmul" and not call.args["other"].first.from_data
    return is_pointwise or is_layer or call.name in RESHAPES


def _passing(call: ProbedCall) -> Callable[..., Tensor]:
    """Stands in for a call that reads a statistic, or what was made from one."""
    name, operator, names = call.name, call.first.operator, list(call.first.args)
    rank, growing = len(call.output().first.shape), call.output().growing

    def running(x: Any) -> Any:
        if not isinstance(x, Tensor) or x not in _running_forms:
            return x
        form = _running_forms[x]
        if name in (*RESHAPES, "matmul"):
            return form
        form = form.reshape(len(form), *[1] * (rank - x.ndim), *x.shape)
        return form.transpose(0, growing[0] + 1).squeeze(0) if growing else form

    def run(args: Any) -> Tensor:
        return operator(**dict(zip(names, args, strict=True)))  # type: ignore[no-any-return]

    def replacement(*args: Any) -> Tensor:
        forms = [running(x) for x in args]
        if growing or all(form is x for form, x in zip(forms, args, strict=True)):
            return run(forms)
        final = run(args)
        is_reshape = name in RESHAPES
        form = forms[0].reshape(len(forms[0]), *final.shape) if is_reshape else run(forms)
        _running_forms[final] = form
        return final

    return replacement
