"""Makes one call of a loop whose turns are alike. `rules/loops.py` lowers it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hopline.compiler.tracing.calls import Call, Ref, Trace, map_leaves, values_read
from hopline.compiler.tracing.loops.refusals import Unlike
from hopline.compiler.tracing.loops.turns import Label, Place, Turns, Window

LOOP = "loop"


@dataclass(frozen=True)
class Phase:
    """One of the first turns, or else all the later ones.

    The body has an output for each of these states, and then for each of these joins.
    """

    states: tuple[int, ...]
    joins: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """How to run a loop's body, which takes the states and then the windows.

    The body holds the calls of every phase. Phase k is turn k, and the last lasts to the end.
    """

    axes: tuple[int, ...]
    """Of time, in each source."""
    strides: tuple[int, ...]
    windows: tuple[Window, ...]
    phases: tuple[Phase, ...]
    join_axes: tuple[int, ...]
    skipped: tuple[int, ...]
    """For each join, how many steps the first turns give less than typical ones would."""


@dataclass(eq=False)
class Body(Trace):
    """With what its probe saw of a last turn that the signal does not fill."""

    has_short_turn: bool = False
    shortened: dict[Ref, list[tuple[int, int]]] = field(default_factory=dict)
    """For each axis on which a tensor is then shorter, the window that lacks as many steps."""


def loop_call(turns: Turns) -> Call:
    return _Builder(turns).call()


def _read_within(scan: Trace) -> list[Ref]:
    return [x for call in scan.calls for x in values_read(call)]


class _Builder:
    """Copies the calls of the first turns and of a typical one into a body, with their states."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._body = Body([])
        self._states: list[Ref] = []
        self._starts: list[Ref] = []
        self._windows: dict[Window, Ref] = {}
        self._copies: dict[Ref, Ref] = {}
        # A typical turn's results, by how many turns ago they were made.
        self._carried: dict[tuple[Label, int, int], int] = {}
        # What the first turns leave for later ones: which state holds it, and who writes it there.
        self._held: dict[Ref, int] = {}
        self._writes: dict[int, dict[int, Ref]] = defaultdict(dict)

    def call(self) -> Call:
        turns, body = self._turns, self._body
        early = range(turns.start, turns.first_typical)
        self._carry_results()
        for turn in (*early, turns.typical):
            for tensor in self._read_in(turn):
                is_early = turns.turn_of.get(tensor, turn) < turn and tensor not in turns.loop.cuts
                if tensor in turns.kept if turn == turns.typical else is_early:
                    self._hold(tensor)
        phases = tuple(self._phase(turn) for turn in (*early, turns.typical))
        body.inputs = self._states + list(self._windows.values())
        self._note_short_turns()
        joins = turns.loop.joins
        layout = Layout(
            tuple(axis for _, axis in turns.sources),
            tuple(turns.strides.values()),
            tuple(self._windows),
            phases,
            tuple(join.axis for join in joins),
            tuple(map(self._skipped, range(len(joins)))),
        )
        own = {*body.inputs, *self._copies.values()}
        read = (x for call in body.calls for x in values_read(call))
        args = {
            "sources": [tensor for tensor, _ in turns.sources],
            "starts": self._starts,
            "others": list(dict.fromkeys(x for x in read if x.from_data and x not in own)),
            "layout": layout,
        }
        outputs = [join.call.outputs[0] for join in joins]
        return Call(LOOP, args, joins[0].call.site, joins[0].call.label, None, outputs, body)

    def _read_in(self, turn: int) -> list[Ref]:
        return [x for call in self._turns.calls[turn].values() for x in values_read(call)]

    def _new_state(self, like: Ref, first: Ref | None) -> int:
        """It holds `first` when the first typical turn begins."""
        turns, index = self._turns, len(self._states)
        self._states.append(Ref(like.shape, like.dtype))
        if first in turns.turn_of:
            self._writes[turns.turn_of[first]][index] = first
            self._held.setdefault(first, index)
            first = None
        self._starts.append(
            first or Ref(like.shape, like.dtype, torch.zeros(like.shape, dtype=like.dtype))
        )
        return index

    def _carry_results(self) -> None:
        turns = self._turns
        for tensor in self._read_in(turns.typical):
            if tensor in turns.kept:  # before any state that later turns overwrite can claim it
                self._hold(tensor)
        for tensor in self._read_in(turns.typical):
            if tensor in turns.place_of and tensor not in turns.kept:
                made_in, label, output = turns.place_of[tensor]
                for age in range(1, turns.typical - made_in + 1):
                    if (label, output, age) not in self._carried:
                        first = turns.initial.get(Place(turns.first_typical - age, label, output))
                        self._carried[label, output, age] = self._new_state(tensor, first)

    def _hold(self, tensor: Ref) -> None:
        if tensor not in self._held:
            self._new_state(tensor, tensor)

    def _phase(self, turn: int) -> Phase:
        turns, body = self._turns, self._body
        for call in turns.calls[turn].values():
            if call.body and any(x in turns.turn_of for x in _read_within(call.body)):
                raise Unlike(call)
            args = map_leaves(lambda x: self._argument(x, turn), call.args)
            copy = replace(call, args=args, outputs=[])
            for index, result in enumerate(call.outputs):
                self._copies[result] = Ref(result.shape, result.dtype, None, copy, index)
                copy.outputs.append(self._copies[result])
            body.calls.append(copy)
        updates = {state: self._argument(x, turn) for state, x in self._writes[turn].items()}
        if turn == turns.typical:
            for (label, output, age), state in self._carried.items():
                if age == 1:
                    updates[state] = self._copies[turns.calls[turn][label].outputs[output]]
                else:
                    updates[state] = self._states[self._carried[label, output, age - 1]]
        blocks = {index: each[turn] for index, each in enumerate(turns.blocks) if turn in each}
        body.outputs += [*updates.values(), *(self._copies[block] for block in blocks.values())]
        return Phase(tuple(updates), tuple(blocks))

    def _argument(self, given: Any, turn: int) -> Any:
        turns = self._turns
        if not isinstance(given, Ref) or given not in turns.turn_of:
            return given
        is_typical = turn == turns.typical
        if is_typical and given in turns.kept:
            return self._states[self._held[given]]
        if cut := turns.loop.cuts.get(given):
            if cut.span.step != 1:
                raise Unlike(turns.loop.joins[0].call)
            return self._windows.setdefault(turns.window(cut, turn), Ref(given.shape, given.dtype))
        made_in, label, output = turns.place_of[given]
        if made_in == turn:
            return self._copies[given]
        state = self._carried[label, output, turn - made_in] if is_typical else self._held[given]
        return self._states[state]

    def _skipped(self, index: int) -> int:
        turns = self._turns
        axis, blocks = turns.loop.joins[index].axis, turns.blocks[index]
        given = sum(block.shape[axis] for turn, block in blocks.items() if turn < turns.typical)
        return (turns.typical - turns.start) * blocks[turns.typical].shape[axis] - given

    def _note_short_turns(self) -> None:
        turns, body = self._turns, self._body
        typical = turns.calls[turns.typical]
        for turn in turns.short_turns():
            body.has_short_turn = True
            lacking = {
                turns.shortfall(window, turn): list(self._windows).index(window)
                for window in turns.typical_windows
            }
            for label in turns.calls[turn].keys() & typical.keys():
                read = values_read(typical[label]), values_read(turns.calls[turn][label])
                for full, short in zip(*read, strict=False):
                    sizes = zip(full.shape, short.shape, strict=False)
                    gaps = [(axis, a - b) for axis, (a, b) in enumerate(sizes) if a != b]
                    known = [(axis, lacking[gap]) for axis, gap in gaps if gap in lacking]
                    if known and full in turns.turn_of:
                        body.shortened[self._argument(full, turns.typical)] = known
