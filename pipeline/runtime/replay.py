"""Compares a running step with what its offline model gave. This needs no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hopline.program.streaming import Port, StreamingProgram
from hopline.program.value import BYTE, Array
from hopline.runtime.ramp import Ramp
from hopline.runtime.runner import Runner

_TOLERANCE = 2e-3  # of the peak: rounding stays well under it, and a misplaced step well over
_BATCH_HOPS = 8
_MOST_KEPT = 251  # values of each step. A prime, so that they fall all over a picture


@dataclass(frozen=True)
class Expected:
    """What a model gave offline for `noise(streaming, units, seed)`. It is cached with the step."""

    units: int
    seed: int
    outputs: tuple[Array, ...]  # as `thinned` gives them

    def mismatch(self, runner: Runner, slot: int) -> str:
        found = streamed(runner, noise(runner.streaming, self.units, self.seed), slot)
        return mismatch([thinned(y) for y in found], self.outputs)

    def mismatch_in_batches(self, runner: Runner) -> str:
        """How slots that are stepped together differ from one alone. A few hops show that."""
        streaming = runner.streaming
        units = min(self.units, (streaming.hops_before_output + _BATCH_HOPS) * streaming.hop)
        signals = [noise(streaming, units, seed) for seed in (0, 1)]
        alone = [streamed(runner, inputs) for inputs in signals]
        for size in runner.executor.batch_sizes:
            together = _streamed_together(runner, {slot: signals[slot % 2] for slot in range(size)})
            for slot, found in together.items():
                if problem := mismatch(found, alone[slot % 2]):
                    return problem
        return ""


def noise(streaming: StreamingProgram, units: int, seed: int) -> list[Array]:
    """An input for each of a graph's ports, which all have time last."""
    rng = np.random.default_rng(seed)

    def draw(port: Port) -> Array:
        shape = (*port.shape[:-1], units * port.steps // streaming.hop)
        if port.dtype.kind not in "fc":  # 0 and 1 are valid for any kind of token
            return rng.integers(256 if port.dtype == BYTE else 2, size=shape).astype(port.dtype)
        values = 0.3 * rng.standard_normal(shape, np.float32)
        if port.dtype.kind == "c":
            values = values + 0.3j * rng.standard_normal(shape, np.float32)
        return values.astype(port.dtype)

    return [draw(port) for port in streaming.inputs]


def streamed(runner: Runner, inputs: Sequence[Array], slot: int = 0) -> list[Array]:
    """Each whole output, as `by_step` gives it. The inputs are laid out as their ports are."""
    return _streamed_together(runner, {slot: inputs})[slot]


def _streamed_together(
    runner: Runner, signals: Mapping[int, Sequence[Array]]
) -> dict[int, list[Array]]:
    """As `streamed`, for several slots that are stepped as one batch."""
    streaming, found = runner.streaming, {}
    for slot, inputs in signals.items():
        ramps = {name: Ramp(value, 1) for name, value in streaming.controls.items()}
        state = runner.start(slot, ramps=ramps)
        for index, (x, port) in enumerate(zip(inputs, streaming.inputs, strict=True)):
            if port.axis is None:
                runner.set_static(slot, index, x)
            else:
                state.inputs[index].put(np.moveaxis(x, port.axis, -1))
    runner.run()
    for slot in signals:
        runner.finish(slot)
    runner.run()
    for slot in signals:
        outputs = zip(runner.slots[slot].outputs, streaming.outputs, strict=True)
        found[slot] = [by_step(x.take(), -1)[-1 if port.is_final else 0 :] for x, port in outputs]
        runner.stop(slot)
    return found


def by_step(signal: Array, time_axis: int) -> Array:
    """(steps, all the values of one step)."""
    steps = np.moveaxis(signal, time_axis, 0)
    return steps.reshape(len(steps), int(np.prod(steps.shape[1:])))


def thinned(steps: Array) -> Array:
    """Some evenly spread values of each step, so that a picture takes little room in the cache."""
    width = steps.shape[1]
    return steps[:, np.linspace(0, width - 1, min(width, _MOST_KEPT)).astype(int)]


def relative_errors(found: Array, wanted: Array) -> Array:
    """The largest error at each step, as a share of the peak."""
    rounding = 0.0
    if found.dtype == BYTE:  # a picture, which the model gives in 0..1
        found = found.astype(np.float32)
        wanted, rounding = (255 * wanted).clip(0, 255), 0.5
    finite = np.isfinite(wanted)
    with np.errstate(invalid="ignore"):
        errors = abs(found * 1.0 - wanted).max(1, where=finite, initial=rounding) - rounding
    peak = abs(wanted * 1.0).max(where=finite, initial=1e-30)
    worst: Array = np.nan_to_num(errors, nan=np.inf) / peak
    return worst


def mismatch(found: Sequence[Array], wanted: Sequence[Array]) -> str:
    """How the streamed outputs differ from the offline ones. Empty if only by rounding."""
    for ours, theirs in zip(found, wanted, strict=True):
        if ours.shape != theirs.shape:
            return f"has (steps, values) of {ours.shape} streamed, but {theirs.shape} offline"
        errors = relative_errors(ours, theirs)
        if (errors > _TOLERANCE).any():
            step = int((errors > _TOLERANCE).argmax())
            return f"differs from offline by {errors.max():.1g} of its peak, from step {step} on"
    return ""
