"""Times contenders side by side, so that changes in the machine's speed affect all alike."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.errors import RunError
from hopline.plan.plan import Plan
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array

Contender = Callable[[Array], Array]
Item = TypeVar("Item")


def stepping(streaming: StreamingProgram, backend: str | Executor) -> Contender:
    """The bare step of a Program, with no queue around it."""
    executor = choice.start(backend, streaming.program) if isinstance(backend, str) else backend
    for name, value in streaming.steady_inputs.items():
        executor.inputs[name][:] = value
    given, result = executor.inputs["input0"][0], executor.outputs[0][0]

    def step(hop: Array) -> Array:
        given[...] = hop
        executor.step()
        return result  # type: ignore[no-any-return]

    return step


def heaviest_step(plan: Plan) -> StreamingProgram:
    steps = (region.lowered(plan.hop) for region in plan.regions)
    return max(steps, key=lambda step: step.program.multiply_adds)


def require_agreement(
    contenders: Mapping[str, Contender], hops: Array, tolerance: float = 1e-4, settling: int = 0
) -> float:
    """Returns the largest difference from the first contender, as a share of its peak."""
    first, *others = (
        np.stack([step(hop).ravel().astype(float) for hop in hops])[settling:]
        for step in contenders.values()
    )
    errors = [float(abs(other - first).max() / abs(first).max()) for other in others]
    for name, error in zip(list(contenders)[1:], errors, strict=True):
        if not error <= tolerance:
            raise RunError(
                f"{name} differs from the others by {error:.1g}, so its time means nothing."
            )
    return max(errors)


def timed(step: Callable[[Item], object], hops: Iterable[Item], period: float = 0) -> Array:
    """Microseconds for each call. With a `period`, each waits that out, so that caches go cold."""
    times = []
    for hop in hops:
        began = time.perf_counter()
        step(hop)
        times.append(time.perf_counter() - began)
        if period:
            time.sleep(max(period - times[-1], 0))
    return np.array([1e6 * seconds for seconds in times])


def median_seconds(call: Callable[[], object], count: int) -> float:
    return float(np.median(timeit.repeat(call, number=1, repeat=count)))


def race(
    contenders: Mapping[str, Contender], hops: Array, rounds: int, period: float = 0
) -> dict[str, Array]:
    """Microseconds for each call. In a round, each contender takes all of `hops` in turn."""
    times: dict[str, list[Array]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, step in contenders.items():
            times[name].append(timed(step, hops, period))
    return {name: np.concatenate(each) for name, each in times.items()}


def cycled(hops: Array, count: int) -> Array:
    """So many hops, from the first again when they run out."""
    return hops[np.arange(count) % len(hops)]
