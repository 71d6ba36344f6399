"""Gives a time to tensors that follow the input's length without coming from the input."""

from __future__ import annotations

from fractions import Fraction

from hopline.compiler.clock import Clock, Time
from hopline.compiler.refusal import BY_POSITION, FixedPlace, Refusal
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.probes import ProbedTensor, Probes
from hopline.program import ops


class KnownTimes:
    """The times of all the signals that have been lowered so far.

    A model makes positions and masks from a size, as in `arange(x.shape[-1])`. The trace has only
    the number. We tell which signal it came from by comparing sizes across the probes.
    """

    def __init__(self, clock: Clock, probes: Probes) -> None:
        self._clock = clock
        self._probes = probes
        self._times: list[Time] = []

    def add(self, time: Time) -> None:
        self._times.append(time)

    def matching(self, sizes: dict[int, int], rate: Fraction | None = None) -> Time | None:
        """A time that has these sizes at these probes, and this rate if one is given.

        Its length is a known signal's, perhaps times a whole number and plus a constant. We prefer
        a signal that needs neither, and then the latest.
        """
        short, short_size = min(sizes.items())
        long, long_size = max(sizes.items())
        matches = []
        for known_rate, known in dict.fromkeys((t.rate, t.length) for t in reversed(self._times)):
            scale, remainder = divmod(long_size - short_size, max(known(long) - known(short), 1))
            if not scale or remainder or rate not in (None, known_rate * scale):
                continue
            offset = short_size - scale * known(short)
            length = known.then(scale, offset)
            if all(length(units) == size for units, size in sizes.items()):
                matches.append(((scale != 1, offset != 0), known_rate * scale, length))
        if not matches:
            return None
        _, found_rate, length = min(matches, key=lambda match: match[0])
        return Time(self._clock, 0, found_rate, 0, length)

    def of(self, tensor: ProbedTensor) -> Time:
        axis = tensor.growing[0]
        time = self.matching(tensor.sizes(axis)) if len(tensor.growing) == 1 else None
        if time is None:
            raise Refusal("uses a tensor whose length matches no signal's")
        return time.but(axis=axis)

    def repeated(self, step: Signal, like: ProbedTensor) -> Signal:
        """One step, repeated for as long as `like` lasts."""
        axis = like.growing[0]
        sizes = like.sizes(axis)
        time = self.matching(sizes)
        if time is None:
            if max(sizes, key=lambda units: sizes[units]) == self._probes.far:
                raise FixedPlace(
                    "uses a tensor that stops or starts growing at a fixed length", BY_POSITION
                )
            # Padding that only rounds a length up has no rate of its own, so the input's will do.
            time = self._times[0]
        time = time.but(axis=axis, delay=0)
        shape = ops.resized(like.first.shape, axis, time.steps)
        return Signal(ops.broadcast(step.value, shape), time)

    def rows_in_turn(self, table: Signal, like: ProbedTensor) -> Signal:
        """Row t of a table at step t. An input that outlasts the table fails, as offline."""
        time = self.of(like)
        self._clock.limit(time, table.shape[time.axis])
        return Signal(ops.take(table.value, time.positions(), time.axis), time)
