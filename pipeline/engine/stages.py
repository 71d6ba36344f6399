"""The two kinds of stage that an engine steps: a compiled region, and a host node."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, cast

import numpy as np

from hopline.backends.executor import Executor
from hopline.engine.failures import is_interrupt, node_failure
from hopline.engine.node_state import saved_arrays
from hopline.errors import HoplineError
from hopline.graph import registry
from hopline.graph.definition import Edge
from hopline.graph.node import Degradable, HostNode
from hopline.graph.spec import Spec, unit_rate
from hopline.plan.bound import Bound
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.runtime import migrations
from hopline.runtime.guard import Guard
from hopline.runtime.queue import StepQueue
from hopline.runtime.ramp import Ramp, Switch
from hopline.runtime.runner import Runner

RAMP_SECONDS = Fraction(1, 20)


def queue_for(spec: Spec) -> StepQueue:
    return StepQueue(spec.shape, np.dtype(spec.dtype))


class RegionStage:
    def __init__(self, plan: Plan, region: Region, slots: int, whole_files: bool) -> None:
        self._plan, self._slots = plan, slots
        self.region = region
        self.inputs, self.outputs = list(region.inputs), region.outputs
        streaming = plan.program_of(region, whole_files)
        self._chosen, executor = region.start(streaming, plan.backend_of(region, slots), slots)
        self.backend, self.runner = self._chosen.name, Runner(streaming, executor)
        self.lanes = self.runner.lanes
        self.finish, self.stop = self.runner.finish, self.runner.stop
        self.restore = self.runner.restore
        self.steps = region.solver_steps
        self._forms: dict[int, tuple[Region, StreamingProgram, Executor]] = {
            self.steps: (region, streaming, self.runner.executor)
        }
        marks = streaming.marks
        self._heaviest = max(
            region.nodes, key=lambda b: sum(marks[str(e)].multiply_adds for e in b.edges)
        )
        self.name = self._heaviest.name
        is_audio = [plan.spec(edge).kind == "audio" for edge in self.outputs]
        names = ", ".join(f"'{bound.name}'" for bound in region.nodes)
        self.runner.guard = Guard(
            f"node {names}" if len(region.nodes) == 1 else f"one of {names}", is_audio
        )

    def start(self, slot: int, seed: int) -> None:
        streaming, ramps = self.runner.streaming, {}
        for control in streaming.controls:
            rate = self.region.rate * streaming.program.inputs[control].size / streaming.hop
            ramps[control] = Ramp(self._plan.control_value(control), math.ceil(rate * RAMP_SECONDS))
        self.runner.start(slot, seed, ramps)

    def run(self, slots: Iterable[int] | None = None) -> None:
        try:
            self.runner.run(slots)
        except HoplineError:
            raise
        except (Exception, SystemExit) as error:  # of the backend, or of an operation left to torch
            raise node_failure(self._heaviest, error) from error

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        return self.runner.snapshot(slot)

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        gaining = [b.name for b in self.region.nodes if b.type in migrations.GAINED_STATE_SINCE_1]
        return migrations.region_from_version_1(old, now, self.runner.streaming, gaining)

    def prepare(self, steps: int) -> None:
        """Compile the form with at most this many solver steps, so that `use` need not."""
        if steps < self.region.solver_steps and steps not in self._forms:
            region = self.region.with_steps(steps)
            streaming = region.lowered(self._plan.hop)
            executor = region.start(streaming, self._chosen, self._slots)[1]
            self._forms[steps] = (region, streaming, executor)

    def use(self, steps: int) -> None:
        """State outside the solver carries over, and with it the overlap that crossfades."""
        steps = min(steps, self.region.solver_steps)
        if steps != self.steps:
            (old, before, _), (new, streaming, executor) = (
                self._forms[self.steps],
                self._forms[steps],
            )
            self.runner.switch(streaming, executor, _seeds(old, before, new, streaming))
            self.steps = steps


def _seeds(
    old: Region, before: StreamingProgram, new: Region, after: StreamingProgram
) -> dict[str, str]:
    """For each piece of state, the one it starts from: for a solver call, the nearest in time."""
    had = before.program.state
    seeds = {name: name for name, kind in after.program.state.items() if had.get(name) == kind}
    for was, now in zip(old.nodes, new.nodes, strict=True):
        if not isinstance(was.node, Degradable) or not isinstance(now.node, Degradable):
            continue
        solver, times = now.node.solver_plan(), np.array(was.node.solver_plan().call_times)
        names = [
            name for name in after.program.state if name.startswith(f"{now.name}.{solver.scope}")
        ]
        for name in names if times.size else ():
            module, _, count = name.rpartition("#")
            ours, theirs = (
                sum(other.startswith(f"{module}#") for other in state) for state in (names, had)
            )
            # What the calls share does not grow with them, and comes first.
            each = (ours - theirs) // (len(solver.call_times) - times.size or 1)
            shared = ours - each * len(solver.call_times)
            if int(count) >= shared:
                call, index = divmod(int(count) - shared, each)
                nearest = abs(times - solver.call_times[call]).argmin()
                seeds[name] = f"{module}#{shared + nearest * each + index}"
    return seeds


class HostLane:
    def __init__(self, bound: Bound, setting: Mapping[str, Any]) -> None:
        self.node = node = copy.deepcopy(cast(HostNode, bound.node))
        self.inputs = [queue_for(spec) for spec in bound.source_specs]
        self.outputs = [queue_for(spec) for spec in bound.outputs.values()]
        steps = math.ceil(bound.source_specs[0].rate * RAMP_SECONDS)
        values = {name: getattr(node, name) for name in registry.live_parameters(type(node))}
        self.ramps = {
            f"{bound.name}.{name}": Switch(x) if isinstance(x, str) else Ramp(float(x), steps)
            for name, x in values.items()
        }
        vars(node).update(setting, _ramps=self.ramps)
        self.ending, self.bad_values = False, 0


class HostStage:
    backend = "host"

    def __init__(self, bound: Bound, live: bool, whole_files: bool) -> None:
        self._bound, self.name = bound, bound.name
        self.setting: dict[str, Any] = {"runs_live": live, "runs_on_files": whole_files}
        """The attributes that tell each stream's copy of the node how it is run."""
        self.inputs: list[Edge] = list(bound.sources.values())
        self.outputs = bound.edges
        self.lanes: dict[int, HostLane] = {}
        rate = unit_rate(bound.source_specs)
        steps = [int(spec.rate / rate) for spec in bound.source_specs]
        hop = cast(HostNode, bound.node).hop_steps(bound.inputs)
        self._hops = [each * (math.lcm(hop, steps[0]) // steps[0]) for each in steps]
        self._steps = steps
        is_audio = [spec.kind == "audio" for spec in bound.outputs.values()]
        self._guard = Guard(f"node '{self.name}'", is_audio)

    def start(self, slot: int, seed: int) -> None:
        lane = HostLane(self._bound, self.setting)
        with self._bound.blamed():
            lane.node.open(self._bound.inputs)
        self.lanes[slot] = lane

    def stop(self, slot: int) -> None:
        if lane := self.lanes.pop(slot, None):
            try:
                lane.node.close()
            except (Exception, SystemExit) as error:
                raise node_failure(self._bound, error)._of_slot(slot) from error

    def finish(self, slot: int) -> None:
        self.lanes[slot].ending = True

    def run(self, slots: Iterable[int] | None = None) -> None:
        for slot in self.lanes if slots is None else slots:
            lane = self.lanes[slot]
            try:
                self._gather(lane)
                if lane.ending:
                    self._end(lane)
                elif not lane.node.in_step:
                    if any(map(len, lane.inputs)):
                        self._process(lane, [queue.take() for queue in lane.inputs])
                elif hops := min(
                    [len(q) // n for q, n in zip(lane.inputs, self._hops, strict=True)]
                ):
                    chunks = [
                        q.take(hops * n) for q, n in zip(lane.inputs, self._hops, strict=True)
                    ]
                    self._process(lane, chunks)
            except BaseException as error:
                if is_interrupt(error):
                    raise
                raise node_failure(self._bound, error)._of_slot(slot) from error

    def _gather(self, lane: HostLane) -> None:
        """Takes in what the node has finished elsewhere."""

    def _end(self, lane: HostLane) -> None:
        lane.ending, queues = False, list(zip(lane.inputs, self._steps, strict=True))
        if units := max(-(-len(queue) // steps) for queue, steps in queues):
            for queue, steps in queues if lane.node.in_step else ():
                queue.put_zeros(units * steps - len(queue))
            self._process(lane, [queue.take() for queue in lane.inputs])
        self._flush(lane)

    def _process(self, lane: HostLane, chunks: list[Array]) -> None:
        self._deliver(lane, lane.node.process(*chunks))

    def _flush(self, lane: HostLane) -> None:
        self._deliver(lane, lane.node.flush())

    def _deliver(self, lane: HostLane, result: Any) -> None:
        if result is None:
            return
        specs, chunks = self._bound.outputs.values(), self._bound.by_port(result)
        for index, (spec, chunk) in enumerate(zip(specs, chunks, strict=True)):
            if chunk.shape[:-1] != spec.shape:
                raise HoplineError(
                    f"it returned shape {chunk.shape}, but declares {spec}.\n"
                    "Return time last, or correct its output_specs."
                )
            steps, bad = self._guard.mended(index, np.asarray(chunk), warn=not lane.bad_values)
            lane.outputs[index].put(steps)
            if bad:
                lane.bad_values += bad
                self._recover(lane)

    def _recover(self, lane: HostLane) -> None:
        lane.node.recover()

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        has_gained = self._bound.type in migrations.GAINED_STATE_SINCE_1
        return migrations.host_from_version_1(old, now, has_gained)

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        lane = self.lanes[slot]
        kept = saved_arrays(lane.node, cast(HostNode, self._bound.node), strict)
        saved = {f"node/{name}": array for name, array in kept.items()}
        saved |= {f"control/{name}": ramp.snapshot() for name, ramp in lane.ramps.items()}
        return saved | {f"input/{i}": queue.peek(len(queue)) for i, queue in enumerate(lane.inputs)}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        lane = self.lanes[slot]
        lane.node.restore({name[5:]: x for name, x in saved.items() if name.startswith("node/")})
        for index, queue in enumerate(lane.inputs):
            queue.take()
            queue.put(saved[f"input/{index}"])
        for name, ramp in lane.ramps.items():
            ramp.restore(saved[f"control/{name}"])
