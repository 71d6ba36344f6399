"""The last turn of a loop over blocks, which is shorter if the signal ends within it.

A stream runs it at the full size. Operations that look across a block must then not see the steps
past the signal's end, so those are set to a value that has no effect.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopline.compiler.operation import Operation
from hopline.compiler.signal import Signal, each_part
from hopline.compiler.tracing.calls import Ref
from hopline.compiler.tracing.probes import ProbedTensor
from hopline.program import ops
from hopline.program.value import Value, constant, reshape

# For each operation that looks across steps, a value that does not change its result.
_NEUTRAL: dict[str, float] = {
    **dict.fromkeys(("sum", "mean", "var", "any", "matmul", "pad"), 0),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), 0),
    **dict.fromkeys(("amax", "max", "argmax", "softmax", "_safe_softmax"), -math.inf),
    **dict.fromkeys(("amin", "min", "argmin"), math.inf),
}


@dataclass(frozen=True)
class ShortTurn:
    """Lowers the calls of a loop's body so that they ignore the steps past the signal's end."""

    missing: dict[Ref, dict[int, Value]]
    """For each tensor that may be short, and each such axis, how many steps this turn lacks."""

    def lowered(
        self, op: Operation, args: dict[str, Any], lower: Callable[[dict[str, Any]], list[Any]]
    ) -> list[Any]:
        """What `lower` gives for these arguments, as if they ended where the signal does."""
        if op.name not in _NEUTRAL:
            return lower(args)
        missing = {name: self._missing_from(op.traced(name)) for name in args}
        fill = (args["value"] or 0) if op.name == "pad" else _NEUTRAL[op.name]
        args = {name: _filled(x, missing[name], fill) for name, x in args.items()}
        if op.name not in ("mean", "var") or not isinstance(x := args["self"], Signal):
            return lower(args)
        dims = args.get("dim")
        over = [axis % x.ndim for axis in ([dims] if isinstance(dims, int) else dims or ())]
        over = over or list(range(x.ndim))
        lacking = {axis: steps for axis, steps in missing["self"].items() if axis in over}
        if not lacking:
            return lower(args)
        full = math.prod(x.shape[axis] for axis in over)
        counts = (x.shape[axis] - lacking.get(axis, constant(0)) for axis in over)
        kept = Signal(math.prod(counts, start=constant(1)))
        correction = 0
        if op.name == "var":  # steps that equal the mean add nothing to it
            given = args.get("correction")
            correction = int(args.get("unbiased", True)) if given is None else given
            args["self"] = _filled(x, lacking, x.reduce("sum", over) / kept.float())
        return [lower(args)[0] * ((full - correction) / (kept.float() - correction))]

    def _missing_from(self, traced: Any) -> dict[int, Value]:
        refs = traced.by_length.values() if isinstance(traced, ProbedTensor) else ()
        return {axis: steps for ref in refs for axis, steps in self.missing.get(ref, {}).items()}


def _filled(tensor: Any, missing: dict[int, Value], fill: float | Signal) -> Any:
    def fill_part(x: Signal) -> Signal:
        if x.value.dtype.kind != "f" and fill:
            return x
        for axis, steps in missing.items():
            size = x.shape[axis]
            is_there = constant(np.arange(size)) + steps < size
            mask = Signal(reshape(is_there, ops.resized((1,) * x.ndim, axis, size)))
            x = mask.where(x, fill)
        return x

    return each_part(fill_part, tensor)
