"""What a rule can ask about the call that it is lowering."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from hopline.compiler.clock import Clock, Time
from hopline.compiler.dtypes import held_as
from hopline.compiler.options import Options
from hopline.compiler.refusal import NeedsLongerProbes, Refusal
from hopline.compiler.rounding import round_up
from hopline.compiler.tracing.probes import ModelFailed, ProbedCall, ProbedTensor
from hopline.program.length import Length
from hopline.program.value import DType, Shape

if TYPE_CHECKING:
    from hopline.compiler.lowering import Lowering


@dataclass(frozen=True)
class Operation:
    """The first argument of every rule: the traced call, and the lowering that it is part of."""

    call: ProbedCall
    lowering: Lowering
    block: dict[int, int] | None = None
    """On attention's scores, the sizes that the two time axes have in one hop, by axis."""
    output_index: int = 0
    """Which of the call's results `output` is."""

    @property
    def name(self) -> str:
        """ATen's, such as "conv1d". It tells a rule that serves several which one this is."""
        return self.call.name

    @property
    def clock(self) -> Clock:
        return self.lowering.clock

    @property
    def options(self) -> Options:
        return self.lowering.options.of_module(self.call.first.site.module)

    def keeps_version_1(self) -> bool:
        """Whether to lower as Hopline 0.1.0 did, so that state which it saved can be loaded.

        A rule asks this only where it now gives another delay or other state, since asking marks
        the Program as changed.
        """
        self.lowering.changed_since_version_1 = True
        return self.lowering.options.as_version_1

    @property
    def output(self) -> ProbedTensor:
        return self.call.output(self.output_index)

    @property
    def dtype(self) -> DType:
        """The type that the Program holds the output in."""
        return held_as(self.output.first.dtype)

    @property
    def shape(self) -> Shape:
        """The output's shape in the first probe. Its size along time means nothing."""
        block = self.block or {}
        return tuple(block.get(axis, size) for axis, size in enumerate(self.output.first.shape))

    @property
    def skipped_sometimes(self) -> bool:
        """Whether this is a slice or a pad that the model makes only at some lengths."""
        is_in_every_probe = len(self.call.by_length) >= len(self.lowering.probes.traces)
        return self.name in ("slice", "pad") and not is_in_every_probe

    def traced(self, name: str) -> Any:
        """An argument as the probes saw it."""
        return self.call.args[name]

    def output_time_axis(self) -> int:
        growing = self.output.growing
        if not growing:
            raise NeedsLongerProbes
        if len(growing) > 1:
            raise Refusal("spreads time over two axes", "Cut time into frames of a fixed size.")
        return growing[0]

    def surely_has(self, length: Length, rate: Fraction, axis: int, stride: int) -> bool:
        """Whether the probes show that the output has this length.

        Probes that all end at the same place within a stride could agree with it by chance.
        """
        sizes = self.output.sizes(axis)
        places = {units * rate % stride for units in sizes}
        return len(places) > 1 and all(length(units) == size for units, size in sizes.items())

    def measured_length(self, given: Time, rate: Fraction | None = None) -> Length:
        """The output's length, where the model works it out in Python and the trace cannot say.

        `given` is the input's time, and `rate` the output's if that differs.
        """
        rate = rate or given.rate
        if self.lowering.probes.quantum == 1 and (length := self._length_from_a_jump(given, rate)):
            return length
        if match := self.lowering.times.matching(self._output_sizes(given), rate):
            return match.length
        raise Refusal(
            "trims or pads by an amount that follows no regular pattern",
            "Pad to a multiple of a fixed size, and trim to the length of another tensor.",
        )

    def _output_sizes(self, given: Time) -> dict[int, int]:
        """By rising length. In a probe that skipped this call, the output is the input."""
        seen = self.output.sizes(given.axis)
        lengths = sorted(self.lowering.probes.traces)
        return {units: seen.get(units, given.length(units)) for units in lengths}

    def _likely_jumps(self, given: Time, rate: Fraction) -> Iterator[int]:
        """Lengths on both sides of a round number, which is where padding usually jumps.

        A multiple of all the model's strides serves each of its layers, so it comes first.
        """
        probes = self.lowering.probes
        shortest, *_ = sizes = self._output_sizes(given)
        height = math.gcd(*(size - sizes[shortest] for size in sizes.values()))
        for multiple in (probes.total_stride, (height / rate).numerator):
            if 0 < multiple <= probes.longest:
                yield from (round_up(shortest, multiple), round_up(shortest, multiple) + 1)

    def _length_from_a_jump(self, given: Time, rate: Fraction) -> Length | None:
        """With padding to a multiple of some size, the output's length grows in jumps.

        We find one jump by trying lengths, and the others follow from its height and the rate.
        """
        guesses = self._likely_jumps(given, rate)
        while True:
            sizes = self._output_sizes(given)
            rises = [(a, b) for a, b in itertools.pairwise(sizes) if sizes[b] > sizes[a]]
            if not rises:
                raise NeedsLongerProbes
            before, after = min(rises, key=lambda rise: rise[1] - rise[0])
            if after - before == 1:
                break
            try:
                self.lowering.probes.probe_more(next(guesses, (before + after) // 2))
            except ModelFailed:
                return None
        height = sizes[after] - sizes[before]
        spacing = height / rate  # in units
        jumps_since = Length().then(
            spacing.denominator, -after * spacing.denominator, spacing.numerator
        )
        length = jumps_since.then(height, sizes[after])
        return length if all(length(units) == size for units, size in sizes.items()) else None
