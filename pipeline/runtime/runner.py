"""Streams chunks of any length through a Program, which takes only hops of one length."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hopline.backends.executor import Executor
from hopline.errors import RunError
from hopline.program.program import COUNTER
from hopline.program.streaming import Port, StreamingProgram, input_name
from hopline.program.value import Array
from hopline.runtime.crossfade import Crossfade
from hopline.runtime.fast_path import CutShort, FastPath
from hopline.runtime.guard import Guard, non_finite_rows
from hopline.runtime.queue_bank import Block, QueueBank, rows_of
from hopline.runtime.ramp import Ramp
from hopline.runtime.recovery import Recovery
from hopline.runtime.saved_state import require_same_model
from hopline.runtime.slot_state import SlotState, warm_up

_HOPS_BETWEEN_CHECKS = 16  # of state, where outputs are integers and so cannot show NaN

_Due = list[tuple[SlotState, int, int]]
"""The slots that can be stepped: each with its position, and how many units it has ready."""


class _Signal(NamedTuple):
    """An input that runs in time, and so is not static."""

    port: int
    steps_per_unit: int
    buffer: Array


def _time_last(buffer: Array, port: Port) -> Array:
    """A view of (slots, ..., time), with pairs of floats as complex numbers."""
    array = buffer.view(port.dtype)[..., 0] if port.dtype.kind == "c" else buffer
    return array if port.axis is None else np.moveaxis(array, port.axis + 1, -1)


class Runner:
    """Steps one Program for any number of streams, each in a slot of the executor.

    Each slot has a queue for every port. `run` cuts the input into hops, and trims the output so
    that it starts and ends exactly where the offline model's does. In between, while there is
    nothing to trim, it hands whole hops to the `fast_path`.
    """

    def __init__(
        self, streaming: StreamingProgram, executor: Executor, guard: Guard | None = None
    ) -> None:
        self.slots: dict[int, SlotState] = {}
        self._queued_hops = 0
        self.streaming, self.executor = streaming, executor
        self._recovery = Recovery(streaming, executor, guard)
        self.fast_path = FastPath(streaming, executor, self._recovery)
        self._fewest_units = 1 if streaming.is_stateless else streaming.hop
        self._inputs = [
            _time_last(executor.inputs[input_name(index)], port)
            for index, port in enumerate(streaming.inputs)
        ]
        self._signals = [
            _Signal(index, port.steps // streaming.hop, self._inputs[index])
            for index, port in enumerate(streaming.inputs)
            if port.axis is not None
        ]
        self._outputs = list(map(_time_last, executor.outputs, streaming.outputs))
        self._warm_up = warm_up(streaming)
        self._hides_nan = any(port.dtype.kind not in "fc" for port in streaming.outputs)
        self.takes_blocks = not streaming.limits and not self._hides_nan
        """Whether `step_block` suits the Program. Others need a look at each slot and hop."""
        executor.active[:] = False

    @property
    def hops(self) -> int:
        """How many times the executor has been stepped."""
        return self._queued_hops + self.fast_path.hops

    def start(
        self,
        slot: int,
        seed: int = 0,
        ramps: Mapping[str, Ramp] | None = None,
        banks: Sequence[QueueBank] = (),
    ) -> SlotState:
        self.stop(slot)
        self.executor.reset(slot)
        self.slots[slot] = state = SlotState(self.streaming, slot, seed, dict(ramps or {}), banks)
        state.write_to(self.executor)
        return state

    def stop(self, slot: int) -> None:
        if state := self.slots.pop(slot, None):
            self._recovery.suspects.discard(state)

    def set_static(self, slot: int, index: int, array: Array) -> None:
        self._inputs[index][slot] = array

    def finish(self, slot: int) -> None:
        """No more will come. Shorter inputs count as extended with zeros."""
        state = self.slots[slot]
        waiting = max(
            math.ceil(len(state.inputs[x.port]) / x.steps_per_unit) for x in self._signals
        )
        state.end = max(state.done, 0) + waiting
        state.write_to(self.executor)

    def run(self, slots: Iterable[int] | None = None) -> None:
        """Step all ready slots as a batch, until none is ready. `slots` are those to look at."""
        states = list(self.slots.values()) if slots is None else [self.slots[x] for x in slots]
        due = self._due(states)
        if self.fast_path.takes_chunks and self.executor.depth == 1:
            while due and self._take_fast_path(due):
                due = self._due(states)
        if not due:
            return
        recovery, in_flight = self._recovery, deque[_Due]()
        try:
            while due:
                self._submit(due)
                in_flight.append(due)
                # A restart needs the state as it is after every hop that was submitted.
                while len(in_flight) == self.executor.depth or (in_flight and recovery.suspects):
                    self._collect(in_flight.popleft())
                recovery.restart_suspects()
                due = self._due(states)
        finally:
            for batch in in_flight:
                self._collect(batch)
        recovery.restart_suspects()

    def _due(self, states: list[SlotState]) -> _Due:
        return [(state, state.done, units) for state in states if (units := self._units_due(state))]

    def _units_due(self, state: SlotState) -> int:
        hop = self.streaming.hop
        if state.end is not None:
            is_owed = (
                state.done * port.steps // hop - port.delay < port.length(state.end)
                for port in self.streaming.outputs
            )
            return hop if any(is_owed) else 0
        waiting = min([len(state.inputs[port]) // steps for port, steps, _ in self._signals])
        # The hops before the start wait for the first real one, and so for any static inputs.
        return 0 if waiting < self._fewest_units else min(waiting, hop)

    def _take_fast_path(self, due: _Due) -> bool:
        """Steps all these slots on the fast path, or none of them. Returns whether it did."""
        fast_path, hop = self.fast_path, self.streaming.hop
        states = [state for state, _, _ in due]
        if len(states) == 1:
            state, queue = states[0], states[0].inputs[0]
            try:
                made = fast_path.push_chunk(state, queue.peek(fast_path.fitting_steps(len(queue))))
            except CutShort as short:
                made = short.made
            if made is not None:
                queue.take(made.shape[-1])
                state.outputs[0].put(made)
            return made is not None
        if not all(units == hop and fast_path.is_steady(state) for state, _, units in due):
            return False
        hops = np.array([state.inputs[0].take(hop) for state in states])
        for state, made in zip(states, fast_path.push_hops(states, hops), strict=True):
            state.outputs[0].put(made)
        return True

    def ready(self, slots: Array, banks: Sequence[QueueBank]) -> Array:
        """The slots that can be stepped. All must have been started with `banks`, and not ended."""
        due: Array = slots[self._units_waiting(slots, banks) >= self._fewest_units]
        return due

    def _units_waiting(self, slots: Array, banks: Sequence[QueueBank]) -> Array:
        units = (banks[port].sizes[slots] // steps for port, steps, _ in self._signals)
        fewest: Array = functools.reduce(np.minimum, units)
        return fewest

    def step_block(self, slots: Array, banks: Sequence[QueueBank]) -> list[Block]:
        """One step of slots that are `ready`. The outputs are lent until the next, and not queued.

        The steady slots are loaded all at once. The others join the same step one by one.
        """
        hop, states = self.streaming.hop, [self.slots[slot] for slot in slots.tolist()]
        units = np.minimum(self._units_waiting(slots, banks), hop)
        is_steady = np.array([*map(self.fast_path.is_steady, states)])
        odd_rows = np.flatnonzero(~is_steady).tolist()
        odd = [(states[row], states[row].done, units.item(row)) for row in odd_rows]
        if len(odd) < len(states):
            self._load_block(slots[is_steady], units[is_steady], banks)
        self._submit(odd)
        for state, count in zip(states, (units * is_steady).tolist(), strict=True):
            state.done += count
        self._collect(odd)
        blocks, rows = [], rows_of(slots)
        for index, port in enumerate(self.streaming.outputs):
            steps, counts = self._outputs[index][rows], units * port.steps // hop
            for row in odd_rows:
                trimmed = states[row].outputs[index].take()
                counts[row] = count = trimmed.shape[-1]
                steps[row, ..., :count] = trimmed
            for row in non_finite_rows(steps):
                made = steps[row, ..., : counts[row]]
                made[...] = self._recovery.sanitised(states[row], index, made)
            blocks.append(Block(slots, steps, counts))
        self._recovery.restart_suspects()
        return blocks

    def _load_block(self, slots: Array, units: Array, banks: Sequence[QueueBank]) -> None:
        rows, most_units = rows_of(slots), int(units.max())
        for port, steps_per_unit, buffer in self._signals:
            width = most_units * steps_per_unit
            buffer[rows, ..., :width] = banks[port].peek(slots, width)
            banks[port].drop(slots, units * steps_per_unit)
        self.executor.active[rows] = True

    def _submit(self, due: _Due) -> None:
        if self.streaming.limits:
            for state, _, units in due:
                self._check_limits(state, units)
        try:
            for state, _, units in due:
                self._load(state, units)
                if state.crossfade:
                    state.crossfade.step(self.executor)
                self.executor.active[state.slot] = True
                state.done += units
            self.executor.submit()
        finally:  # or after Ctrl-C, the next step would take these slots too, whoever has them then
            self.executor.active[:] = False
        self._queued_hops += 1

    def _collect(self, batch: _Due) -> None:
        self.executor.collect()
        for state, position, units in batch:
            self._unload(state, position, units)

    def _check_limits(self, state: SlotState, units: int) -> None:
        reached = state.done + units if state.end is None else state.end
        for limit in self.streaming.limits:
            if limit.length(reached) > limit.steps:
                raise RunError(
                    f"{limit.source}: the model's table of {limit.steps} positions has run out.\n"
                    "Reset the stream sooner, or use rotary or relative positions.",
                    slot=state.slot,
                )

    def _load(self, state: SlotState, units: int) -> None:
        slot = state.slot
        for port, steps_per_unit, buffer in self._signals:
            wanted = units * steps_per_unit
            given = state.inputs[port].take(wanted if state.done >= 0 else 0)
            count = given.shape[-1]
            buffer[slot, ..., :count] = given
            if count < wanted:
                buffer[slot, ..., count:] = 0
        for name, ramp in state.ramps.items():
            if ramp.resting_at != ramp.target and name in self.streaming.controls:
                values = self.executor.inputs[name][slot]
                ramp.fill(values, units * len(values) // self.streaming.hop)

    def _unload(self, state: SlotState, position: int, units: int) -> None:
        """Queue the steps of one hop's output that lie inside the signal."""
        hop, made = self.streaming.hop, [output[state.slot] for output in self._outputs]
        if state.crossfade:
            made = state.crossfade.mixed(made, position, hop)
            if position + units >= state.crossfade.end:
                state.crossfade = None
        for index, port in enumerate(self.streaming.outputs):
            first = position * port.steps // hop - port.delay
            count = units * port.steps // hop
            if state.end is not None:
                count = max(min(count, port.length(state.end) - first), 0)
            skipped = max(-first, 0)
            if state.origin:  # a model that has restarted gives nothing useful until its delay ends
                restart = state.origin * port.steps // hop
                unknown = max(min(restart - first, count) - skipped, 0)
                state.outputs[index].put_zeros(unknown)
                skipped += unknown
            steps = made[index][..., skipped:count]
            state.outputs[index].put(self._recovery.sanitised(state, index, steps))
        if self._hides_nan and position // hop % _HOPS_BETWEEN_CHECKS == 0:
            # Outside the signal, state may hold NaN that does no harm.
            is_inside = state.end is None and position > state.origin + self._warm_up
            if is_inside:
                self._recovery.inspect_state(state)

    def hand_over(self, slot: int, other: Runner, sources: Mapping[str, str]) -> None:
        """The slot goes on in another form of the Program, which has the same hop and ports.

        `sources` names, for each piece of the new state, the old piece that it starts from.
        """
        state, streaming = self.slots[slot], other.streaming
        old = self.executor.read_state(slot)
        new = {
            name: old[sources[name]] if name in sources else np.zeros(*kind)
            for name, kind in streaming.program.state.items()
        }
        if state.done <= 0:  # nothing has been stepped, so the new form takes its own preroll
            state.done = -streaming.preroll * streaming.hop
        if COUNTER in new:
            hops = (state.done - state.origin) // streaming.hop
            new[COUNTER] = np.array(hops + streaming.preroll)
        self.stop(slot)
        other.slots[slot] = state
        other.executor.write_state(slot, new)
        state.write_to(other.executor)

    def fade_out(self, state: SlotState, start: int, end: int) -> None:
        """For a slot that it has handed over: its own output fades between these positions."""
        state.crossfade = Crossfade(self.executor, self._outputs, state.slot, start, end)

    def weight_records(self) -> dict[str, Array]:
        """The part of a snapshot that says whose it is."""
        return {f"weights/{name}": np.array(x) for name, x in self.streaming.weights.items()}

    def snapshot(self, slot: int) -> dict[str, Array]:
        """All that a slot needs to go on, on any backend."""
        state = self.slots[slot]
        saved = {f"state/{name}": x for name, x in self.executor.read_state(slot).items()}
        for index, queue in enumerate(state.inputs):
            is_static = self.streaming.inputs[index].axis is None
            saved[f"input/{index}"] = self._inputs[index][slot] if is_static else queue.peek()
        for name, ramp in state.ramps.items():
            saved[f"control/{name}"] = ramp.snapshot()
        saved |= self.weight_records()
        position = [state.done, state.seed, self.streaming.hop]
        return saved | {"position": np.array(position), "origin": np.array(state.origin)}

    def restore(self, slot: int, saved: Mapping[str, Any]) -> None:
        """Go on from a snapshot. The slot keeps its queues, so whoever reads them need not know."""
        require_same_model(saved, self.snapshot(slot))
        state = self.slots[slot]
        state.done, state.seed, _ = map(int, saved["position"])
        state.origin, state.end, state.crossfade = int(saved["origin"]), None, None
        self.executor.reset(slot)
        self.executor.write_state(
            slot, {name: saved[f"state/{name}"] for name in self.executor.program.state}
        )
        for queue in state.outputs:
            queue.take()
        for index, queue in enumerate(state.inputs):
            if self.streaming.inputs[index].axis is None:
                self.set_static(slot, index, saved[f"input/{index}"])
            else:
                queue.replace(saved[f"input/{index}"])
        for name, ramp in state.ramps.items():
            ramp.restore(saved[f"control/{name}"])
        state.write_to(self.executor)
