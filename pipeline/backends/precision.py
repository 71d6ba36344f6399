"""Measures what a low precision does to a Program's output."""

from __future__ import annotations

import numpy as np

from hopline import cache
from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.program.streaming import StreamingProgram, input_name
from hopline.program.value import Array

_HOPS = 16


def _on_noise(streaming: StreamingProgram, backend: str) -> list[Array]:
    """Each output for the same noise on any backend. Tokens and masks stay zero."""
    executor, rng = choice.start(backend, streaming.program), np.random.default_rng(0)
    for name, value in streaming.steady_inputs.items():
        executor.inputs[name][:] = value
    lead_in = streaming.hops_before_output
    hops = []
    for _ in range(lead_in + _HOPS):
        for buffer in (executor.inputs[input_name(i)] for i in range(len(streaming.inputs))):
            centre, spread = {"f": (0, 0.1), "u": (128, 25)}.get(buffer.dtype.kind, (0, 0))
            buffer[:] = rng.normal(centre, spread, buffer.shape)
        executor.step()
        hops.append([y.astype(float) for y in executor.outputs])
    return [np.stack(column) for column in zip(*hops[-_HOPS:], strict=True)]


def precision_error(streaming: StreamingProgram, backend: str) -> float | None:
    """The largest difference from float32, on noise, as a share of the peak. None in float32."""
    name, precision = choice.parse(backend)[0], choice.precision_of(backend)
    if precision == "fp32":
        return None

    def measured() -> bytes:
        low, full = _on_noise(streaming, f"{name}+{precision}"), _on_noise(streaming, name)
        pairs = zip(low, full, strict=True)
        errors = [abs(x - wanted).max() / (abs(wanted).max() + 1e-30) for x, wanted in pairs]
        return str(float(np.max(errors))).encode()

    if key := streaming.program.key:
        return float(cache.cached(f"precision {key} {name} {precision}", measured))
    return float(measured())


def in_float32(executor: Executor, backend: str) -> Executor:
    """The executor, or if it has a low precision, the same backend without that.

    Only this can be held to the offline output. `precision_error` measures the rest.
    """
    full = without_low_precision(backend)
    return executor if full == backend else choice.start(full, executor.program, executor.slots)


def without_low_precision(backend: str) -> str:
    name, options = choice.parse(backend)
    return "+".join([name, *(each for each in options if each not in choice.LOW_PRECISIONS)])


def describe(error: float) -> str:
    return f"low precision changes its output by up to {error:.1g} of the peak, on noise"
