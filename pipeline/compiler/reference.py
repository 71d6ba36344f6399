"""Runs the offline model, whose outputs a stream must give."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hopline.compiler.analysis import Analysis
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.runtime import replay


@dataclass(frozen=True)
class Reference:
    """The offline model that a stream is compared with."""

    model: TracedModel
    run: Callable[[list[Tensor]], list[Tensor]]
    streamed: list[bool]
    """For each of its outputs, whether a stream gives it."""
    sliding: bool

    @staticmethod
    def of(analysis: Analysis, substituted: bool = True) -> Reference:
        """With `substituted`, the operations that the user's options replace are replaced in it."""
        model, is_changed = analysis.model, substituted and analysis.substituted
        run = analysis.substituted_outputs if is_changed else model.offline
        return Reference(model, run, analysis.streamed, analysis.options.sliding)

    def outputs(self, inputs: list[Tensor], hop: int) -> list[Array]:
        """A sliding-window model runs once for each hop."""
        if not self.sliding:
            return [y.resolve_conj().numpy() for y in self._run_once(inputs)]
        results = map(self._run_once, self._windows(inputs, hop))
        return [torch.stack(column, -1).numpy() for column in zip(*results, strict=True)]

    def by_step(self, inputs: list[Tensor], streaming: StreamingProgram) -> list[Array]:
        outputs = zip(self.outputs(inputs, streaming.hop), streaming.outputs, strict=True)
        return [
            replay.by_step(y[..., None] if port.is_final else y, port.axis or 0)
            for y, port in outputs
        ]

    def _run_once(self, inputs: list[Tensor]) -> list[Tensor]:
        results = zip(self.run(inputs), self.streamed, strict=True)
        return [portable(y) for y, is_streamed in results if is_streamed]

    def _windows(self, inputs: list[Tensor], hop: int) -> Iterator[list[Tensor]]:
        size = self.model.units
        timed = list(zip(inputs, self.model.axes, self.model.steps_per_unit, strict=True))
        units = next(
            x.shape[axis] // steps for x, axis, steps in timed if axis is not None and steps
        )
        for start in range(0, units - size + 1, hop):
            yield [
                x.narrow(axis, start * steps, size * steps) if axis is not None and steps else x
                for x, axis, steps in timed
            ]
