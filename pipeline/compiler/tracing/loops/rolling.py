"""Puts one call in the place of each loop over time, so that traces of all lengths line up."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from hopline.compiler.refusal import NeedsLongerProbes
from hopline.compiler.rounding import round_up
from hopline.compiler.tracing.calls import Call, Ref, Trace, needed_calls, tensors_read
from hopline.compiler.tracing.loops.body import LOOP, Body, loop_call
from hopline.compiler.tracing.loops.needless import as_one_pass
from hopline.compiler.tracing.loops.pieces import Pieces, with_constants
from hopline.compiler.tracing.loops.refusals import (
    ALIKE,
    BLOCK_BY_BLOCK,
    BOUNDED,
    WHOLE_BLOCKS,
    LoopRefused,
    Unlike,
)
from hopline.compiler.tracing.loops.sites import WRITES, Sites, shows_a_loop
from hopline.compiler.tracing.loops.turns import loops_in, turns_of

LAST_STATE = "last state"

# Turns that are not alike get longer probes, in which a pattern may show, up to these limits.
_MOST_CALLS_TO_RETRY, _MOST_VALUES_TO_RETRY, _FEW_TURNS = 500, 2**22, 24
# What the long check may cost: about half a second of the offline model.
_CALLS_TO_CHECK, _VALUES_TO_CHECK = 2**15, 2**24
_MOST_TIMES_CHEAP = 64  # where the loop's code gives a reason to look further
_MOST_NAMED_SIZES = 8


class TimeLoops:
    """The loops of one model, as one set of probes shows them."""

    def __init__(self, time_axes: list[int | None]) -> None:
        self._time_axes = time_axes
        self._traces: dict[int, Trace] = {}  # as they were recorded
        self._sites: Sites | None = None
        self._rolled: dict[int, Trace] = {}

    @property
    def found(self) -> bool:
        return self._sites is not None

    def rolled(self, units: int, trace: Trace) -> dict[int, Trace]:
        """The trace with its loops rolled up. If it shows a new loop, the earlier ones too."""
        self._traces[units] = trace
        changed = [units]
        if shows_a_loop(self._traces.values()):
            sites = Sites([with_constants(each) for each in self._traces.values()])
            if not self._sites or sites.moving != self._sites.moving:
                self._sites, self._rolled, changed = sites, {}, list(self._traces)
        if not self._sites:
            return {units: trace}
        try:
            for length in changed:
                self._rolled[length] = self._roll(self._traces[length], self._sites)
                _require_same_loops(next(iter(self._rolled.values())), self._rolled[length])
        except Unlike as unlike:
            if self._may_show_more(self._sites):
                raise NeedsLongerProbes from None
            raise unlike.refusal from None
        return {length: self._rolled[length] for length in changed}

    def lengths_to_check(self, example: int) -> dict[int, str]:
        """For verification, each with the remedy if it fails. The probes' calls are no full proof.

        A last turn that the signal does not fill is checked at several sizes. And Python may count
        its turns, and act on a number that no probe reached, so one check is long.
        """
        if not self.found:
            return {}
        shortest, longest = min(self._traces), max(self._traces)
        lengths, turns, trace = [], {1}, self._traces[longest]
        for call in (call for rolled in self._rolled.values() for call in _loop_calls(rolled)):
            turns.add(turn := self._units_a_turn(call))
            if isinstance(call.body, Body) and call.body.has_short_turn:
                # The loop's code may also single out a size, by comparing with its number.
                named = sorted(int(size) for size in trace.thresholds if 1 <= size < turn)
                sizes = (1, 2, turn // 2, turn - 1, *named[:_MOST_NAMED_SIZES])
                lengths += [round_up(shortest, turn) + size for size in sizes]
        computing = (call for call in trace.calls if call.name not in (*WRITES, "cat"))
        values = sum(math.prod(y.shape) for call in computing for y in call.outputs)
        cheap = int(longest * min(_CALLS_TO_CHECK / len(trace.calls), _VALUES_TO_CHECK / values))
        # A threshold may count turns or steps.
        reaches = [(count + 4) * turn for count in trace.thresholds for turn in turns]
        affordable = [units for units in reaches if units <= _MOST_TIMES_CHEAP * cheap]
        far = max(cheap, min(example, 8 * cheap), *affordable)
        return dict.fromkeys(lengths, WHOLE_BLOCKS) | ({far: ALIKE} if far > longest else {})

    def _units_a_turn(self, call: Call) -> int:
        units = next(units for units, trace in self._rolled.items() if call in trace.calls)
        layout, source = call.args["layout"], call.args["sources"][0]
        return max(round(layout.strides[0] * units / source.shape[layout.axes[0]]), 1)

    def _may_show_more(self, sites: Sites) -> bool:
        units = min(self._traces)
        calls = self._traces[units].calls
        repeats = Counter(call.site.key for call in calls if sites.moves(call))
        turns = min(repeats.values(), default=0)
        is_short = len(calls) < _MOST_CALLS_TO_RETRY or turns < _FEW_TURNS
        values = sum(math.prod(x.shape) for x in self._traces[units].inputs)
        return is_short and (values < _MOST_VALUES_TO_RETRY or units < _FEW_TURNS)

    def _roll(self, trace: Trace, sites: Sites) -> Trace:
        inputs = zip(trace.inputs, self._time_axes, strict=True)
        pieces = Pieces(trace, sites, [x for x, axis in inputs if axis is not None])
        for join in pieces.joins:
            if pieces.looped.isdisjoint(join.items):
                raise Unlike(join.call)
            if join.items[-1] in pieces.whole:
                reason = (
                    "ends a loop's results with a part that is placed by the signal's end, so the "
                    "last turn is unlike the others"
                )
                raise LoopRefused(join.call, reason, BLOCK_BY_BLOCK)
        loops = []
        for loop in loops_in(pieces):
            turns = turns_of(loop)
            loops += as_one_pass(turns) or [loop_call(turns)]
        rolled = Trace(trace.inputs, pieces.outside + loops, pieces.outputs, trace.computed_values)
        read = [x for call in pieces.outside for x in tensors_read(call)] + pieces.outputs
        for tensor in dict.fromkeys(x for x in read if x in pieces.looped):
            maker = pieces.inside.get(tensor, tensor.call)
            if maker is not None:
                last = Call(LAST_STATE, {"self": None}, maker.site, maker.label, outputs=[tensor])
                rolled.calls.append(last)
        rolled.calls = _in_order(rolled)
        rolled.calls = needed_calls(rolled)
        return rolled


def _loop_calls(trace: Trace) -> Iterator[Call]:
    return (call for call in trace.calls if call.name == LOOP)


def _require_same_loops(ours: Trace, theirs: Trace) -> None:
    for a, b in itertools.zip_longest(_loop_calls(ours), _loop_calls(theirs)):
        if not a or not b or a.args["layout"] != b.args["layout"]:
            raise Unlike(a or b)


def _in_order(trace: Trace) -> list[Call]:
    """The calls as they were, but with each moved up to before the first that needs it."""
    makers: dict[Ref, Call] = {y: call for call in trace.calls for y in call.outputs}
    ordered: dict[Call, None] = {}
    for root in trace.calls:
        path = [root]
        while path:
            needs = (makers[x] for x in tensors_read(path[-1]) if x in makers)
            maker = next((call for call in needs if call not in ordered), None)
            if maker is None:
                ordered[path.pop()] = None
            elif maker in path:
                raise LoopRefused(maker, "reads all that a loop has made so far", BOUNDED)
            else:
                path.append(maker)
    return list(ordered)
