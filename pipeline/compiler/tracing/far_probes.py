"""Probes that are as long as the model and the memory allow.

Python can read the input's length, and no trace shows what it makes of it. Only a longer input
does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from hopline.compiler.refusal import ManyTurns
from hopline.compiler.tracing import shapes_only
from hopline.compiler.tracing.calls import Ref, leaves
from hopline.compiler.tracing.loops.sites import TurnLimit
from hopline.compiler.tracing.probes import Probes
from hopline.compiler.tracing.shapes_only import FarShapesOnly

_MARGIN = 15 / 16  # a little under each limit, so that padding fits too


class Growth:
    """How a model's tensors grow with its input, which tells how long a probe may be.

    Each list has two entries: for the tensors with one time axis, and for those with two, such as
    attention's scores and masks. They count values in the longest probe.
    """

    def __init__(self, probes: Probes) -> None:
        self._units = probes.longest
        self._largest = [0, 0]  # of those that come from the input
        self._computed = [0, 0]  # the sum of the others
        self._most_steps = self._units
        self._most_frames = 0  # along an axis of attention
        for short, long in _corresponding(probes):
            sizes = [b for a, b in zip(short.shape, long.shape, strict=False) if a != b]
            if not sizes:
                continue
            kind, values = min(len(sizes), 2) - 1, math.prod(long.shape)
            self._most_steps = max(self._most_steps, *sizes)
            if len(sizes) > 1:
                self._most_frames = max(self._most_frames, min(sizes))
            if long.from_data:
                self._largest[kind] = max(self._largest[kind], values)
            else:
                self._computed[kind] += values

    def longest_without_masks(self) -> int:
        """0 if no affordable length is so great that attention's masks can be told and skipped."""
        factor = min(
            shapes_only.MOST_STEPS / self._most_steps,
            shapes_only.MOST_UNWRITTEN_VALUES / max(self._largest[0], 1),
            shapes_only.MOST_COMPUTED_VALUES / max(self._computed[0], 1),
        )
        frames = self._most_frames * factor * _MARGIN
        is_told = not frames or frames >= shapes_only.LONGER_THAN_ANY_WIDTH
        return int(self._units * factor * _MARGIN) if is_told else 0

    def longest_with_masks(self) -> int:
        linear, square = self._computed
        allowed = shapes_only.MOST_COMPUTED_VALUES
        factor = min(
            shapes_only.MOST_STEPS / self._most_steps,
            shapes_only.MOST_UNWRITTEN_VALUES / max(self._largest[0], 1),
            math.sqrt(shapes_only.MOST_UNWRITTEN_VALUES / max(self._largest[1], 1)),
            # The root of square * factor**2 + linear * factor = allowed.
            2 * allowed / max(linear + math.sqrt(linear**2 + 4 * square * allowed), 1),
        )
        return int(self._units * factor * _MARGIN)


def _corresponding(probes: Probes) -> Iterator[tuple[Ref, Ref]]:
    """Each tensor that takes memory, in the shortest probe and in the longest."""
    short, long = min(probes.traces), probes.longest
    yield from zip(probes.traces[short].inputs, probes.traces[long].inputs, strict=True)
    waiting = [
        (call.by_length[short], call.by_length[long])
        for call in probes.calls
        if short in call.by_length and long in call.by_length
    ]
    seen = set()
    while waiting:
        a, b = waiting.pop()
        if not getattr(b.operator, "is_view", False):
            yield from zip(a.outputs, b.outputs, strict=False)
        for x, y in zip(leaves(a.args), leaves(b.args), strict=False):
            is_computed = isinstance(x, Ref) and isinstance(y, Ref) and not y.from_data
            if is_computed and x.call and y.call and y.call not in seen:
                seen.add(y.call)
                waiting.append((x.call, y.call))


def with_far_probes(near: Probes, hop: int) -> Iterator[Probes]:
    """The probes, plus a far one. If that had to skip attention's masks, one with them follows.

    Each result is valid until the next is asked for. A model that loops over time gets none,
    since Python would really take every turn.
    """
    if near.loops.found:
        return
    growth, longest = Growth(near), near.longest
    calls = near.traces[longest].calls
    calls_made = len(calls) + sum(len(call.body.calls) for call in calls if call.body)
    period = math.lcm(hop, near.quantum)
    tries = ((growth.longest_without_masks(), True), (growth.longest_with_masks(), False))
    for units, skips_pairs in tries:
        while units > 2 * longest + period:
            units -= (units - longest) % period  # so that it rounds as the longest probe does
            stand_in = FarShapesOnly(
                near.model.derived_weights, near.traces[longest].computed_values, skips_pairs
            )
            limit = TurnLimit(units, calls_made + 1)
            try:
                trace, _ = near.run(near.model.unwritten(units), False, stand_in, turn_limit=limit)
            except ManyTurns:  # of a loop whose first turn outlasts the near probes
                stand_in.free()
                raise
            except Exception:  # too costly, or past a limit that the model has offline as well
                stand_in.free()
                units //= 4
                continue
            probes = near.copy()
            probes.far = units
            probes.far_has_masks = not stand_in.has_skipped_pairs
            probes.add(units, trace)
            yield probes
            stand_in.free()
            if probes.far_has_masks:
                return
            break
        else:
            if units and skips_pairs:  # every length down to the near ones has failed
                return
