"""An operation without a rule: if it treats each frame apart, torch can run it hop by hop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.dtypes import held_as
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import Refusal, left_torch
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.calls import DATA_SHAPE, leaves, map_leaves
from hopline.program import ops
from hopline.program.operations import Torch
from hopline.program.value import Value, make

_TRIED_FRAMES = 7


@dataclass(frozen=True, eq=False)
class TorchCall:
    """One output of an operator. In `args`, the class `Signal` stands for each tensor."""

    operator: str
    args: dict[str, Any]
    index: int

    def __call__(self, *tensors: Tensor) -> Tensor:
        library, name, overload = self.operator.split(".")
        operator = getattr(getattr(getattr(torch.ops, library), name), overload)
        rest = iter(tensors)
        result = operator(**map_leaves(lambda x: next(rest) if x is Signal else x, self.args))
        output: Tensor = list(leaves(result))[self.index]
        return output


def _sample(value: Value, axis: int | None, steps: int) -> Tensor:
    if value.is_constant and axis is None:
        return torch.tensor(np.array(value.array))
    shape = value.shape if axis is None else ops.resized(value.shape, axis, steps)
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    sample = uniform if value.dtype.kind == "f" else uniform.round()
    return sample.to(getattr(torch, value.dtype.name))


def _is_per_frame(call: TorchCall, signals: list[Signal], axis: int) -> bool:
    """Tries it on a few random frames, all at once and then one by one."""
    samples = [_sample(x.value, x.axis, _TRIED_FRAMES) for x in signals]

    def frame(step: int) -> list[Tensor]:
        return [
            sample if x.axis is None else sample.narrow(x.axis, step, 1)
            for x, sample in zip(signals, samples, strict=True)
        ]

    try:
        whole = call(*samples)
        apart = torch.cat([call(*frame(step)) for step in range(_TRIED_FRAMES)], axis)
        return whole.shape == apart.shape and torch.allclose(
            whole, apart, rtol=1e-4, atol=1e-6, equal_nan=True
        )
    except (RuntimeError, IndexError):
        return False


def through_torch(op: Operation, args: dict[str, Any]) -> list[Signal]:
    """It also refuses the calls that no rule could stream, each with its own reason."""
    call = op.call.first
    if call.name == DATA_SHAPE:
        raise Refusal("gives a shape that depends on the data", "Use torch.where.")
    if not call.outputs:
        raise left_torch()
    if torch.Tag.nondeterministic_seeded in call.operator.tags:
        raise Refusal(
            "draws random numbers, which no two runs share",
            "Use hopline.noise. For dropout, call .eval() on the model.",
        )
    signals = [x for x in leaves(args) if isinstance(x, Signal)]
    latest = max((x.time.delay for x in signals if x.time), default=0)
    signals = [x.delayed(latest) for x in signals]
    lead = next((x for x in signals if x.time), signals[0])
    template = map_leaves(lambda x: Signal if isinstance(x, Signal) else x, args)
    results = []
    for index, ref in enumerate(call.outputs):
        run = TorchCall(str(call.operator), template, index)
        shape, axis = ref.shape, 0
        if lead.time:
            growing = op.call.output(index).growing
            if len(growing) != 1 or not _is_per_frame(run, signals, axis := growing[0]):
                raise Refusal("has no streaming rule, and does not treat each frame apart")
            shape = ops.resized(shape, axis, lead.shape[lead.time.axis])
        on_torch = Torch(call.name, run, shape, held_as(ref.dtype))
        results.append(lead.like(make(on_torch, *(x.value for x in signals)), axis))
    return results
