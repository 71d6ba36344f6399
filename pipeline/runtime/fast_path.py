"""Steps whole hops of streams that are steady, without the bookkeeping of the queues.

Between live chunks the CPU's caches go cold, and each NumPy call then costs as much as a small
model's hop. So this path makes as few calls as it can.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hopline.backends.executor import Executor
from hopline.backends.hop_loop import REFUSED
from hopline.program.streaming import StreamingProgram, input_name
from hopline.program.value import FLOAT, Array, Shape
from hopline.runtime.guard import LOUDEST, peak_bound
from hopline.runtime.recovery import Recovery
from hopline.runtime.slot_state import SlotState, warm_up

_LONGEST_CHUNK = 2**15  # steps. It bounds the buffers, and how long Ctrl-C may have to wait


class CutShort(Exception):
    """A hop's output was not finite. `made` is the chunk's output to the end of that hop."""

    def __init__(self, made: Array) -> None:
        self.made = made


class FastPath:
    """Steps steady slots of a Program that has one float32 input and one float32 output.

    A slot is *steady* when each hop in gives a whole hop out: the model's delay has passed, the
    signal has not ended, and no live parameter is moving. Every call checks that afresh, so
    nothing has to tell the fast path when a stream changes.
    """

    def __init__(self, streaming: StreamingProgram, executor: Executor, recovery: Recovery) -> None:
        self.hops = 0
        """How many times it has stepped the executor."""
        self._executor, self._recovery = executor, recovery
        self._hop, self._warm_up = streaming.hop, warm_up(streaming)
        self._inputs, self._outputs = executor.inputs[input_name(0)], executor.outputs[0]
        ports = (*streaming.inputs, *streaming.outputs)
        is_simple = len(ports) == 2 and all(port.dtype == FLOAT for port in ports)
        self.hop_shape = ports[0].shape if is_simple and not streaming.limits else None
        """The shape of one hop of input, or None if the fast path does not suit the Program."""
        self.takes_chunks = self.hop_shape is not None and all(
            len(port.shape) == 2 and port.axis == 1 and port.steps == self._hop for port in ports
        )
        """Whether `push_chunk` suits it too. Both ports must be (channels, hop)."""
        self._shortest = 1 if streaming.is_stateless else self._hop
        # A backend that overlaps its hops takes several of them sooner through the queues.
        self._longest = self._hop if executor.depth > 1 else max(_LONGEST_CHUNK, self._hop)
        self.chunk_steps = 0
        """The length of the last chunk that it took."""
        self._prepared_state: SlotState | None = None
        self._prepared_shape: Shape = ()
        if self.takes_chunks:
            self._loop = executor.hop_loop(LOUDEST)

    def is_steady(self, state: SlotState) -> bool:
        for ramp in state.ramps.values():
            if ramp.resting_at != ramp.target:
                return False
        is_plain = state.end is None and state.crossfade is None
        return is_plain and state.done >= state.origin + self._warm_up

    def fitting_steps(self, steps: int) -> int:
        """How many of so many steps one `push_chunk` can take."""
        steps = min(steps, self._longest)
        return steps - steps % self._shortest

    def push_chunk(self, state: SlotState, chunk: Array) -> Array | None:
        """Any whole hops for one slot, as (channels, n). A single channel may come as (n,).

        Returns None, and steps nothing, if the slot is not steady, or if the chunk does not fit,
        is too loud or holds NaN. Raises `CutShort` if it had to stop early.
        """
        if chunk.dtype != FLOAT or not self.is_steady(state):
            return None
        is_prepared = chunk.shape == self._prepared_shape and state is self._prepared_state
        if not is_prepared and not self._prepare(state, chunk.shape):
            return None
        self._given[...] = chunk
        if status := self._run():
            if status == REFUSED:
                return None
            raise self._cut_short(state, status)
        state.done += self.chunk_steps
        self.hops += self._chunk_hops
        return self._made.copy()

    def _prepare(self, state: SlotState, shape: Shape) -> bool:
        channels = self._inputs.shape[1]
        is_flat = len(shape) == channels == 1
        if not is_flat and shape[:-1] != (channels,):
            return False
        steps = shape[-1]
        if not steps or steps != self.fitting_steps(steps):
            return False
        self._run = self._loop.prepare(state.slot, steps)
        self._given, made = self._loop.given, self._loop.made
        self._made = made[0] if is_flat and len(made) == 1 else made
        self.chunk_steps, self._chunk_hops = steps, math.ceil(steps / self._hop)
        self._prepared_state, self._prepared_shape = state, shape
        return True

    def _cut_short(self, state: SlotState, steps: int) -> CutShort:
        state.done += steps
        self.hops += math.ceil(steps / self._hop)
        made = self._recovery.sanitised(state, 0, self._made[..., :steps].copy())
        self._recovery.restart_suspects()
        return CutShort(made)

    def push_hop(self, state: SlotState, hop: Array) -> Array:
        """One hop for one steady slot. Both arrays are laid out as their ports are."""
        return self._step_rows(state.slot, (state,), hop)

    def push_hops(self, states: Sequence[SlotState], hops: Array) -> Array:
        """The same for several steady slots, as one batch with a row for each."""
        return self._step_rows(np.array([state.slot for state in states]), states, hops)

    def _step_rows(self, rows: int | Array, states: Sequence[SlotState], hops: Array) -> Array:
        executor = self._executor
        self._inputs[rows] = hops
        executor.active[rows] = True
        try:
            executor.step()
        finally:
            executor.active[rows] = False
        self.hops += 1
        for state in states:
            state.done += self._hop
        made: Array = self._outputs[rows].copy()
        if not peak_bound(made) < math.inf:
            for state, row in zip(states, made.reshape(len(states), -1), strict=True):
                row[:] = self._recovery.sanitised(state, 0, row)
            self._recovery.restart_suspects()
        return made
