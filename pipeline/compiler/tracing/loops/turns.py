"""Divides a loop's calls into turns, and checks that these are alike.

The turns here need not be Python's. A call belongs to the first turn by whose end all the steps
that it depends on have arrived. So it does not matter how the model spells its loop, and work on
the state alone, which torch folds into a constant in the first turn, counts to the turn before.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from hopline.compiler.rounding import ceil_div
from hopline.compiler.tracing.calls import Call, Ref, leaves, values_read
from hopline.compiler.tracing.loops.pieces import (
    Cut,
    Join,
    Pieces,
    Source,
    new_call,
    same_argument,
)
from hopline.compiler.tracing.loops.refusals import Unlike, needs_later_steps
from hopline.program.operations import resized

FEWEST_TURNS = 7  # enough for a few first turns, two typical ones and a short last one
_MOST_FIRST_TURNS = 12  # that differ from the rest. A stream computes each of them at every hop
_MOST_MERGED = 64

Label = tuple[int, int]
"""Tells a call from the others of its turn: its site, and how many were made there before it."""


class Place(NamedTuple):
    """Which result of which call in which turn."""

    turn: int
    label: Label
    output: int


@dataclass(frozen=True)
class Window:
    """What a turn reads of a source: `size` steps, from `turn * stride + offset` on."""

    source: int
    offset: int
    size: int
    keeps_axis: bool


@dataclass(eq=False)
class Loop:
    """All that works on pieces and is connected. Of its calls, the joins need only `needed`."""

    joins: list[Join]
    cuts: dict[Ref, Cut]
    calls: list[Call]
    needed: set[Call]


def loops_in(pieces: Pieces) -> list[Loop]:
    """Joins belong to one loop if they share any work."""
    groups: list[tuple[list[Join], set[Ref]]] = []
    for join in pieces.joins:
        members, reached, waiting = [join], set[Ref](), list(join.items)
        while waiting:
            tensor = waiting.pop()
            if tensor not in reached and (tensor in pieces.inside or tensor in pieces.cuts):
                reached.add(tensor)
                waiting += values_read(pieces.inside[tensor]) if tensor in pieces.inside else []
        computed = reached & pieces.looped - pieces.cuts.keys()
        for group in [group for group in groups if not computed.isdisjoint(group[1])]:
            groups.remove(group)
            members, reached = group[0] + members, group[1] | reached
        groups.append((members, reached))
    loops = []
    for members, reached in groups:
        needed = {pieces.inside[x] for x in reached if x in pieces.inside}
        sites = {call.site.key for call in needed}
        calls = [call for call in dict.fromkeys(pieces.inside.values()) if call.site.key in sites]
        cuts = {tensor: cut for tensor, cut in pieces.cuts.items() if tensor in reached}
        loops.append(Loop(members, cuts, calls, needed))
    return loops


def _strides(cuts: list[Cut]) -> dict[Source, int]:
    """How far a turn moves along each source, such that all of them last equally many turns."""
    starts = defaultdict(set)
    for cut in cuts:
        starts[cut.source, cut.site].add(cut.span.start)
    strides = dict.fromkeys((cut.source for cut in cuts), 1)
    for (source, site), seen in starts.items():
        if site and len(seen) > 1:
            gaps = [b - a for a, b in itertools.pairwise(sorted(seen))]
            # The first piece may have been clipped at the signal's start.
            strides[source] = max(strides[source], math.gcd(*gaps[1:] or gaps))
    turns = {(x, axis): x.shape[axis] / stride for (x, axis), stride in strides.items()}
    fewest = min(turns.values())
    # A faster signal takes several strides a turn. Padding may leave that ratio a little short.
    return {
        (x, axis): stride * int(turns[x, axis] / fewest + 0.3) if x.from_data else stride
        for (x, axis), stride in strides.items()
    }


class Turns:
    """One way to divide a loop. Making one raises `Unlike` unless its turns are alike.

    A few first turns may differ, as where the state starts from the first frame. From turn
    `first_typical` on, each must do what the `typical` one does.
    """

    def __init__(self, loop: Loop, strides: dict[Source, int]) -> None:
        self.loop, self.strides = loop, strides
        self.sources = list(strides)
        self.turn_of: dict[Ref, int] = {}
        self.place_of: dict[Ref, Place] = {}
        self.calls: dict[int, dict[Label, Call]] = defaultdict(dict)
        self.blocks: list[dict[int, Ref]] = []
        """For each join, what each turn adds to it."""
        self.initial: dict[Place, Ref] = {}
        """What stands in for the results of typical turns before the first one."""
        self._assign_turns()
        for join in loop.joins:
            self.blocks.append(self._blocks_of(join))
        self.start = min(*self.calls, *self.turn_of.values())
        self.kept = self._read_by_every_turn()
        self.first_typical = self._first_typical()

    def window(self, cut: Cut, turn: int) -> Window:
        """The window that gives this cut in this turn, in a stream whose first turn is 0."""
        offset = cut.span.start - (turn - self.start) * self.strides[cut.source]
        return Window(self.sources.index(cut.source), offset, len(cut.span), cut.keeps_axis)

    def shortfall(self, window: Window, turn: int) -> int:
        """How many of the window's steps lie past the end of its source."""
        source = tensor, axis = self.sources[window.source]
        end = (turn - self.start) * self.strides[source] + window.offset + window.size
        return max(end - tensor.shape[axis], 0)

    def _assign_turns(self) -> None:
        sizes: dict[tuple[Source, int], int] = defaultdict(int)
        for cut in self.loop.cuts.values():
            sizes[cut.source, cut.site] = max(sizes[cut.source, cut.site], len(cut.span))
        for piece, cut in self.loop.cuts.items():
            (tensor, axis), end = cut.source, cut.span.stop
            if end == tensor.shape[axis]:  # it may have been cut short
                end = cut.span.start + sizes[cut.source, cut.site]
            self.turn_of[piece] = ceil_div(end, self.strides[cut.source])
        first, last = min(self.turn_of.values()), max(self.turn_of.values())
        if last - first + 1 < FEWEST_TURNS:
            raise Unlike(self.loop.joins[0].call)
        self.typical = (first + last + 1) // 2
        for call in self.loop.calls:
            if turns := [self.turn_of[x] for x in values_read(call) if x in self.turn_of]:
                self.turn_of.update(dict.fromkeys(call.outputs, max(turns)))
        # What needs no step at all, such as a count of turns, is made when it is first needed.
        needed_in: dict[Ref, int] = {}
        for call in reversed(self.loop.calls):
            turn = min(self.turn_of.get(y, needed_in.get(y, last + 1)) for y in call.outputs)
            self.turn_of.update(dict.fromkeys(call.outputs, turn))
            for tensor in values_read(call):
                needed_in[tensor] = min(needed_in.get(tensor, turn), turn)
        made_at = Counter[tuple[int, int]]()
        for call in self.loop.calls:
            turn = self.turn_of[call.outputs[0]]
            self._file(call, turn, (call.site.key, made_at[turn, call.site.key]))
            made_at[turn, call.site.key] += 1

    def _file(self, call: Call, turn: int, label: Label, is_needed: bool = False) -> None:
        if is_needed or call in self.loop.needed:
            self.calls[turn][label] = call
        for index, output in enumerate(call.outputs):
            self.turn_of[output], self.place_of[output] = turn, Place(turn, label, index)

    def _blocks_of(self, join: Join) -> dict[int, Ref]:
        """Gives each turn an equal share of the join, and a call that puts that share together."""
        sizes = [item.shape[join.axis] for item in join.items]
        starts = list(itertools.accumulate(sizes, initial=0))
        turns = [self.turn_of.get(item, self.typical - 1) for item in join.items]
        ready = list(itertools.accumulate(turns, max))
        before = sum(size for size, turn in zip(sizes, ready, strict=True) if turn < self.typical)
        share = sum(size for size, turn in zip(sizes, ready, strict=True) if turn == self.typical)
        if not share:
            is_all_late = ready[0] > self.typical
            raise needs_later_steps(join.call) if is_all_late else Unlike(join.call)
        by_turn = defaultdict(list)
        for item, (start, stop) in zip(join.items, itertools.pairwise(starts), strict=True):
            turn = self.typical + (start - before) // share
            if self.typical + (stop - 1 - before) // share != turn:
                raise Unlike(join.call)
            if self.turn_of.get(item, turn) > turn:
                raise needs_later_steps(join.call)
            by_turn[turn].append(item)
        blocks = {}
        for turn, items in by_turn.items():
            steps = sum(item.shape[join.axis] for item in items)
            shape = resized(join.call.outputs[0].shape, join.axis, steps)
            call = new_call(join.call, "cat", {"tensors": items, "dim": join.axis}, shape)
            call.outputs[0].dtype = join.call.outputs[0].dtype
            self._file(call, turn, (0, len(self.blocks)), is_needed=True)
            blocks[turn] = call.outputs[0]
        return blocks

    def _read_by_every_turn(self) -> set[Ref]:
        """What the loop takes from its first steps and keeps, as in `frame - first_frame`."""
        ours, next_ones = (
            {x for call in self.calls[turn].values() for x in values_read(call)}
            for turn in (self.typical, max(self.typical + 1, max(self.calls) - 1))
        )
        last_early = min(self.start + _MOST_FIRST_TURNS, self.typical - 1)
        return {x for x in ours & next_ones if self.turn_of.get(x, last_early) < last_early}

    def _first_typical(self) -> int:
        latest = min(self.start + _MOST_FIRST_TURNS, self.typical - 1)
        earliest = max((self.turn_of[x] + 1 for x in self.kept), default=self.start)
        self._checked_from(self.typical)
        for first in range(earliest, latest):
            with contextlib.suppress(Unlike):
                return self._checked_from(first)
        try:
            return self._checked_from(latest)
        except Unlike as unlike:
            unlike.may_be_periodic = False  # since all the later turns are alike
            raise

    @property
    def typical_windows(self) -> list[Window]:
        read = (x for call in self.calls[self.typical].values() for x in values_read(call))
        cuts = (self.loop.cuts[x] for x in read if x in self.loop.cuts and x not in self.kept)
        return list(dict.fromkeys(self.window(cut, self.typical) for cut in cuts))

    def short_turns(self) -> list[int]:
        """The last ones, if the signal ends within them. Only their values can be checked."""
        windows = self.typical_windows
        late = (turn for turn in self.calls if turn > self.typical)
        return [turn for turn in late if any(self.shortfall(each, turn) for each in windows)]

    def _checked_from(self, first: int) -> int:
        """Returns `first`, and raises unless all whole turns from that one on are typical."""
        self.initial = {}
        short = self.short_turns()
        for turn in sorted(turn for turn in self.calls if turn >= first and turn not in short):
            for label, call in self.calls[turn].items():
                model = self.calls[self.typical].get(label)
                if not model or not self._same_call(call, turn, model, first):
                    raise Unlike(call)
        return first

    def _same_call(self, call: Call, turn: int, model: Call, first: int) -> bool:
        ours, theirs = list(leaves(call.args)), list(leaves(model.args))
        return (
            call.operator == model.operator
            and len(ours) == len(theirs)
            and all(self._same_use(a, turn, b, first) for a, b in zip(ours, theirs, strict=True))
        )

    def _same_use(self, given: Any, turn: int, model: Any, first: int) -> bool:
        """Whether a stream, doing in this turn what the typical one does, would pass `given`."""
        if not isinstance(model, Ref) or not isinstance(given, Ref):
            return same_argument(given, model)
        if (given.shape, given.dtype) != (model.shape, model.dtype):
            return False
        if model in self.kept or model not in self.turn_of:
            return given is model or (given not in self.turn_of and same_argument(given, model))
        if cut := self.loop.cuts.get(model):
            ours = self.loop.cuts.get(given)
            if ours is None or ours.span.step != 1:
                return False
            return self.window(ours, turn) == self.window(cut, self.typical)
        place = self.place_of[model]
        if place.label not in self.calls[self.typical]:
            return False
        place = place._replace(turn=place.turn + turn - self.typical)
        if place.turn >= first:
            return self.place_of.get(given) == place
        is_ready = self.turn_of.get(given, first - 1) < first
        return is_ready and same_argument(self.initial.setdefault(place, given), given)


def turns_of(loop: Loop) -> Turns:
    """The shortest turns that are alike. An inner loop or `if t % 4` makes several into one."""
    if not loop.cuts:
        raise Unlike(loop.joins[0].call)
    strides = _strides(list(loop.cuts.values()))
    try:
        return Turns(loop, strides)
    except Unlike as unlike:
        if not unlike.may_be_periodic:
            raise
        count = max(cut.span.stop // strides[cut.source] for cut in loop.cuts.values())
        for merged in range(2, min(count // FEWEST_TURNS, _MOST_MERGED) + 1):
            with contextlib.suppress(Unlike):
                return Turns(loop, {source: merged * each for source, each in strides.items()})
        raise
