"""Times contenders side by side, so that the machine's moods fall on all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np

from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.errors import RunError
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array

Contender = Callable[[Array], Array]


def stepping(streaming: StreamingProgram, backend: str | Executor) -> Contender:
    executor = choice.start(backend, streaming.program) if isinstance(backend, str) else backend
    for name, value in streaming.steady_inputs.items():
        executor.inputs[name][:] = value
    given, result = executor.inputs["input0"][0], executor.outputs[0][0]

    def step(hop: Array) -> Array:
        given[...] = hop
        executor.step()
        return result  # type: ignore[no-any-return]

    return step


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


def race(
    contenders: Mapping[str, Contender], hops: Array, rounds: int, period: float = 0
) -> dict[str, Array]:
    """Microseconds for each call. In a round, each contender takes all of `hops` in turn."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, step in contenders.items():
            for hop in hops:
                began = time.perf_counter()
                step(hop)
                times[name].append(time.perf_counter() - began)
                if period:
                    time.sleep(max(period - times[name][-1], 0))
    return {name: np.array(each) * 1e6 for name, each in times.items()}
