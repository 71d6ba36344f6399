"""Streams a probe signal and compares it with the offline model. No stream leaves unchecked."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.analysis import Analysis
from hopline.compiler.tracing.portable import Portable, portable
from hopline.errors import Blocker, NotStreamable
from hopline.program.streaming import StreamingProgram
from hopline.program.value import BYTE, Array
from hopline.runtime import replay
from hopline.runtime.runner import Runner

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


def _offline_by_step(
    analysis: Analysis, inputs: list[Tensor], streaming: StreamingProgram, substituted: bool
) -> list[Array]:
    outputs = zip(
        offline(analysis, inputs, streaming.hop, substituted), streaming.outputs, strict=True
    )
    return [replay.by_step(y, port.axis or 0) for y, port in outputs]


def _probe_units(analysis: Analysis, streaming: StreamingProgram, hop: int) -> int:
    """Longer than any probe that was traced, and no multiple of anything."""
    if analysis.options.sliding:
        return analysis.subject.units + 4 * hop + hop // 2
    as_given, quantum = (
        min(analysis.subject.units, _LONGEST_FOR_THE_EXAMPLE),
        analysis.probes.quantum,
    )
    units = max(analysis.probes.longest * 9 // 8, 2 * hop, as_given) + 5
    for limit in streaming.limits:
        while limit.length(units) > limit.steps:
            units = units * 9 // 10
    return -(-units // quantum) * quantum


def verify(
    analysis: Analysis,
    runner: Runner,
    draw: Callable[[int, int], list[Array]] | None = None,
    hop: int = 0,
) -> replay.Expected:
    """Raises unless the runner gives the offline output. Returns that output, and for what input.

    `draw(units, seed)` gives the inputs, which by default are drawn from the example.
    They last at least two of the runner's hops, and two of `hop`.
    """
    streaming, subject = runner.streaming, analysis.subject
    units = _probe_units(analysis, streaming, max(streaming.hop, hop))
    # Rounding can flip a quantiser at a near-tie. With other noise, only a fault recurs.
    for seed in (1, 2, 3):
        inputs = draw(units, seed) if draw else [x.numpy() for x in subject.signals(units, seed)]
        found = replay.streamed(runner, inputs)
        given = [
            torch.from_numpy(x) / 255 if port.dtype == BYTE else torch.from_numpy(x)
            for x, port in zip(inputs, streaming.inputs, strict=True)
        ]
        try:
            wanted = _offline_by_step(analysis, given, streaming, substituted=True)
        except Exception as error:
            problem = f"cannot be checked: on {units} steps the model fails with '{error}'"
            break
        if not (problem := replay.mismatch(found, wanted)):
            return replay.Expected(units, seed, tuple(map(replay.thinned, wanted)))
    remedy = (
        "The model may work on the signal outside torch, or change beyond the probes' length "
        "(raise probe_steps). If neither, this is a fault in Hopline: please report it."
    )
    raise NotStreamable([Blocker("it", "the model's output", problem, remedy)])


def notes(analysis: Analysis, streaming: StreamingProgram) -> list[str]:
    """What the user should know: what each of their options has replaced, and what that changes."""
    said = list(dict.fromkeys(analysis.notes))
    if not all(analysis.streamed):
        said.append(
            "a recurrent layer's last state is among the outputs: a stream gives None there"
        )
    if analysis.substituted:
        subject = analysis.subject
        probe = subject.signals(_probe_units(analysis, streaming, streaming.hop), seed=1)
        trials = {"a signal whose level rises and falls": _swelling(probe, subject.axes)}
        if not subject.is_silent:
            trials["your example"] = subject.examples
        said += [f"on {name}, {_change(analysis, x, streaming)}" for name, x in trials.items()]
    return said


def _swelling(inputs: list[Tensor], time_axes: list[int | None]) -> list[Tensor]:
    """From 100 dB down, up to full level and down again: steady noise hides what a past holds."""

    def swell(x: Tensor, axis: int) -> Tensor:
        decibels = np.interp(np.linspace(0, 1, x.shape[axis]), [0, 0.3, 0.6, 1], [-100, 0, 0, -40])
        gains = torch.from_numpy(10 ** (decibels / 20)).to(x.dtype)
        return (x.movedim(axis, -1) * gains).movedim(-1, axis)

    return [
        swell(x, axis) if axis is not None and (x.is_floating_point() or x.is_complex()) else x
        for x, axis in zip(inputs, time_axes, strict=True)
    ]


def _change(analysis: Analysis, inputs: list[Tensor], streaming: StreamingProgram) -> str:
    changed, original = (
        _offline_by_step(analysis, inputs, streaming, substituted) for substituted in (True, False)
    )
    if [y.shape for y in changed] != [y.shape for y in original]:
        return "the output now has a step for each step of the signal"
    errors = max(map(replay.relative_errors, changed, original), key=np.max)
    return (
        f"the output differs from the offline model's by {errors.max():.1g} of its peak at most, "
        f"and {np.median(errors):.1g} at the median"
    )
