"""Chooses the lengths to trace a model at, when all that we know of it is one example."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from hopline.compiler.faults import fault
from hopline.compiler.options import Options
from hopline.compiler.refusal import WINDOWED, ManyTurns, NeedsLongerProbes
from hopline.compiler.rounding import round_up
from hopline.compiler.rules import COMPLEX_RULES, RULES
from hopline.compiler.tracing.calls import Trace
from hopline.compiler.tracing.loops.refusals import LoopRefused
from hopline.compiler.tracing.loops.sites import TurnLimit
from hopline.compiler.tracing.probes import ModelFailed, Probes
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.errors import Blocker, HoplineError, NotStreamable

_SHORTEST_PROBE, _LONGEST_PROBE = 16, 2**21
_LONGEST_NEEDED = 2**16  # a model that fails on this much does not just want more
_CHEAP_PROBE = 2**20  # values
_LARGE_STEP = 2**14  # values: with steps this large, as frames of video are, probes start short
_MANY_TURNS, _ENOUGH_TURNS = 40, 8  # of a loop over time, in the shortest probe
_LARGEST_TURN = 2**22  # values of the input
# What torch says of an input that is shorter than a window, and what models' own checks say.
_TOO_SHORT = re.compile(
    r"kernel size|padding|too small|maximum size|out of (range|bounds)|0 elements|empty|negative"
    r"|n_fft|short|at least|length|samples|frames",
    re.IGNORECASE,
)


class Prober:
    """Takes a first set of probes. It starts short, which is cheap, and goes longer as needed."""

    def __init__(self, model: TracedModel, options: Options) -> None:
        self._model = model
        self._options = options
        self.substitutions: dict[int, Callable[..., Any]] = {}
        """The calls that later probes replace, by the key of their site."""
        self._taken: dict[int, Trace | Exception] = {}  # by `first_trace`, for `probe` to use
        self.shortest = 0
        """The shortest length that the model has taken, even if longer ones have replaced it."""
        self._may_shorten = not options.sliding
        self._has_loop = False
        if options.longest:  # attention asks for the length that it needs
            self._least_length = _SHORTEST_PROBE
        elif sum(x.numel() for x in model.examples) > _LARGE_STEP * model.units:
            self._least_length = 4
        else:
            enough = 4096 if model.takes_samples else 64
            self._least_length = max(_SHORTEST_PROBE, min(model.units, enough))

    def first_trace(self) -> Trace | None:
        """One short trace, which is the same for the same model. None if it takes no such input."""
        for units in dict.fromkeys((self._base, self._model.units)):
            if self._taken and self._model.fails_offline():
                break
            try:
                try:
                    trace = self._new_probes().trace(units, _turn_limit(units))
                except ManyTurns as loop:
                    units = max(round(_ENOUGH_TURNS * loop.units_a_turn), _ENOUGH_TURNS)
                    return self._new_probes().trace(units) if units <= _LONGEST_NEEDED else None
            except Exception as error:
                self._taken[units] = error
            else:
                self._taken[units] = trace
                return trace
        return None

    @property
    def _base(self) -> int:
        """The shortest length of the next set of probes."""
        if self._options.sliding:
            return self._model.units
        return int(2 ** math.ceil(math.log2(self._least_length)))

    def _new_probes(self) -> Probes:
        return Probes(self._model, {*RULES, *COMPLEX_RULES}, self.substitutions)

    def probe(self) -> Probes:
        """The shortest set of probes that the model takes and whose traces line up."""
        has_diverged = False
        while True:
            base = self._base
            try:
                if probes := self._try_from(base):
                    return probes
            except ManyTurns as loop:
                usual = self._least_length
                if (probes := self.probe_turns(loop)).loops.found:
                    return probes
                self._least_length, self._has_loop = usual, False  # it runs along another axis
                continue
            except NeedsLongerProbes:  # a loop took too few turns to show what they share
                self._least_length = 2 * base
                continue
            except LoopRefused as refused:  # users and worker processes know only the public class
                raise NotStreamable(refused.blockers) from None
            except NotStreamable:
                # The traces differ. Some models have a branch for short inputs, so longer ones
                # get one more try.
                if has_diverged:
                    raise
                has_diverged = True
            self._least_length = 4 * base

    def probe_turns(self, loop: ManyTurns) -> Probes:
        """Probes that last a few turns of this loop."""
        self._may_shorten, self._has_loop = False, True
        units = loop.units_a_turn
        if units > _SHORTEST_PROBE and units * self._model.values_per_unit > _LARGEST_TURN:
            reason = f"loops over blocks of about {units:.0f} steps, too long to trace"
            raise NotStreamable([Blocker("it", "the model", reason, "Use shorter blocks.")])
        self._least_length = max(round(_ENOUGH_TURNS * units), _ENOUGH_TURNS)
        return self.probe()

    def probe_longer(self) -> Probes:
        if self._least_length > _LONGEST_PROBE or self._options.sliding:
            reason = "shrinks time to a step or two at any length"
            raise NotStreamable([Blocker("it", "the model", reason, WINDOWED)]) from None
        self._least_length *= 4
        return self.probe()

    def _try_from(self, base: int) -> Probes | None:
        """None if the model has failed in a way that a longer input may mend."""
        for quantum, lengths in self._lengths_to_try(base):
            probes = self._new_probes()
            probes.quantum = quantum
            try:
                for units in lengths:
                    limit = _turn_limit(units) if self._may_shorten and units == base else None
                    taken = None if self.substitutions else self._taken.pop(units, None)
                    probes.probe(units, limit, taken)
                    self.shortest = min(self.shortest or units, units)
            except ModelFailed as error:
                failure = error
                if not self._model.fails_offline(error.args[0]):
                    break  # only tracing has failed, which is no sign that it wants multiples
            else:
                probes.longest_at_first = probes.longest
                return probes
        if self._options.longest and base == _SHORTEST_PROBE:  # a table of positions may be short
            return self._try_from(base // 4)
        if not self._may_take_longer(base, probes, failure):
            raise explained(failure, self._model) from failure.__cause__
        return None

    def _lengths_to_try(self, base: int) -> list[tuple[int, list[int]]]:
        """Sets of lengths, each with the number that they are all multiples of.

        The first set lies on, just past and just short of a round number, so that any rounding in
        the model shows. The second has multiples of the example, for a model that takes no others.
        """
        example = self._model.units
        if self._options.sliding:
            return [(example, [example])]
        if base < _SHORTEST_PROBE or self._has_loop:
            sets = [(1, [base, base + 1, 2 * base - 1])]
        else:
            sets = [(1, [base, 2 * base + 1, 3 * base - 1, base * 3 // 2 + 6])]
        if 3 * base >= example:
            sets.append((example, [round_up(base, example) * count for count in (1, 2, 3)]))
        if asked := self._options.probe_steps:
            for quantum, lengths in sets:
                lengths.append(round_up(asked, quantum))
        return sets

    def _may_take_longer(self, base: int, probes: Probes, failure: ModelFailed) -> bool:
        """Whether a model that has raised may only want a longer input."""
        if self._options.sliding:
            return False
        if 3 * base < self._model.units and not self._model.fails_offline():
            return True  # it takes the example, which is longer than what we tried
        error = failure.__cause__
        may_be_short = isinstance(error, AssertionError) or _TOO_SHORT.search(str(error))
        is_cheap = base < _SHORTEST_PROBE or base * self._model.values_per_unit < _CHEAP_PROBE
        return bool(may_be_short) and is_cheap and base <= _LONGEST_NEEDED and not probes.traces


def _turn_limit(units: int) -> TurnLimit:
    return TurnLimit(units, _MANY_TURNS, most_if_heavy=3)


def explained(failure: ModelFailed, model: TracedModel) -> HoplineError:
    """The error for the user, which blames the compiler if the model works offline."""
    cause = failure.__cause__
    if isinstance(cause, HoplineError):  # it names its own fix
        return HoplineError(str(cause))
    if cause and not model.fails_offline(failure.args[0]):  # only tracing has failed
        return NotStreamable([fault(cause)])
    return HoplineError(
        f"the model failed on an input of {failure.args[0]} steps: {type(cause).__name__}: "
        f"{cause}\nCheck the example's shape and time_axis, or a node's `layout` and `channels`. "
        "For a model that takes only windows of one length, pass sliding=True, or use a "
        "`windowed` node."
    )
