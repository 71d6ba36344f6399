"""Compares traces of several lengths, to find the places in a model that belong to a loop."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hopline.compiler.refusal import ManyTurns
from hopline.compiler.tracing.calls import Call, Trace

READS, WRITES = ("select", "slice"), ("select_scatter", "slice_scatter")
_CALLS_IN_A_HEAVY_TURN = 200

Key = tuple[int, ...]


def axis_of(call: Call) -> int:
    """The axis that a read, a write or a `cat` works along."""
    tensor = call.outputs[0] if call.name == "cat" else call.args["self"]
    axis: int = call.args["dim"] % len(tensor.shape)
    return axis


def span_of(call: Call) -> range:
    """The steps that a read or a write touches."""
    steps = range(call.args["self"].shape[axis_of(call)])
    if "index" in call.args:
        start: int = steps[call.args["index"]]
        return range(start, start + 1)
    return steps[call.args["start"] : call.args["end"] : call.args["step"]]


def _key(call: Call) -> Key:
    """One expression, such as `x[0, t]`, may index several axes from the same site."""
    if call.name in READS or call.name in WRITES:
        return call.site.key, axis_of(call), len(call.args["self"].shape)
    return (call.site.key,)


@dataclass
class _Use:
    """What one site did in one trace."""

    count: int = 0
    furthest: int = 0  # the largest index, or start of a slice
    longest: int = 0  # of the axes that it indexed or joined along
    widest: int = 0  # of the parts that it indexed


def _uses(calls: Iterable[Call]) -> dict[Key, _Use]:
    uses: dict[Key, _Use] = defaultdict(_Use)
    for call in calls:
        use = uses[_key(call)]
        use.count += 1
        if call.name == "cat":
            use.longest = max(use.longest, call.outputs[0].shape[axis_of(call)])
        elif call.name in READS or call.name in WRITES:
            start = call.args.get("index", call.args.get("start")) or 0
            use.furthest = max(use.furthest, abs(start))
            use.longest = max(use.longest, call.args["self"].shape[axis_of(call)])
            use.widest = max(use.widest, len(span_of(call)))
    return uses


class Sites:
    """What the calls at each site do as the input grows."""

    def __init__(self, traces: Sequence[Iterable[Call]]) -> None:
        all_uses = [_uses(calls) for calls in traces]

        def varying(figure: str, absent_is_zero: bool) -> set[Key]:
            """The sites at which this field of `_Use` differs between the traces."""
            seen = defaultdict(set)
            for key in set[Key]().union(*all_uses):
                for uses in all_uses:
                    if key in uses or absent_is_zero:
                        seen[key].add(getattr(uses.get(key, _Use()), figure))
            return {key for key, values in seen.items() if len(values) > 1}

        several = {key for uses in all_uses for key, use in uses.items() if use.count > 1}
        self._repeated = varying("count", absent_is_zero=True) & several
        self._growing = varying("longest", absent_is_zero=False)
        moves = varying("furthest", absent_is_zero=True)
        self._fixed = self._growing - varying("widest", absent_is_zero=False)
        self._fixed -= varying("furthest", absent_is_zero=False)
        self.moving = self._repeated & moves
        """The sites that index further along an axis at each turn. Any of them shows a loop."""

    def repeats(self, call: Call) -> bool:
        """Whether its site runs more often on a longer input."""
        return _key(call) in self._repeated

    def moves(self, call: Call) -> bool:
        return _key(call) in self.moving

    def joins_time(self, call: Call) -> bool:
        return call.name == "cat" and _key(call) in self._growing

    def indexes_the_start(self, call: Call) -> bool:
        """Whether it reads or writes the same early steps at any length, as `x[..., 0]` does."""
        if call.name not in READS and call.name not in WRITES:
            return False
        start = call.args.get("index", call.args.get("start")) or 0
        return start >= 0 and _key(call) in self._fixed


def shows_a_loop(traces: Iterable[Trace]) -> bool:
    """Only reads and writes can move along an axis, so the other calls need no look."""
    indexing = (*READS, *WRITES)
    return bool(Sites([[x for x in each.calls if x.name in indexing] for each in traces]).moving)


class TurnLimit:
    """Stops a trace in which one site has read more than `most` places along an axis.

    With turns of very many calls, it stops at `most_if_heavy` already.
    """

    def __init__(self, units: int, most: int, most_if_heavy: float = math.inf) -> None:
        self._units, self._most, self._most_if_heavy = units, most, most_if_heavy
        self._calls = 0
        self._reads: dict[Key, dict[int, int]] = defaultdict(dict)  # when each place was read

    def count(self, call: Call) -> None:
        self._calls += 1
        if call.name not in READS:
            return
        reads = self._reads[_key(call)]
        reads.setdefault(span_of(call).start, self._calls)
        turns = len(reads) - 1
        is_heavy = max(reads.values()) - min(reads.values()) > turns * _CALLS_IN_A_HEAVY_TURN
        if turns >= self._most or (is_heavy and turns >= self._most_if_heavy):
            share = (max(reads) - min(reads)) / call.args["self"].shape[axis_of(call)]
            raise ManyTurns(self._units * share / turns)
