"""A region's compiled forms: one for each number of solver steps that its streams may ask for."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hopline.backends.choice import Choice
from hopline.errors import HoplineError
from hopline.plan import new_weights
from hopline.plan.new_weights import Retrace
from hopline.plan.region import Region
from hopline.program.operations import History
from hopline.program.program import Program
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array, Value
from hopline.runtime.guard import Guard
from hopline.runtime.ramp import Ramp
from hopline.runtime.runner import Runner

Steps: TypeAlias = tuple[int, ...]
"""A number for each of a region's solvers."""


class Form(NamedTuple):
    """A region as it is compiled for some numbers of solver steps, ready to run."""

    steps: Steps
    region: Region
    runner: Runner


class Forms:
    """Compiles each form when it is first asked for, on whichever thread asks."""

    def __init__(self, full: Form, chosen: Choice, guard: Guard) -> None:
        self.full, self._chosen, self._guard = full, chosen, guard
        self._compiled: dict[Steps, Form | None] = {full.steps: full}
        self._compiling = threading.Lock()
        self._newest = full.region  # it names the weights that were loaded last

    def compiled(self) -> list[Form]:
        return [form for form in [*self._compiled.values()] if form]

    @property
    def has_refused(self) -> bool:
        """Whether a form that was asked for has turned out to have another delay."""
        return any(form is None for form in [*self._compiled.values()])

    def get(self, steps: Steps) -> Form | None:
        """None if no stream could switch to it, since its output would have another delay."""
        if steps not in self._compiled:
            with self._compiling:
                if steps not in self._compiled:
                    self._compiled[steps] = self._compile(steps)
        return self._compiled[steps]

    def _compile(self, steps: Steps) -> Form | None:
        full, region = self.full.runner, _with_steps(self._newest, steps)
        streaming = region.lowered(Fraction(full.streaming.hop) / region.rate)
        if (streaming.hop, streaming.outputs) != (full.streaming.hop, full.streaming.outputs):
            return None
        _, executor = region.start(streaming, self._chosen, full.executor.slots)
        executor.threads = full.executor.threads
        return Form(steps, region, Runner(streaming, executor, self._guard))

    def with_weights(self, node: str, path: str | Path, retrace: Retrace) -> list[Form]:
        """A successor for each form, to `replace` it with. Later forms get these weights too."""
        with self._compiling:
            newest, successors = new_weights.with_weights(self._newest, node, path), []
            for steps, _, runner in self.compiled():
                region = _with_steps(newest, steps)
                ready = new_weights.ready_to_run(region, runner, self._chosen, retrace)
                successor = Runner(*ready, self._guard)
                successor.executor.threads = runner.executor.threads
                successors.append(Form(steps, region, successor))
            self._newest = newest
        return successors

    def replace(self, form: Form) -> Form:
        """Puts it in the place of the form with the same steps, and returns that one."""
        former, self._compiled[form.steps] = self._compiled[form.steps], form
        assert former is not None
        if former is self.full:
            self.full = form
        return former


def _with_steps(region: Region, steps: Steps) -> Region:
    return region.with_steps(dict(zip(region.solvers, steps, strict=True)))


class LiveSteps(Ramp):
    """One stream's `steps` for one solver. It has reached `resting_at` once its form is in use."""

    def __init__(
        self, name: str, fewest: int, most: int, prepare: Callable[[Mapping[str, Any]], None]
    ) -> None:
        """`prepare` compiles what some new values, by `node.parameter`, will need."""
        super().__init__(most, 1)
        self.name, self.fewest, self.most, self.prepare = name, fewest, most, prepare
        self.can_move = fewest < most
        """Whether it can take another value. If not, no terminal or studio offers it."""

    def checked(self, steps: int | None) -> int:
        if steps is None or not self.fewest <= steps <= self.most:
            raise HoplineError(
                f"{self.name} cannot be {steps}, since this stream opened with {self.most}.\n"
                f"Give {self.fewest} to {self.most}, or open a stream with more steps."
            )
        return steps

    def forget_buffer(self) -> None:
        """There is none to forget: the steps choose a Program, and are no input to it."""

    def snapshot(self) -> Array:
        return np.array(self.target)

    def restore(self, saved: Array) -> None:
        self.target, self.resting_at = self.checked(int(saved)), None


def state_sources(old: Form, new: Form) -> dict[str, str]:
    """For each piece of the new form's state, the piece of the old form's that it starts from.

    A solver calls its network several times, and each call has state of its own. A new call takes
    over the state of the old call that is nearest to it in the solver's time.
    """
    before, after = old.runner.streaming.program, new.runner.streaming.program
    sources = {name: name for name, kind in after.state.items() if before.state.get(name) == kind}
    for node, solver in new.region.solvers.items():
        old_times, times = np.array(old.region.solvers[node].call_times), solver.call_times
        if old_times.size in (0, len(times)):
            continue
        scope = f"{node}.{solver.scope}"
        old_pieces = _alike_pieces(before, scope)
        for kind, names in _alike_pieces(after, scope).items():
            # They come in order: first those that all calls share, and then each call's own.
            old_names = old_pieces.get(kind, [])
            per_call, rest = divmod(len(names) - len(old_names), len(times) - old_times.size)
            shared = len(names) - per_call * len(times)
            if rest or per_call < 0 or shared < 0:  # the network does other work at other times
                continue
            taken = old_names[:shared]
            for time in times:
                first = shared + per_call * abs(old_times - time).argmin()
                taken += old_names[first : first + per_call]
            sources |= zip(names, taken, strict=True)
    return sources


def _alike_pieces(program: Program, scope: str) -> dict[Any, list[str]]:
    """The names of the state under `scope`, by module and type, in the order of their making."""
    pieces = defaultdict(list)
    names = (name for name in program.state if name.startswith(scope))
    for name in sorted(names, key=lambda name: int(name.rpartition("#")[2])):
        pieces[name.rpartition("#")[0], program.state[name]].append(name)
    return pieces


def receptive_field(streaming: StreamingProgram) -> int:
    """How many units of the past reach the output through caches. Recurrences are not counted."""
    hops: dict[Value, float] = {}
    for value in streaming.program.values:
        hops[value] = max((hops[arg] for arg in value.args), default=0)
        if isinstance(value.op, History):
            hops[value] += value.op.steps / value.args[0].shape[value.op.axis]
    return math.ceil(streaming.hop * max(hops[output] for output in streaming.program.outputs))
