"""Streams chunks of any length through a change of rate, for any number of streams."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.program.value import FLOAT, INT, Array
from hopline.runtime.guard import Guard, non_finite_rows
from hopline.runtime.queue import StepQueue
from hopline.runtime.queue_bank import Block, QueueBank, rows_of
from hopline.runtime.ramp import Ramp
from hopline.sinc import RateChange, block_program

Padding = Literal["silence", "held", "offset"]
"""What a signal is taken to be past its ends: zero, its first or last value, or its DC offset."""

_OFFSET_DEVIATIONS = 4  # a mean that is further than this from zero is no part of the sound
_WHOLE_BLOCK = 4096  # outputs


@dataclass
class ResamplerSlot:
    """One stream's queues, named as every stage names them. The input's holds the filter's past."""

    slot: int
    inputs: list[StepQueue]
    outputs: list[StepQueue]
    has_ended: bool = False
    bad_values: int = 0
    ramps: dict[str, Ramp] = field(default_factory=dict)


class Resampler:
    """Steps a `block_program`, with a slot of its executor for each stream.

    All state is on the host, so a stream may take any of several executors at each step. The filter
    forgets a non-finite value by itself, so there is nothing to restart after one.
    """

    def __init__(
        self,
        change: RateChange,
        padding: Padding,
        executors: Sequence[Executor],
        guard: Guard | None = None,
    ) -> None:
        """`executors` differ in the length of their blocks, and the longest comes first."""
        self._change, self._padding, self._guard = change, padding, guard
        self._executors = [(each.outputs[0].shape[-1], each) for each in executors]
        slots, self._channels, _ = executors[0].outputs[0].shape
        self.bank = QueueBank((self._channels,), FLOAT, slots)
        """The slots' input queues."""
        self.slots: dict[int, ResamplerSlot] = {}
        self._made = np.zeros(slots, INT)  # the outputs so far, by slot
        for executor in executors:
            executor.active[:] = False

    def start(self, slot: int) -> ResamplerSlot:
        waiting, ready = self.bank.open(slot), StepQueue((self._channels,), FLOAT)
        waiting.put_zeros(self._change.reach - 1)
        self._made[slot] = 0
        self.slots[slot] = state = ResamplerSlot(slot, [waiting], [ready])
        return state

    def finish(self, slot: int) -> None:
        """No more will come. The padding makes the last outputs due."""
        state, reach = self.slots[slot], self._change.reach
        if self._received(slot):
            if not self._made[slot]:
                self._pad_start(state)
            last = state.inputs[0].peek()[:, -reach:]
            state.inputs[0].put(np.repeat(self._beyond(last[:, ::-1]), reach, 1))
        state.has_ended = True

    def _pad_start(self, state: ResamplerSlot) -> None:
        """Nothing is due until `reach` steps have come, so the padding can wait for those."""
        if not state.has_ended:
            steps, reach = state.inputs[0].peek(), self._change.reach
            steps[:, : reach - 1] = self._beyond(steps[:, reach - 1 : 2 * reach - 1])

    def _beyond(self, edge: Array) -> Array:
        """Each channel's padding, as a column. `edge` begins with the signal's outermost step."""
        if self._padding == "offset":
            mean, deviation = edge.mean(1, keepdims=True), edge.std(1, keepdims=True)
            return np.where(abs(mean) > _OFFSET_DEVIATIONS * deviation, mean, np.float32(0))
        return edge[:, :1] if self._padding == "held" else np.zeros_like(edge[:, :1])

    def run(self, slots: Iterable[int]) -> None:
        """Step these slots as a batch until none has outputs due, and queue those."""
        change, due, most = self._change, [], 0
        for slot in slots:
            state, made = self.slots[slot], self._made.item(slot)
            count = change.outputs_from(state.inputs[0].size, change.phase_after(made))
            if count > 0:
                due.append((state, made, made + count))
                most = max(most, count)
                if not made:
                    self._pad_start(state)
        while most > 0:
            # Take the longest block that will be full, or else the shortest.
            for length, executor in self._executors:  # noqa: B007
                if length <= most:
                    break
            due, most = self._step(due, executor, length), most - length

    def _step(
        self, due: list[tuple[ResamplerSlot, int, int]], executor: Executor, length: int
    ) -> list[tuple[ResamplerSlot, int, int]]:
        """Each slot comes with the outputs that it has made and is to reach. Returns the rest."""
        change, windows, rest = self._change, executor.inputs["steps"], []
        for state, made, _ in due:
            steps = state.inputs[0].peek(windows.shape[-1])
            windows[state.slot, :, : steps.shape[-1]] = steps
            executor.inputs["phase"][state.slot] = change.phase_after(made)
            executor.active[state.slot] = True
        executor.step()
        for state, made, goal in due:
            executor.active[state.slot], count = False, min(goal - made, length)
            state.outputs[0].put(self._sanitised(state, executor.outputs[0][state.slot, :, :count]))
            state.inputs[0].take(change.inputs_used(count, change.phase_after(made)))
            self._made[state.slot] = made + count
            if made + count < goal:
                rest.append((state, made + count, goal))
        return rest

    def ready(self, slots: Array) -> Array:
        """The slots that have outputs due. The bank must take blocks, here and in `step_block`."""
        phases = self._change.phase_after(self._made[slots])
        due: Array = slots[self._change.outputs_from(self.bank.sizes[slots], phases) > 0]
        return due

    def step_block(self, slots: Array) -> Block:
        """One step of slots that are `ready`. The output is lent until the next, and not queued."""
        change, bank, (length, executor) = self._change, self.bank, self._executors[-1]
        rows, made = rows_of(slots), self._made[slots]
        for slot in slots[made == 0].tolist():
            self._pad_start(self.slots[slot])
        phases = change.phase_after(made)
        counts = np.minimum(change.outputs_from(bank.sizes[slots], phases), length)
        width = min(int(bank.sizes[slots].max()), executor.inputs["steps"].shape[-1])
        executor.inputs["steps"][rows, :, :width] = bank.peek(slots, width)
        executor.inputs["phase"][rows], executor.active[rows] = phases, True
        executor.step()
        executor.active[rows] = False
        bank.drop(slots, change.inputs_used(counts, phases))
        self._made[rows] += counts
        steps = executor.outputs[0][rows]
        for row in non_finite_rows(steps):
            due = steps[row, :, : counts[row]]
            due[...] = self._sanitised(self.slots[slots.item(row)], due)
        return Block(slots, steps, counts)

    def _sanitised(self, state: ResamplerSlot, steps: Array) -> Array:
        if self._guard:
            steps, count = self._guard.sanitised(0, steps, warn=not state.bad_values)
            state.bad_values += count
        return steps

    def _received(self, slot: int) -> int:
        used = self._change.inputs_used(int(self._made[slot]), 0)
        return used + len(self.slots[slot].inputs[0]) - (self._change.reach - 1)

    def snapshot(self, slot: int) -> dict[str, Array]:
        """The padding counts as waiting only once the signal has begun."""
        received = self._received(slot)
        waiting = self.slots[slot].inputs[0].peek(None if received else 0)
        return {"waiting": waiting, "counts": np.array([received, self._made[slot]])}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        queue = self.slots[slot].inputs[0]
        received, self._made[slot] = saved["counts"]
        queue.replace(saved["waiting"])
        if not received:
            queue.put_zeros(self._change.reach - 1)


def resample_whole(signal: Array, change: RateChange, padding: Padding = "silence") -> Array:
    """A signal of (channels, steps), on the CPU."""
    count = _WHOLE_BLOCK // change.up * change.up or _WHOLE_BLOCK
    executor = choice.start("native", block_program(change, len(signal), count))
    resampler = Resampler(change, padding, [executor])
    state = resampler.start(0)
    state.inputs[0].put(signal)
    resampler.finish(0)
    resampler.run([0])
    return state.outputs[0].take().copy()
