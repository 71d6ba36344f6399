"""Streams a probe signal and compares it with the offline model. No stream leaves unchecked."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.analysis import Analysis
from hopline.compiler.tracing.portable import Portable, portable
from hopline.errors import Blocker, NotStreamable
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.runtime.ramp import Ramp
from hopline.runtime.runner import Runner

_TOLERANCE = 2e-3  # of the peak: rounding stays well under it, and a misplaced step well over
_NOTICEABLE = 1e-4
_LONGEST_FOR_THE_EXAMPLE = 1024


def offline(analysis: Analysis, inputs: list[Tensor], hop: int, substituted: bool) -> list[Array]:
    """The model's own outputs, or with `substituted` those that a stream must give."""
    subject = analysis.subject

    def once(given: list[Tensor]) -> list[Tensor]:
        given = [x.clone() for x in given]
        if substituted and analysis.substituted:
            results = analysis.probes.run(given, real_values=True)[1]
        else:
            with torch.no_grad(), Portable():
                results = subject.fresh()[0](*given)
        return [portable(y) for y, kept in zip(results, analysis.streamed, strict=True) if kept]

    if not analysis.options.sliding:
        return [y.resolve_conj().numpy() for y in once(inputs)]
    moving = list(zip(inputs, subject.axes, subject.steps_per_unit, strict=True))
    units = next(x.shape[axis] // steps for x, axis, steps in moving if axis is not None and steps)
    windows = (
        [x if a is None or not n else x.narrow(a, at * n, subject.units * n) for x, a, n in moving]
        for at in range(0, units - subject.units + 1, hop)
    )
    return [torch.stack(column, -1).numpy() for column in zip(*map(once, windows), strict=True)]


def _streamed(runner: Runner, inputs: list[Tensor]) -> list[Array]:
    ramps = {name: Ramp(value, 1) for name, value in runner.streaming.controls.items()}
    lane = runner.start(0, ramps=ramps)
    for index, (x, port) in enumerate(zip(inputs, runner.streaming.inputs, strict=True)):
        if port.axis is None:
            runner.set_static(0, index, x.numpy())
        else:
            lane.inputs[index].put(x.movedim(port.axis, -1).numpy())
    runner.run()
    runner.finish(0)
    runner.run()
    outputs = zip(lane.outputs, runner.streaming.outputs, strict=True)
    return [np.moveaxis(queue.take(), -1, port.axis or 0) for queue, port in outputs]


def relative_errors(found: Array, wanted: Array, axis: int) -> Array:
    """The largest error at each step, as a share of the peak."""
    found, wanted = (
        np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) * 1.0 for x in (found, wanted)
    )
    finite = np.isfinite(wanted)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(abs(found - wanted), nan=np.inf)
    peak = abs(wanted).max(where=finite, initial=1e-30)
    worst: Array = errors.max(1, where=finite, initial=0) / peak
    return worst


def _mismatch(found: Sequence[Array], wanted: Sequence[Array], streaming: StreamingProgram) -> str:
    for ours, theirs, port in zip(found, wanted, streaming.outputs, strict=True):
        if ours.shape != theirs.shape:
            return f"has shape {ours.shape} streamed, but {theirs.shape} offline"
        errors = relative_errors(ours, theirs, port.axis or 0)
        if (errors > _TOLERANCE).any():
            step = int((errors > _TOLERANCE).argmax())
            return f"differs from offline by {errors.max():.1g} of its peak, from step {step} on"
    return ""


def verify(analysis: Analysis, runner: Runner) -> list[str]:
    """Returns what the user should know: each substitution, and how much they change."""
    streaming, quantum = runner.streaming, analysis.probes.quantum
    as_given = min(analysis.subject.units, _LONGEST_FOR_THE_EXAMPLE)
    units = max(analysis.probes.longest * 9 // 8, 2 * streaming.hop, as_given) + 5
    if analysis.options.sliding:
        units = analysis.subject.units + 4 * streaming.hop + streaming.hop // 2
    else:
        for limit in streaming.limits:
            while limit.length(units) > limit.steps:
                units = units * 9 // 10
        units = -(-units // quantum) * quantum
    # Rounding can flip a quantiser at a near-tie. With other noise, only a fault recurs.
    for seed in (1, 2, 3):
        inputs = analysis.subject.signals(units, seed)
        found = _streamed(runner, inputs)
        try:
            problem = _mismatch(found, offline(analysis, inputs, streaming.hop, True), streaming)
        except Exception as error:
            problem = f"cannot be checked: on {units} steps the model fails with '{error}'"
        if not problem:
            break
    else:
        remedy = (
            "The model may work on the signal outside torch, or change beyond the probes' length "
            "(raise probe_steps). If neither, this is a fault in Hopline: please report it."
        )
        raise NotStreamable([Blocker("it", "the model's output", problem, remedy)])
    notes = list(dict.fromkeys(analysis.notes))
    if not all(analysis.streamed):
        notes.append(
            "a recurrent layer's last state is among the outputs: a stream gives None there"
        )
    if analysis.substituted:
        original = offline(analysis, inputs, streaming.hop, False)
        notes.append(_cost_of_substitution(found[0], original[0], streaming.outputs[0].axis or 0))
    return notes


def _cost_of_substitution(found: Array, original: Array, axis: int) -> str:
    if found.shape != original.shape:
        return "the output now has a step for each step of the signal"
    errors = relative_errors(found, original, axis)
    differing, half = np.flatnonzero(errors > _NOTICEABLE), len(errors) // 2
    head = int(differing[differing < half].max(initial=-1)) + 1
    tail = len(errors) - int(differing[differing >= half].min(initial=len(errors)))
    where = (
        f"in its first {head} and last {tail} steps" if head + tail < 1.8 * half else "throughout"
    )
    if not differing.size:
        return f"on a probe of {len(errors)} steps, the output is still that of the offline model"
    return (
        f"on a probe of {len(errors)} steps, the output differs from the offline model's {where}: "
        f"by {errors.max():.1g} of its peak at most, and {np.median(errors):.1g} at the median"
    )
