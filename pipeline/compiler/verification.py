"""Streams a probe signal and compares it with the offline model. No stream leaves unchecked."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hopline import progress
from hopline.backends.executor import Executor
from hopline.compiler.analysis import Analysis
from hopline.compiler.rounding import ceil_div, round_up
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.probes import ModelFailed
from hopline.errors import Blocker, NotStreamable
from hopline.program.operations import History
from hopline.program.program import Program
from hopline.program.streaming import StreamingProgram
from hopline.program.value import BYTE, Array, Value
from hopline.runtime import replay
from hopline.runtime.runner import Runner

Draw = Callable[[int, int], list[Array]]

_LONGEST_FOR_THE_EXAMPLE = 1024
_MOST_CHEAP_VALUES = 2**23  # of input
_OUTSIDE_TORCH = (
    "The model may work on the signal outside torch, or change beyond the probes' length "
    "(raise probe_steps). If neither, this is a fault in Hopline: please report it."
)
_SHORT_SIGNALS = (
    "The model treats a short signal otherwise, and a stream cannot know that one will be short. "
    "Remove that branch, or the padding to a least length."
)


def offline(analysis: Analysis, inputs: list[Tensor], hop: int, substituted: bool) -> list[Array]:
    """The model's own outputs, or with `substituted` those that a stream must give."""
    model = analysis.model

    def once(given: list[Tensor]) -> list[Tensor]:
        if substituted and analysis.substituted:
            results = analysis.substituted_outputs(given)
        else:
            results = model.offline(given)
        return [portable(y) for y, kept in zip(results, analysis.streamed, strict=True) if kept]

    if not analysis.options.sliding:
        return [y.resolve_conj().numpy() for y in once(inputs)]
    timed = [
        (index, axis, steps)
        for index, (axis, steps) in enumerate(zip(model.axes, model.steps_per_unit, strict=True))
        if axis is not None and steps
    ]

    def window(start: int) -> list[Tensor]:
        cut = list(inputs)
        for index, axis, steps in timed:
            cut[index] = inputs[index].narrow(axis, start * steps, model.units * steps)
        return cut

    index, axis, steps = timed[0]
    units = inputs[index].shape[axis] // steps
    results = [once(window(start)) for start in range(0, units - model.units + 1, hop)]
    return [torch.stack(column, -1).numpy() for column in zip(*results, strict=True)]


def _offline_by_step(
    analysis: Analysis, inputs: list[Tensor], streaming: StreamingProgram, substituted: bool
) -> list[Array]:
    outputs = offline(analysis, inputs, streaming.hop, substituted)
    ports = streaming.outputs
    return [
        replay.by_step(y[..., None] if port.is_final else y, port.axis or 0)
        for y, port in zip(outputs, ports, strict=True)
    ]


