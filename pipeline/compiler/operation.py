"""What a rule can ask about the call that it is lowering."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from hopline.compiler.clock import Clock, Time
from hopline.compiler.dtypes import held_as
from hopline.compiler.options import Options
from hopline.compiler.refusal import NeedsLongerProbes, Refusal
from hopline.compiler.tracing.probes import ModelFailed, Probed, Step
from hopline.program.length import Length
from hopline.program.value import DType, Shape

if TYPE_CHECKING:
    from hopline.compiler.lowering import Lowering


@dataclass(frozen=True)
class Operation:
    step: Step
    lowering: Lowering
    block: dict[int, int] | None = None  # inside attention: the sizes of the two time axes

    @property
    def clock(self) -> Clock:
        return self.lowering.clock

    @property
    def options(self) -> Options:
        return self.lowering.options.of_module(self.step.first.site.module)

    def keeps_version_1(self) -> bool:
        """For a rule to ask where it gives another delay or other state than it did then."""
        self.lowering.changed_since_version_1 = True
        return self.lowering.options.as_version_1

    @property
    def output(self) -> Probed:
        return self.step.output()

    @property
    def dtype(self) -> DType:
        """What the output is held as."""
        return held_as(self.output.first.dtype)

    @property
    def shape(self) -> Shape:
        """Of the output. Its size along time means nothing."""
        block = self.block or {}
        return tuple(block.get(axis, size) for axis, size in enumerate(self.output.first.shape))

    @property
    def skipped_sometimes(self) -> bool:
        return len(self.step.calls) < len(self.lowering.probes.traces) and self.step.first.name in (
            "slice",
            "pad",
        )

    def traced(self, name: str) -> Any:
        """An argument as the probes saw it."""
        return self.step.args[name]

    def output_time_axis(self) -> int:
        growing = self.output.growing
        if not growing:
            raise NeedsLongerProbes
        if len(growing) > 1:
            raise Refusal("spreads time over two axes", "Cut time into frames of a fixed size.")
        return growing[0]

    def surely_has(self, length: Length, rate: Fraction, axis: int, tread: int) -> bool:
        """Whether the output has this length, as probes at two places in a stair must agree."""
        sizes = self.output.sizes(axis)
        places = {units * rate % tread for units in sizes}
        return len(places) > 1 and all(length(units) == size for units, size in sizes.items())

    def measured_length(self, given: Time, rate: Fraction | None = None) -> Length:
        """The output's length, where the model works it out in Python and the trace cannot say.

        Such lengths are staircases. Probing finds one stair exactly, and the rate gives the rest.
        """
        probes, rate = self.lowering.probes, rate or given.rate

        def sizes() -> dict[int, int]:
            seen = self.output.sizes(given.axis)
            return {n: seen.get(n, given.length(n)) for n in sorted(probes.traces)}

        def fits(length: Length) -> bool:
            return all(length(units) == size for units, size in sizes().items())

        while probes.quantum == 1:
            known = sizes()
            rises = [(b - a, a, b) for a, b in itertools.pairwise(known) if known[b] > known[a]]
            if not rises:
                raise NeedsLongerProbes
            gap, low, high = min(rises)
            if gap == 1:
                height = known[high] - known[low]
                tread = height / rate
                stairs = Length().then(
                    tread.denominator, -high * tread.denominator, tread.numerator
                )
                if fits(length := stairs.then(height, known[high])):
                    return length
                break
            try:
                probes.probe_more((low + high) // 2)
            except ModelFailed:
                break
        if match := self.lowering.time_like(sizes(), rate):
            return match.length
        raise Refusal(
            "trims or pads by an amount that follows no regular pattern",
            "Pad to a multiple of a fixed size, and trim to the length of another tensor.",
        )
