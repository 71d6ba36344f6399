"""Streams a probe signal and compares it with the offline model. No stream leaves unchecked."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hopline import progress
from hopline.backends.executor import Executor
from hopline.compiler.analysis import Analysis
from hopline.compiler.reference import Reference
from hopline.compiler.rounding import ceil_div, round_up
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
    return Reference.of(analysis, substituted).outputs(inputs, hop)


class Check(NamedTuple):
    """A length to compare a stream with its model at, and what to advise if they differ."""

    units: int
    remedy: str
    is_main: bool = False
    """The others are left out if the model fails on them, as there is then no output to give."""


def checks_for(analysis: Analysis, streaming: StreamingProgram) -> list[Check]:
    model, probes = analysis.model, analysis.probes
    checks = [
        Check(round_up(units, probes.quantum), remedy)
        for units, remedy in probes.loops.lengths_to_check(model.units).items()
    ]
    checks.append(Check(probe_units(analysis, streaming), _OUTSIDE_TORCH, is_main=True))
    # The Program was made from the longer probes, and the model may have a branch for short inputs.
    for units in {model.units, analysis.shortest_probe}:
        if units < min(probes.traces) and units % probes.quantum == 0:
            checks.append(Check(units, _SHORT_SIGNALS))
    return checks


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
    checks = checks_for(analysis, streaming)
    return run_checks(checks, Reference.of(analysis), streaming, start, draw)


def run_checks(
    checks: list[Check],
    reference: Reference,
    streaming: StreamingProgram,
    start: Callable[[], Executor],
    draw: Draw | None = None,
) -> replay.Expected:
    """As `verify`, for a cached Program, whose model need not be analysed again."""
    model = reference.model
    draw = draw or (lambda units, seed: [x.numpy() for x in model.signals(units, seed)])
    runner = functools.cache(lambda: Runner(streaming, start()))
    for check in checks:
        try:
            passed = _compare(check, reference, streaming, runner, draw)
        except ModelFailed as failure:
            if check.is_main:
                said = f"on {check.units} steps the model fails with '{failure.__cause__}'"
                raise _refused("the model's output", f"cannot be checked: {said}", check) from None
        else:
            if check.is_main:
                expected = passed
    return expected


def _refused(source: str, reason: str, check: Check) -> NotStreamable:
    return NotStreamable([Blocker("it", source, reason, check.remedy)])


def _compare(
    check: Check,
    reference: Reference,
    streaming: StreamingProgram,
    runner: Callable[[], Runner],
    draw: Draw,
) -> replay.Expected:
    units = check.units
    # Rounding can flip a quantiser at a near-tie. With other noise, only a fault recurs.
    for seed in (1, 2, 3):
        progress.report(f"running the model on {units} steps")
        inputs = draw(units, seed)
        given = [
            torch.from_numpy(x) / 255 if port.dtype == BYTE else torch.from_numpy(x)
            for x, port in zip(inputs, streaming.inputs, strict=True)
        ]
        try:
            wanted = reference.by_step(given, streaming)
        except Exception as error:
            raise ModelFailed(units) from error
        started = runner()
        progress.report(f"checking {units} steps against the model")
        if not (problem := replay.mismatch(replay.streamed(started, inputs), wanted)):
            return replay.Expected(units, seed, tuple(map(replay.thinned, wanted)))
    raise _refused(f"the model's output for {units} steps", problem, check)
