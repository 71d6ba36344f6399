"""Random numbers, which become seeded noise"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal, Substitution, draws_in_a_loop
from hopline.compiler.rules.registry import COMPLEX_RULES, rule
from hopline.compiler.signal import Signal, numbered
from hopline.compiler.tracing import seeded_noise
from hopline.primitives import polar_noise
from hopline.program import ops
from hopline.program.value import constant, reshape

_DRAWS = (
    *(f"{name}{like}" for name in ("randn", "rand", "randint") for like in ("", "_like")),
    "normal",
)


@rule(*_DRAWS, varying=True)
@rule(*_DRAWS, varying=True, table=COMPLEX_RULES)
def draw(op: Operation, _: Any) -> Signal:
    """torch's generator fills a tensor in the order of its memory, so its values at one step
    depend on the signal's length. Seeded noise takes its place, and depends only on the position.
    """
    name, call, growing = op.name, op.call.first, op.output.growing
    if len(growing) > 1:
        raise Refusal("pairs every step with every other", WINDOWED)
    if op.call not in op.lowering.probes.calls:
        raise draws_in_a_loop()
    time_axis, dtype = next(iter(growing), None), op.output.first.dtype

    def replacement(*values: Any) -> Tensor:
        args = dict(zip(call.args, values, strict=True))

        def noise(is_uniform: bool) -> Tensor:
            return seeded_noise.draw(_shape(args), is_uniform, time_axis, call.site.module)

        if name.startswith("randint"):
            low = args.get("low", 0)
            return (noise(True).double() * (args["high"] - low) + low).floor().to(dtype)  # type: ignore[no-any-return]
        is_uniform = name in ("rand", "rand_like")
        drawn = noise(is_uniform)
        if dtype.is_complex:  # each part has half of the variance
            drawn = torch.complex(drawn, noise(is_uniform)) * (1 if is_uniform else math.sqrt(0.5))
        drawn = drawn.to(dtype)
        return drawn * args["std"] + args["mean"] if name == "normal" else drawn

    raise Substitution(replacement, "now draws seeded noise, which is the same for any chunking")


def _shape(args: dict[str, Any]) -> list[int]:
    """Of the result: given as a size, or by the tensors among the arguments."""
    shapes = [x.shape for x in args.values() if isinstance(x, Tensor)]
    return list(args["size"] if "size" in args else np.broadcast_shapes(*shapes))


@rule("seeded_noise", varying=True)
def noise_by_position(
    op: Operation, size: Any, is_uniform: bool, time_axis: int | None, seed: int
) -> Signal:
    time, frame, positions = None, op.shape, constant(0)
    if time_axis is not None:
        time, frame = op.lowering.times.of(op.output), ops.resized(frame, time_axis, 1)
        along_time = ops.resized((1,) * len(frame), time_axis, time.steps)
        positions = reshape(time.positions(), along_time)
    radius, angle = polar_noise(positions, numbered(frame), op.clock.seed + seed)
    return Signal(angle * seeded_noise.PER_TURN if is_uniform else radius * angle.map("cos"), time)
