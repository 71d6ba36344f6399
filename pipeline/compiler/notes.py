"""Tells users which operations their options have replaced, and measures what that changes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from hopline import progress
from hopline.compiler.analysis import Analysis
from hopline.compiler.reference import Reference
from hopline.compiler.verification import probe_units
from hopline.program.streaming import StreamingProgram
from hopline.runtime import replay


def model_notes(analysis: Analysis, streaming: StreamingProgram) -> list[str]:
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
    changed = Reference.of(analysis).by_step(inputs, streaming)
    original = Reference.of(analysis, substituted=False).by_step(inputs, streaming)
    if [y.shape for y in changed] != [y.shape for y in original]:
        return "the output now has a step for each step of the signal"
    errors = max(map(replay.relative_errors, changed, original), key=np.max)
    return (
        f"the output differs from the offline model's by {errors.max():.1g} of its peak at most, "
        f"and {np.median(errors):.1g} at the median"
    )
