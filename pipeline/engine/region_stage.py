"""The stage that runs a compiled region."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from hopline.backends.executor import Executor
from hopline.engine.failures import node_failure
from hopline.errors import HoplineError
from hopline.graph.node import Degradable
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.runtime import migrations
from hopline.runtime.guard import Guard
from hopline.runtime.ramp import RAMP_SECONDS, Ramp
from hopline.runtime.runner import Runner


class _Form(NamedTuple):
    """The region, compiled for one number of solver steps."""

    region: Region
    streaming: StreamingProgram
    executor: Executor


class RegionStage:
    """Steps a region's Program through a `Runner`, for all slots as one batch.

    Under overload, a live run may switch it to a form with fewer solver steps.
    """

    def __init__(self, plan: Plan, region: Region, slots: int, whole_files: bool) -> None:
        self._plan, self._region = plan, region
        self.inputs, self.outputs = list(region.inputs), region.outputs
        streaming = plan.program_of(region, whole_files)
        self._chosen, executor = region.start(streaming, plan.backend_of(region, slots), slots)
        self.backend = self._chosen.name
        names = ", ".join(f"'{bound.name}'" for bound in region.nodes)
        subject = f"node {names}" if len(region.nodes) == 1 else f"one of {names}"
        is_audio = [plan.spec(edge).kind == "audio" for edge in self.outputs]
        self.runner = Runner(streaming, executor, Guard(subject, is_audio))
        self.slots = self.runner.slots
        self.steps = region.solver_steps
        """The solver steps of the form that is in use."""
        self._forms = {self.steps: _Form(region, streaming, executor)}
        self._heaviest = max(
            region.nodes,
            key=lambda bound: sum(streaming.marks[str(x)].multiply_adds for x in bound.edges),
        )

    @property
    def executors(self) -> list[Executor]:
        """One for each form that is prepared."""
        return [form.executor for form in self._forms.values()]

    def start(self, slot: int) -> None:
        streaming, ramps = self.runner.streaming, {}
        for control, value in self._region.control_values(streaming).items():
            rate = self._region.rate * streaming.program.inputs[control].size / streaming.hop
            ramps[control] = Ramp(value, math.ceil(rate * RAMP_SECONDS))
        self.runner.start(slot, ramps=ramps)

    def stop(self, slot: int) -> None:
        self.runner.stop(slot)

    def finish(self, slot: int) -> None:
        self.runner.finish(slot)

    def run(self, slots: Iterable[int]) -> None:
        try:
            self.runner.run(slots)
        except (Exception, SystemExit) as error:
            raise self.failure(error)  # noqa: B904

    def failure(self, error: BaseException) -> HoplineError:
        """What to raise for an error of the backend, or of an operation that was left to torch."""
        return error if isinstance(error, HoplineError) else node_failure(self._heaviest, error)

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        return self.runner.snapshot(slot)

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        self.runner.restore(slot, saved)

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        gaining = [b.name for b in self._region.nodes if b.type in migrations.GAINED_STATE_SINCE_1]
        return migrations.region_from_version_1(old, now, self.runner.streaming, gaining)

    def prepare(self, steps: int) -> None:
        """Compile the form with at most this many solver steps, so that `use` need not."""
        if steps < self._region.solver_steps and steps not in self._forms:
            region = self._region.with_steps(steps)
            streaming = region.lowered(self._plan.hop)
            _, executor = region.start(streaming, self._chosen, self.runner.executor.slots)
            self._forms[steps] = _Form(region, streaming, executor)

    def use(self, steps: int) -> None:
        """Switch to a prepared form. State outside the solver carries over, so nothing clicks."""
        steps = min(steps, self._region.solver_steps)
        if steps != self.steps:
            old, new = self._forms[self.steps], self._forms[steps]
            self.runner.switch(new.streaming, new.executor, _state_sources(old, new))
            self.steps = steps


def _state_sources(old: _Form, new: _Form) -> dict[str, str]:
    """For each piece of the new form's state, the piece of the old form's that it starts from.

    A solver calls its network several times, and each call has state of its own. A new call takes
    over the state of the old call that is nearest to it in the solver's time.
    """
    old_state, new_state = old.streaming.program.state, new.streaming.program.state
    sources = {name: name for name, kind in new_state.items() if old_state.get(name) == kind}
    for before, after in zip(old.region.nodes, new.region.nodes, strict=True):
        if not isinstance(before.node, Degradable) or not isinstance(after.node, Degradable):
            continue
        solver, old_times = after.node.solver_plan(), np.array(before.node.solver_plan().call_times)
        if not old_times.size:
            continue
        added_calls = len(solver.call_times) - old_times.size
        for name in new_state:
            if not name.startswith(f"{after.name}.{solver.scope}"):
                continue
            # A module's pieces are numbered: first those that all calls share, then each call's.
            module, _, number = name.rpartition("#")
            old_count = sum(other.startswith(f"{module}#") for other in old_state)
            new_count = sum(other.startswith(f"{module}#") for other in new_state)
            per_call = (new_count - old_count) // (added_calls or 1)
            shared = new_count - per_call * len(solver.call_times)
            if int(number) >= shared:
                call, index = divmod(int(number) - shared, per_call)
                nearest = abs(old_times - solver.call_times[call]).argmin()
                sources[name] = f"{module}#{shared + nearest * per_call + index}"
    return sources