def probe_units(analysis: Analysis, streaming: StreamingProgram) -> int:
    """The length to check at. It is uneven, so that the last hop is short.

    It is longer than the first probes, and than any attention reaches back. Large pictures cost too
    much for that, and get only as many steps as it takes to fill and use all state. So does a model
    that feeds blocks back, since offline it runs again for each block.
    """
    model, probes, hop = analysis.model, analysis.probes, streaming.hop
    if analysis.options.sliding:
        return model.units + 4 * hop + hop // 2
    as_given = min(model.units, _LONGEST_FOR_THE_EXAMPLE)
    units = max(probes.longest_at_first * 9 // 8, as_given) + 5
    delay = streaming.hops_before_output - streaming.preroll  # in hops
    if units * model.values_per_unit > _MOST_CHEAP_VALUES or probes.feedback_hops:
        hops = _hops_remembered(streaming.program) + probes.feedback_hops + delay + 2
        enough = max(hops, 3) * streaming.hop + streaming.hop // 2
        if enough >= analysis.shortest_probe or analysis.takes(enough):
            units = min(units, enough)
    if probes.attention_reach:
        units = max(units, probes.attention_reach + delay * streaming.hop + 2 * analysis.hop + 5)
    units = max(units, 2 * hop + min(hop - 1, 5))
    for limit in streaming.limits:
        while limit.length(units) > limit.steps:
            units = units * 9 // 10
    return round_up(units, analysis.probes.quantum)


def _hops_remembered(program: Program) -> int:
    """The receptive field: how many hops back the histories on any one path reach together."""
    hops: dict[Value, int] = {}
    for value in program.values:
        hops[value] = max((hops[arg] for arg in value.args), default=0)
        if isinstance(value.op, History):
            hops[value] += ceil_div(value.op.steps, value.args[0].shape[value.op.axis])
    return max(hops.values())


def verify(
    analysis: Analysis,
    streaming: StreamingProgram,
    start: Callable[[], Executor],
    draw: Draw | None = None,
) -> replay.Expected:
    """Raises unless the executor gives the offline output. Returns that, and for what input.

    `start` is called once the model has run, so that the two do not need their memory at once.
    `draw(units, seed)` gives the inputs, which by default are drawn from the example.
    """
    model, probes = analysis.model, analysis.probes
    draw = draw or (lambda units, seed: [x.numpy() for x in model.signals(units, seed)])
    runner = functools.cache(lambda: Runner(streaming, start()))
    compare = functools.partial(_compare, analysis, streaming, runner, draw)
    for units, remedy in probes.loops.lengths_to_check(model.units).items():
        with contextlib.suppress(ModelFailed):  # then there is no offline output to give
            compare(round_up(units, probes.quantum), remedy)
    units = probe_units(analysis, streaming)
    try:
        expected = compare(units, _OUTSIDE_TORCH)
    except ModelFailed as failure:
        reason = f"cannot be checked: on {units} steps the model fails with '{failure.__cause__}'"
        raise NotStreamable([Blocker("it", "the model's output", reason, _OUTSIDE_TORCH)]) from None
    # The Program was made from the longer probes, and the model may have a branch for short inputs.
    for units in {model.units, analysis.shortest_probe}:
        if units < min(probes.traces) and units % probes.quantum == 0:
            with contextlib.suppress(ModelFailed):  # then there is no offline output to give
                compare(units, _SHORT_SIGNALS)
    return expected


def _compare(
    analysis: Analysis,
    streaming: StreamingProgram,
    runner: Callable[[], Runner],
    draw: Draw,
    units: int,
    remedy: str,
) -> replay.Expected:
    # Rounding can flip a quantiser at a near-tie. With other noise, only a fault recurs.
    for seed in (1, 2, 3):
        progress.report(f"running the model on {units} steps")
        inputs = draw(units, seed)
        given = [
            torch.from_numpy(x) / 255 if port.dtype == BYTE else torch.from_numpy(x)
            for x, port in zip(inputs, streaming.inputs, strict=True)
        ]
        try:
            wanted = _offline_by_step(analysis, given, streaming, substituted=True)
        except Exception as error:
            raise ModelFailed(units) from error
        started = runner()
        progress.report(f"checking {units} steps against the model")
        if not (problem := replay.mismatch(replay.streamed(started, inputs), wanted)):
            return replay.Expected(units, seed, tuple(map(replay.thinned, wanted)))
    raise NotStreamable([Blocker("it", f"the model's output for {units} steps", problem, remedy)])


def notes(analysis: Analysis, streaming: StreamingProgram) -> list[str]:
    """What the user should know: what each of their options has replaced, and what that changes."""
    said = analysis.notes
    if not all(analysis.streamed):
        said.append(
            "a stream gives None for outputs that do not run along time, such as a loss or a "
            "recurrent layer's last state"
        )
    if analysis.substituted:
        progress.report("measuring what your options change")
        model = analysis.model
        probe = model.signals(probe_units(analysis, streaming), seed=1)
        change = _change(analysis, _swelling(probe, model.axes), streaming)
        said.append(f"on a signal whose level rises and falls, {change}")
    return said


def example_notes(analysis: Analysis, streaming: StreamingProgram) -> list[str]:
    """What the options change on the user's own example, if that is more than a shape."""
    model = analysis.model
    # An example that all attention sees in full shows nothing of what `max_context` does.
    is_too_short = (
        analysis.only_limits_context and model.units < analysis.probes.attention_reach - 2
    )
    if not analysis.substituted or model.is_silent or is_too_short:
        return []
    return [f"on your example, {_change(analysis, model.examples, streaming)}"]


def _swelling(inputs: list[Tensor], time_axes: list[int | None]) -> list[Tensor]:
    """From 100 dB down, up to full level and down again.

    In steady noise every part is like the whole, so a stream that sees less would seem exact.
    """

    def swell(x: Tensor, axis: int) -> Tensor:
        decibels = np.interp(np.linspace(0, 1, x.shape[axis]), [0, 0.3, 0.6, 1], [-100, 0, 0, -40])
        gains = torch.from_numpy(10 ** (decibels / 20)).to(x.dtype)
        return (x.movedim(axis, -1) * gains).movedim(-1, axis)

    return [
        swell(x, axis) if axis is not None and (x.is_floating_point() or x.is_complex()) else x
        for x, axis in zip(inputs, time_axes, strict=True)
    ]


def _change(analysis: Analysis, inputs: list[Tensor], streaming: StreamingProgram) -> str:
    """Says in words how far the substitutions move the output."""
    changed = _offline_by_step(analysis, inputs, streaming, substituted=True)
    original = _offline_by_step(analysis, inputs, streaming, substituted=False)
    if [y.shape for y in changed] != [y.shape for y in original]:
        return "the output now has a step for each step of the signal"
    errors = max(map(replay.relative_errors, changed, original), key=np.max)
    return (
        f"the output differs from the offline model's by {errors.max():.1g} of its peak at most, "
        f"and {np.median(errors):.1g} at the median"
    )
