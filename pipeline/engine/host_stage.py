"""The stage that runs a host node: plain Python over NumPy chunks."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, cast

import numpy as np

from hopline.engine.failures import is_interrupt, node_failure
from hopline.engine.node_state import saved_arrays
from hopline.errors import HoplineError
from hopline.graph import registry
from hopline.graph.node import HostNode
from hopline.graph.spec import Spec, unit_rate
from hopline.plan.bound import BoundNode
from hopline.program.value import Array
from hopline.runtime import migrations
from hopline.runtime.guard import Guard
from hopline.runtime.queue import StepQueue
from hopline.runtime.queue_bank import QueueBank
from hopline.runtime.ramp import RAMP_SECONDS, Ramp, Switch
from hopline.runtime.saved_state import named_under


def queue_for(spec: Spec) -> StepQueue:
    return StepQueue(spec.shape, np.dtype(spec.dtype))


def bank_for(spec: Spec, slots: int) -> QueueBank:
    return QueueBank(spec.shape, np.dtype(spec.dtype), slots)


@dataclass(frozen=True)
class RunMode:
    """How an engine runs. Each stream's copy of a host node gets these as attributes."""

    runs_live: bool
    runs_on_files: bool
    runs_in_pool: bool
    runs_on_backend: str
    runs_on_threads: int | None  # if the user gave a number


class HostSlotState:
    """One stream's own copy of a host node, with its queues and live parameters."""

    def __init__(self, bound: BoundNode, slot: int, mode: RunMode, banks: list[QueueBank]) -> None:
        self.slot = slot
        self.node = node = copy.deepcopy(cast(HostNode, bound.node))
        self.inputs = [bank.open(slot) for bank in banks]
        self.outputs = [queue_for(spec) for spec in bound.outputs.values()]
        self.ramps: dict[str, Ramp] = {}
        ramp_steps = math.ceil(bound.source_specs[0].rate * RAMP_SECONDS)
        for name in registry.live_parameters(type(node)):
            value = getattr(node, name)
            ramp = Switch(value) if isinstance(value, str) else Ramp(float(value), ramp_steps)
            self.ramps[f"{bound.name}.{name}"] = ramp
        vars(node).update(asdict(mode), _ramps=self.ramps)
        self.is_ending, self.bad_values = False, 0


class HostStage:
    """Cuts each slot's input into the chunks that the node asks for, and checks what it returns."""

    def __init__(self, bound: BoundNode, mode: RunMode, slots: int) -> None:
        self._bound, self._mode, self.name = bound, mode, bound.name
        self.inputs, self.outputs = list(bound.sources.values()), bound.edges
        self.slots: dict[int, HostSlotState] = {}
        self.banks = [bank_for(spec, slots) for spec in bound.source_specs]
        rate = unit_rate(bound.source_specs)
        self._steps_per_unit = [int(spec.rate / rate) for spec in bound.source_specs]
        first = self._steps_per_unit[0]
        units_per_hop = math.lcm(cast(HostNode, bound.node).hop_steps(bound.inputs), first) // first
        self._steps_per_hop = [steps * units_per_hop for steps in self._steps_per_unit]
        is_audio = [spec.kind == "audio" for spec in bound.outputs.values()]
        self._guard = Guard(f"node '{self.name}'", is_audio)

    def start(self, slot: int) -> None:
        state = HostSlotState(self._bound, slot, self._mode, self.banks)
        with self._bound.blamed():
            state.node.open(self._bound.inputs)
        self.slots[slot] = state

    def stop(self, slot: int) -> None:
        if state := self.slots.pop(slot, None):
            try:
                state.node.close()
            except (Exception, SystemExit) as error:
                raise node_failure(self._bound, error, slot) from error

    def finish(self, slot: int) -> None:
        self.slots[slot].is_ending = True

    def run(self, slots: Iterable[int]) -> None:
        for slot in slots:
            state = self.slots[slot]
            try:
                self._gather(state)
                if state.is_ending:
                    self._end(state)
                elif chunks := self._ready_chunks(state):
                    self._process(state, chunks)
            except BaseException as error:
                if is_interrupt(error):
                    raise
                raise node_failure(self._bound, error, slot) from error

    def _gather(self, state: HostSlotState) -> None:
        """Take in what the node has finished on another thread. Only a slow node has any."""

    def _ready_chunks(self, state: HostSlotState) -> list[Array]:
        """A chunk for each input, or an empty list if it is too early to call the node."""
        if not state.node.in_step:
            return [queue.take() for queue in state.inputs] if any(state.inputs) else []
        inputs = list(zip(state.inputs, self._steps_per_hop, strict=True))
        hops = min([len(queue) // steps for queue, steps in inputs])
        return [queue.take(hops * steps) for queue, steps in inputs] if hops else []

    def _end(self, state: HostSlotState) -> None:
        state.is_ending = False
        inputs = list(zip(state.inputs, self._steps_per_unit, strict=True))
        if units := max(math.ceil(len(queue) / steps) for queue, steps in inputs):
            if state.node.in_step:
                for queue, steps in inputs:
                    queue.put_zeros(units * steps - len(queue))
            self._process(state, [queue.take() for queue in state.inputs])
        self._flush(state)

    def _process(self, state: HostSlotState, chunks: list[Array]) -> None:
        self._deliver(state, state.node.process(*chunks))

    def _flush(self, state: HostSlotState) -> None:
        self._deliver(state, state.node.flush())

    def _recover(self, state: HostSlotState) -> None:
        state.node.recover()

    def _deliver(self, state: HostSlotState, result: Any) -> None:
        if result is None:
            return
        specs, chunks = self._bound.outputs.values(), self._bound.by_port(result)
        for index, (spec, chunk) in enumerate(zip(specs, chunks, strict=True)):
            if chunk.shape[:-1] != spec.shape:
                raise HoplineError(
                    f"it returned shape {chunk.shape}, but declares {spec}.\n"
                    "Return time last, or correct its output_specs."
                )
            steps, bad = self._guard.sanitised(index, np.asarray(chunk), warn=not state.bad_values)
            state.outputs[index].put(steps)
            if bad:
                state.bad_values += bad
                self._recover(state)

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        has_gained = self._bound.type in migrations.GAINED_STATE_SINCE_1
        return migrations.host_from_version_1(old, now, has_gained)

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        state = self.slots[slot]
        kept = saved_arrays(state.node, cast(HostNode, self._bound.node), strict)
        saved = {f"node/{name}": array for name, array in kept.items()}
        saved |= {f"control/{name}": ramp.snapshot() for name, ramp in state.ramps.items()}
        saved |= {f"input/{index}": queue.peek() for index, queue in enumerate(state.inputs)}
        return saved

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        state = self.slots[slot]
        state.node.restore(named_under("node/", saved))
        for index, queue in enumerate(state.inputs):
            queue.replace(saved[f"input/{index}"])
        for name, ramp in state.ramps.items():
            ramp.restore(saved[f"control/{name}"])
