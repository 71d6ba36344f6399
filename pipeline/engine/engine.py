"""Steps a plan's stages in order, for any number of slots, and moves steps between them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from hopline.engine.lockstep import Lockstep
from hopline.engine.slow_stage import SlowStage
from hopline.engine.stages import HostStage, RegionStage, queue_for
from hopline.graph.definition import Edge
from hopline.graph.node import HostNode, Source
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.value import Array
from hopline.runtime.queue import StepQueue
from hopline.runtime.ramp import Ramp


@dataclass
class Slot:
    """Every edge is a queue of time-aligned steps, so a join simply waits for its later branch."""

    outputs: dict[str, StepQueue]
    readers: dict[Edge, list[StepQueue]] = field(default_factory=dict)
    received: dict[str, int] = field(default_factory=dict)
    released: dict[str, int] = field(default_factory=dict)


class Engine:
    """Callers hold `lock` around each use."""

    def __init__(
        self, plan: Plan, slots: int = 1, whole_files: bool = False, live: bool = False
    ) -> None:
        self.plan, self.capacity, self.lock = plan, slots, threading.RLock()
        self.slots: dict[int, Slot] = {}
        self.stages: list[RegionStage | HostStage] = []
        for stage in plan.stages:
            if isinstance(stage, Region):
                self.stages.append(RegionStage(plan, stage, slots, whole_files))
            elif isinstance(stage.node, HostNode):
                kind = SlowStage if live and stage.node.slow else HostStage
                self.stages.append(host := kind(stage, live, whole_files))
                host.setting |= {"runs_in_pool": slots > 1, "runs_on_backend": plan.backend}
        self.regions = [stage for stage in self.stages if isinstance(stage, RegionStage)]
        self.seconds = [0.0] * len(self.stages)  # spent in each stage so far
        self.output_specs = {name: sink.outputs["out"] for name, sink in plan.outputs.items()}
        origins: dict[str, set[str]] = {}
        for name, bound in plan.nodes.items():
            upstream = (origins[edge.node] for edge in bound.sources.values())
            origins[name] = {name} if isinstance(bound.node, Source) else set().union(*upstream)
        self._ratios: dict[str, dict[str, Fraction]] = {}
        for name, spec in self.output_specs.items():
            # Pictures do not run on for sound that only their captions came from.
            filmed = {x for x in origins[name] if plan.inputs[x].kind == spec.kind == "video"}
            self._ratios[name] = {
                x: spec.rate / plan.inputs[x].rate for x in filmed or origins[name]
            }
        self.lockstep = Lockstep(self)

    def start(self, slot: int, seed: int = 0) -> None:
        with ExitStack() as undo:
            for stage in self.stages:
                stage.start(slot, seed)
                undo.callback(stage.stop, slot)
            undo.pop_all()
        outputs = {name: queue_for(spec) for name, spec in self.output_specs.items()}
        self.slots[slot] = Slot(
            outputs, {}, dict.fromkeys(self.plan.inputs, 0), dict.fromkeys(outputs, 0)
        )
        self._connect(slot)

    def _connect(self, slot: int) -> None:
        readers, outputs = self.slots[slot].readers, self.slots[slot].outputs
        readers.clear()
        wiring = [(sink.sources["in"], outputs[name]) for name, sink in self.plan.outputs.items()]
        for stage in self.stages:
            wiring += zip(stage.inputs, stage.lanes[slot].inputs, strict=True)
        for edge, queue in wiring:
            readers.setdefault(edge, []).append(queue)

    def stop(self, slot: int) -> None:
        """Every node is closed, even if one fails to."""
        self.slots.pop(slot, None)
        with ExitStack() as closing:
            for stage in self.stages:
                closing.callback(stage.stop, slot)

    def put(self, slot: int, name: str, samples: Array) -> None:
        state = self.slots[slot]
        state.received[name] += samples.shape[-1]
        for queue in state.readers[name, "out"]:  # type: ignore[index]
            queue.put(samples)

    def run(self, slots: Sequence[int] | None = None, ending: bool = False) -> None:
        """`slots` are those that were given something. By default, all are looked at."""
        slots = [*self.slots] if slots is None else slots
        for index, stage in enumerate(self.stages):
            began = time.perf_counter()
            for slot in slots if ending else ():
                stage.finish(slot)
            stage.run(slots)
            for slot in slots:
                for edge, queue in zip(stage.outputs, stage.lanes[slot].outputs, strict=True):
                    if len(queue):
                        steps = queue.take()
                        for reader in self.slots[slot].readers.get(edge, ()):
                            reader.put(steps)
            self.seconds[index] += time.perf_counter() - began

    def length_due(self, slot: int, name: str) -> int:
        """An output lasts as long as the longest input that reaches it."""
        received = self.slots[slot].received
        ratios = self._ratios[name].items()
        return max(-(-received[source] * r.numerator // r.denominator) for source, r in ratios)

    def take(self, slot: int, name: str, count: int | None = None) -> Array:
        """What is ready, as a view that holds until the next step."""
        state = self.slots[slot]
        due = self.length_due(slot, name) - state.released[name]
        if self.output_specs[name].kind == "events":  # the last ones come after the end
            due, count = len(state.outputs[name]), None
        steps = state.outputs[name].take(due if count is None else min(count, due))
        state.released[name] += steps.shape[-1]
        return steps

    def finish(self, slot: int) -> None:
        self.run([slot], ending=True)
        state = self.slots[slot]
        for name, queue in state.outputs.items():
            queue.put_zeros(max(self.length_due(slot, name) - state.released[name] - len(queue), 0))

    def wait_in_steps(self, name: str) -> int:
        """Where there are pictures, all outputs wait alike, so that sound keeps time with them."""
        has_video = any(spec.kind == "video" for spec in self.output_specs.values())
        wait = self.plan.latency_of(name).wait + self.plan.held_for(name) * has_video
        return math.ceil(wait * self.output_specs[name].rate)

    def ramps(self, slot: int) -> dict[str, Ramp]:
        return {
            name: ramp for stage in self.stages for name, ramp in stage.lanes[slot].ramps.items()
        }

    @property
    def slow_node_drops(self) -> int:
        return sum(stage.drops for stage in self.stages if isinstance(stage, SlowStage))

    @property
    def hop(self) -> Fraction:
        """In seconds: the graph's longest, or a typical block where every node takes any."""
        steps = (1 / spec.rate for spec in self.plan.inputs.values())
        return self.plan.latency.hop or max(Fraction(1, 100), *steps)

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        """If `strict`, it refuses what could not be restored from a file."""
        state = self.slots[slot]
        saved = {f"output/{name}": queue.peek(len(queue)) for name, queue in state.outputs.items()}
        saved |= {f"received/{name}": np.array(count) for name, count in state.received.items()}
        saved |= {f"released/{name}": np.array(count) for name, count in state.released.items()}
        for stage in self.stages:
            saved |= _filed_under(stage, stage.snapshot(slot, strict))
        return saved

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        """`now` is a snapshot of the slot that is to go on from `old`."""
        new = dict(old)
        for stage in self.stages:
            new |= _filed_under(stage, stage.from_version_1(_own(stage, old), _own(stage, now)))
        return new

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        state = self.slots[slot]
        for stage in self.stages:
            stage.restore(slot, _own(stage, saved))
        for name, queue in state.outputs.items():
            queue.take()
            queue.put(saved[f"output/{name}"])
        state.received = {name: int(saved[f"received/{name}"]) for name in state.received}
        state.released = {name: int(saved[f"released/{name}"]) for name in state.released}
        self._connect(slot)


def _filed_under(stage: RegionStage | HostStage, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{stage.outputs[0]}:{name}": array for name, array in arrays.items()}


def _own(stage: RegionStage | HostStage, saved: Mapping[str, Array]) -> dict[str, Array]:
    prefix = f"{stage.outputs[0]}:"
    return {name.removeprefix(prefix): x for name, x in saved.items() if name.startswith(prefix)}
