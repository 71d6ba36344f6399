"""The stage that runs a compiled region."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from hopline.backends.executor import Executor
from hopline.engine.batched_stage import BatchedStage
from hopline.engine.failures import node_failure
from hopline.engine.solver_forms import (
    Form,
    Forms,
    LiveSteps,
    Steps,
    receptive_field,
    state_sources,
)
from hopline.errors import HoplineError
from hopline.plan.fusion import crossfaded_edges
from hopline.plan.new_weights import Retrace
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.value import Array
from hopline.runtime import migrations
from hopline.runtime.guard import Guard
from hopline.runtime.queue_bank import Block, QueueBank
from hopline.runtime.ramp import RAMP_SECONDS, Ramp
from hopline.runtime.runner import Runner
from hopline.runtime.saved_state import named_under
from hopline.runtime.slot_state import SlotState, frame_of

_CROSSFADE_SECONDS, _LONGEST_WARM_UP_SECONDS = Fraction(1, 100), Fraction(1, 4)
_FADING = "state/fading/"  # in a snapshot, before the state of the form that fades out


class RegionStage(BatchedStage):
    """Steps a region's Program through a `Runner`, for all slots as one batch.

    Each number of solver steps is a form with a runner of its own. A slot moves to a lighter form
    when its `steps` are lowered, and all slots do when a live run is overloaded.
    """

    def __init__(self, plan: Plan, region: Region, slots: int, whole_files: bool) -> None:
        self._region = region
        self.inputs, self.outputs = list(region.inputs), region.outputs
        streaming = plan.program_of(region, whole_files)
        chosen, executor = region.start(streaming, plan.backend_of(region, slots), slots)
        self.backend = chosen.name
        names = ", ".join(f"'{bound.name}'" for bound in region.nodes)
        subject = f"node {names}" if len(region.nodes) == 1 else f"one of {names}"
        guard = Guard(subject, [plan.spec(edge).kind == "audio" for edge in self.outputs])
        self.runner = Runner(streaming, executor, guard)
        """The runner of the full form, which is the one that the region opened with."""
        self.slots: dict[int, SlotState] = {}
        self.banks = [QueueBank(frame_of(port), port.dtype, slots) for port in streaming.inputs]
        self.takes_blocks = self.runner.takes_blocks and all(x.takes_blocks for x in self.banks)
        self.runners: dict[int, Runner] = {}
        """For each slot, the runner of the form that it is in now."""
        opened = tuple(solver.steps for solver in region.solvers.values())
        self.forms = Forms(Form(opened, region, self.runner), chosen, guard)
        self.crossfades = bool(crossfaded_edges(region))
        self.steps = max(opened, default=0)
        """The most solver steps that any slot may take now."""
        self._limits = {self.steps}  # every limit that `prepare` has been asked for
        self._former_hops = 0  # of the runners that new weights have replaced
        self._controls = [f"{node}.steps" for node in region.solvers]
        self._heaviest = max(
            region.nodes,
            key=lambda bound: sum(streaming.marks[str(x)].multiply_adds for x in bound.edges),
        )

    @property
    def executors(self) -> list[Executor]:
        """One for each form that is prepared."""
        return [form.runner.executor for form in self.forms.compiled()]

    @property
    def hops(self) -> int:
        return self._former_hops + sum(form.runner.hops for form in self.forms.compiled())

    def start(self, slot: int) -> None:
        streaming, ramps = self.runner.streaming, dict[str, Ramp]()
        for control, value in self._region.control_values(streaming).items():
            rate = self._region.rate * streaming.program.inputs[control].size / streaming.hop
            ramps[control] = Ramp(value, math.ceil(rate * RAMP_SECONDS))
        prepare = functools.partial(self._prepare_setting, slot)
        for control, solver in zip(self._controls, self._region.solvers.values(), strict=True):
            ramps[control] = steps = LiveSteps(control, solver.fewest_steps, solver.steps, prepare)
            steps.can_move &= not self.forms.has_refused
        self.slots[slot] = self.runner.start(slot, ramps=ramps, banks=self.banks)
        self.runners[slot] = self.runner

    def stop(self, slot: int) -> None:
        if self.slots.pop(slot, None):
            self.runners.pop(slot).stop(slot)

    def finish(self, slot: int) -> None:
        self.runners[slot].finish(slot)

    def run(self, slots: Sequence[int]) -> None:
        try:
            for runner, batch in self._by_runner(slots):
                runner.run(batch)
        except (Exception, SystemExit) as error:
            raise self.failure(error)  # noqa: B904

    def ready(self, slots: Array) -> Array:
        return self.runner.ready(slots, self.banks)

    def step(self, slots: Array) -> Iterator[list[Block]]:
        try:
            for runner, batch in self._by_runner(slots.tolist()):
                yield runner.step_block(np.array(batch), self.banks)
        except (Exception, SystemExit) as error:
            raise self.failure(error)  # noqa: B904

    def _by_runner(self, slots: Sequence[int]) -> Iterable[tuple[Runner, Sequence[int]]]:
        """Moves each slot to the form that it should be in, and gives the slots of each form."""
        if not self._controls:
            return [(self.runner, slots)]
        batches = defaultdict(list)
        for slot in slots:
            state = self.slots[slot]
            for control in self._controls:
                if (setting := state.ramps[control]).resting_at != setting.target:
                    self._follow_steps(state)
            batches[self.runners[slot]].append(slot)
        return batches.items()

    def failure(self, error: BaseException) -> HoplineError:
        """What to raise for an error of the backend, or of an operation that was left to torch."""
        return error if isinstance(error, HoplineError) else node_failure(self._heaviest, error)

    # Solver steps.

    def prepare(self, limit: int) -> bool:
        """Compile what `use` will need for this limit. Returns whether it can go that low."""
        self._limits = self._limits | {limit}
        form = self.forms.get(self._limited(self.forms.full.steps, limit))
        return form is not None and max(form.steps, default=None) == limit

    def prepare_all(self, up_to: float = math.inf) -> None:
        """Compile each number of steps now, so that no `set` has to wait for that."""
        fewest = min((x.fewest_steps for x in self._region.solvers.values()), default=0)
        for steps in range(fewest, max(self.forms.full.steps, default=0)):
            if steps > up_to or not self.forms.get(self._limited(self.forms.full.steps, steps)):
                return

    def use(self, limit: int) -> None:
        """From its next hop on, no slot takes more solver steps than this."""
        self.steps = min(limit, max(self.forms.full.steps, default=0))
        for state in self.slots.values():
            for control in self._controls:
                state.ramps[control].resting_at = None

    def _limited(self, steps: Steps, limit: int) -> Steps:
        solvers = zip(steps, self._region.solvers.values(), strict=True)
        return tuple(max(min(count, limit), solver.fewest_steps) for count, solver in solvers)

    def _prepare_setting(self, slot: int, values: Mapping[str, Any]) -> None:
        if state := self.slots.get(slot):
            asked = tuple(values.get(name, state.ramps[name].target) for name in self._controls)
            self._require_form(asked)
            for limit in self._limits:
                self.forms.get(self._limited(asked, limit))

    def _require_form(self, steps: Steps) -> Form:
        if form := self.forms.get(steps):
            return form
        raise HoplineError(
            f"{' and '.join(self._controls)} cannot change while it runs: the network looks ahead, "
            "so each call adds delay.\nMake it causal, or open another stream with those steps."
        )

    def _form_of(self, executor: Executor) -> Form:
        return next(form for form in self.forms.compiled() if form.runner.executor is executor)

    def _follow_steps(self, state: SlotState) -> None:
        """Move the slot to the form that it should be in. A crossfade has to end first."""
        if state.crossfade:
            return
        settings = [state.ramps[control] for control in self._controls]
        asked = tuple(int(x.target) for x in settings)  # once, as another thread may set them
        old = self._form_of(self.runners[state.slot].executor)
        new = self.forms.get(self._limited(asked, self.steps)) or old
        self._move(state.slot, old, new)
        if new is not old and self.crossfades and state.done > 0:
            start = state.done + self._warm_up(old, new)
            old.runner.fade_out(state, start, start + self._units(_CROSSFADE_SECONDS))
        for setting, steps in zip(settings, asked, strict=True):
            setting.resting_at = steps

    def _move(self, slot: int, old: Form, new: Form) -> None:
        if new is not old:
            old.runner.hand_over(slot, new.runner, state_sources(old, new))
            self.runners[slot] = new.runner

    def _warm_up(self, old: Form, new: Form) -> int:
        """The units for which the new form runs unheard, while added calls fill their caches.

        With fewer steps, each call finds a cache that suits it, and the saving should not wait.
        """
        if all(after <= before for before, after in zip(old.steps, new.steps, strict=True)):
            return 0
        return min(receptive_field(new.runner.streaming), self._units(_LONGEST_WARM_UP_SECONDS))

    def _units(self, seconds: Fraction) -> int:
        return math.ceil(seconds * self._region.rate)

    # New weights.

    def prepare_weights(self, node: str, path: str | Path, retrace: Retrace) -> Callable[[], None]:
        """Any thread may call this. What it returns swaps them in, and must run between hops."""
        return functools.partial(self._go_on_with, self.forms.with_weights(node, path, retrace))

    def _go_on_with(self, successors: list[Form]) -> None:
        for new in successors:
            old = self.forms.replace(new)
            self._former_hops += old.runner.hops
            for slot, state in self.slots.items():
                if self.runners[slot] is old.runner:
                    self._move(slot, old, new)
                if (fade := state.crossfade) and fade.executor is old.runner.executor:
                    new.runner.executor.write_state(slot, fade.executor.read_state(slot))
                    new.runner.fade_out(state, fade.start, fade.end)
        self.runner = self.forms.full.runner

    # Saved state.

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        runner, fade = self.runners[slot], self.slots[slot].crossfade
        saved = runner.snapshot(slot)
        if not self._controls:
            return saved
        saved["steps"] = np.array(self._form_of(runner.executor).steps)
        saved["crossfade"] = np.zeros(0, int)
        if fade:
            old_steps = self._form_of(fade.executor).steps
            saved["crossfade"] = np.array([fade.start, fade.end, *old_steps])
            saved |= {_FADING + name: x for name, x in fade.executor.read_state(slot).items()}
        return saved

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        if not self._controls:
            self.runner.restore(slot, saved)
            return
        form = self._saved_form(slot, saved["steps"].tolist())
        self._move(slot, self._form_of(self.runners[slot].executor), form)
        ours = ("steps", "crossfade", _FADING)
        form.runner.restore(slot, {n: x for n, x in saved.items() if not n.startswith(ours)})
        if saved["crossfade"].size:
            start, end, *steps = saved["crossfade"].tolist()
            fading = self._saved_form(slot, steps).runner
            fading.executor.write_state(slot, named_under(_FADING, saved))
            fading.fade_out(self.slots[slot], start, end)

    def _saved_form(self, slot: int, steps: list[int]) -> Form:
        for control, count in zip(self._controls, steps, strict=True):
            setting = self.slots[slot].ramps[control]
            assert isinstance(setting, LiveSteps)
            setting.checked(count)
        return self._require_form(tuple(steps))

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        gaining = [b.name for b in self._region.nodes if b.type in migrations.GAINED_STATE_SINCE_1]
        now = {**now, **self.runner.weight_records()}  # a lighter form may not use all weights
        new = migrations.region_from_version_1(old, now, self.runner.streaming, gaining)
        if self._controls:  # in version 1, a stream kept the steps that it opened with
            opened = self.forms.full.steps
            new |= {"steps": np.array(opened), "crossfade": np.zeros(0, int)}
            for control, count in zip(self._controls, opened, strict=True):
                new[f"control/{control}"] = np.array(count)
        return new
