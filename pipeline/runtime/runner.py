"""Streams chunks of any length through one fixed-shape step, for each of its slots."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from hopline.backends.executor import Executor
from hopline.errors import HoplineError, RunError
from hopline.program.length import UNKNOWN_END
from hopline.program.program import COUNTER
from hopline.program.streaming import Port, StreamingProgram, input_name
from hopline.program.value import Array
from hopline.runtime.queue import StepQueue
from hopline.runtime.ramp import Ramp


def _view(buffer: Array, port: Port) -> Array:
    """(slots, ..., time), with pairs of floats as complex numbers."""
    array = buffer.view(port.dtype)[..., 0] if port.dtype.kind == "c" else buffer
    return array if port.axis is None else np.moveaxis(array, port.axis + 1, -1)


def _queue(port: Port) -> StepQueue:
    frame = tuple(size for axis, size in enumerate(port.shape) if axis != port.axis)
    return StepQueue(frame, port.dtype)


class Lane:
    """One slot's side of a runner. Put steps into `inputs`; take results from `outputs`."""

    def __init__(self, streaming: StreamingProgram, seed: int, ramps: dict[str, Ramp]) -> None:
        self.inputs = [_queue(port) for port in streaming.inputs]
        self.outputs = [_queue(port) for port in streaming.outputs]
        self.seed, self.ramps = seed, ramps
        self.done = -streaming.preroll * streaming.hop  # units stepped so far
        self.end: int | None = None


class Runner:
    def __init__(self, streaming: StreamingProgram, executor: Executor) -> None:
        self.lanes: dict[int, Lane] = {}
        self.hops = 0
        self._attach(streaming, executor)

    def _attach(self, streaming: StreamingProgram, executor: Executor) -> None:
        self.streaming, self.executor = streaming, executor
        self._least = 1 if streaming.is_elastic else streaming.hop
        self._views = [
            _view(executor.inputs[input_name(index)], port)
            for index, port in enumerate(streaming.inputs)
        ]
        self._moving = [
            (index, port.steps // streaming.hop, self._views[index])
            for index, port in enumerate(streaming.inputs)
            if port.axis is not None
        ]
        self._results = list(map(_view, executor.outputs, streaming.outputs))
        self._warm = max(0, *(-(-y.delay // y.steps) * streaming.hop for y in streaming.outputs))
        executor.active[:] = False

    def start(self, slot: int, seed: int = 0, ramps: Mapping[str, Ramp] | None = None) -> Lane:
        self.executor.reset(slot)
        self.lanes[slot] = lane = Lane(self.streaming, seed, dict(ramps or {}))
        self._announce(slot)
        return lane

    def stop(self, slot: int) -> None:
        self.lanes.pop(slot, None)

    def _announce(self, slot: int) -> None:
        lane = self.lanes[slot]
        self.executor.inputs["seed"][slot] = lane.seed
        self.executor.inputs["end"][slot] = UNKNOWN_END if lane.end is None else lane.end
        for ramp in lane.ramps.values():
            ramp.forget_buffer()

    def set_static(self, slot: int, index: int, array: Array) -> None:
        self._views[index][slot] = array

    def finish(self, slot: int) -> None:
        """No more will come. Shorter inputs count as extended with zeros."""
        lane = self.lanes[slot]
        waiting = max(-(-len(lane.inputs[index]) // steps) for index, steps, _ in self._moving)
        lane.end = max(lane.done, 0) + waiting
        self._announce(slot)

    def _units_due(self, lane: Lane) -> int:
        hop = self.streaming.hop
        if lane.end is not None:
            owed = (
                lane.done * port.steps // hop - port.delay < port.length(lane.end)
                for port in self.streaming.outputs
            )
            return hop if any(owed) else 0
        waiting = min([len(lane.inputs[index]) // steps for index, steps, _ in self._moving])
        # The hops before the start wait for the first real one, and so for any static inputs.
        return 0 if waiting < self._least else min(waiting, hop)

    def run(self) -> None:
        """Step, all ready slots at once, until none is ready."""
        executor, flying = self.executor, deque[list[tuple[int, Lane, int, int]]]()
        while due := [
            (slot, lane, lane.done, units)
            for slot, lane in self.lanes.items()
            if (units := self._units_due(lane))
        ]:
            for slot, lane, _, units in due:
                self._load(slot, lane, units)
                executor.active[slot], lane.done = True, lane.done + units
            executor.submit()
            executor.active[:] = False
            self.hops += 1
            flying.append(due)
            if len(flying) == executor.depth:
                self._collect(flying.popleft())
        for batch in flying:
            self._collect(batch)

    def _collect(self, batch: list[tuple[int, Lane, int, int]]) -> None:
        self.executor.collect()
        for slot, lane, done, units in batch:
            self._unload(slot, lane, done, units)

    def is_in_step(self, lane: Lane) -> bool:
        """Whether a hop of its first input would give a hop of each output, and change no ramp."""
        for ramp in lane.ramps.values():
            if not ramp.is_at_rest:
                return False
        return lane.done >= self._warm and lane.end is None and not len(lane.inputs[0])

    def step_whole_hops(self, slots: list[int], hops: Array) -> Array:
        """For slots that are in step: no queue is touched, so each costs almost no Python."""
        rows, executor, hop = np.array(slots), self.executor, self.streaming.hop
        self._views[0][rows], executor.active[rows] = hops, True
        executor.step()
        executor.active[:] = False
        self.hops += 1
        for slot in slots:
            self.lanes[slot].done += hop
        return self._results[0][rows]  # type: ignore[no-any-return]

    def _load(self, slot: int, lane: Lane, units: int) -> None:
        for limit in self.streaming.limits:
            reached = lane.done + units if lane.end is None else lane.end
            if limit.length(reached) > limit.steps:
                raise RunError(
                    f"{limit.source}: the model's table of {limit.steps} positions has run out.\n"
                    "Reset the stream sooner, or use rotary or relative positions."
                )
        for index, steps, view in self._moving:
            given = lane.inputs[index].take(units * steps if lane.done >= 0 else 0)
            count = given.shape[-1]
            view[slot, ..., :count] = given
            if count < units * steps:
                view[slot, ..., count:] = 0
        for name, ramp in lane.ramps.items():
            buffer = self.executor.inputs[name][slot]
            ramp.fill(buffer, units * len(buffer) // self.streaming.hop)

    def _unload(self, slot: int, lane: Lane, done: int, units: int) -> None:
        hop = self.streaming.hop
        for port, result, queue in zip(
            self.streaming.outputs, self._results, lane.outputs, strict=True
        ):
            first, count = done * port.steps // hop - port.delay, units * port.steps // hop
            if lane.end is not None:
                count = max(min(count, port.length(lane.end) - first), 0)
            queue.put(result[slot, ..., max(-first, 0) : count])

    def switch(
        self, streaming: StreamingProgram, executor: Executor, sources: Mapping[str, str]
    ) -> None:
        """Go on in another form of the step. `sources` says which state seeds each new piece."""
        later = streaming.preroll - self.streaming.preroll
        for slot in self.lanes:
            old = self.executor.read_state(slot)
            state = {
                name: old[sources[name]] if name in sources else np.zeros(*kind)
                for name, kind in streaming.program.state.items()
            }
            if COUNTER in state:
                state[COUNTER] = state[COUNTER] + later
            executor.write_state(slot, state)
        self._attach(streaming, executor)
        for slot in self.lanes:
            self._announce(slot)

    def snapshot(self, slot: int) -> dict[str, Array]:
        """All that a lane needs to go on, on any backend."""
        lane = self.lanes[slot]
        saved = {f"state/{name}": x for name, x in self.executor.read_state(slot).items()}
        for index, queue in enumerate(lane.inputs):
            is_static = self.streaming.inputs[index].axis is None
            saved[f"input/{index}"] = (
                self._views[index][slot] if is_static else queue.peek(len(queue))
            )
        for name, ramp in lane.ramps.items():
            saved[f"control/{name}"] = ramp.snapshot()
        return saved | {"position": np.array([lane.done, lane.seed, self.streaming.hop])}

    def restore(self, slot: int, saved: Mapping[str, Any]) -> None:
        def kinds(arrays: Mapping[str, Array]) -> dict[str, Any]:
            return {name: x.shape for name, x in arrays.items() if name.startswith("state/")}

        now = self.snapshot(slot)
        same_names = set(saved) == set(now)
        if (
            not same_names
            or kinds(saved) != kinds(now)
            or saved["position"][2] != self.streaming.hop
        ):
            raise HoplineError(
                "this state was saved from another model, or with another hop.\n"
                "Open the stream as it was opened when the state was saved."
            )
        lane = self.start(slot, int(saved["position"][1]), self.lanes[slot].ramps)
        lane.done = int(saved["position"][0])
        self.executor.write_state(
            slot, {n: saved[f"state/{n}"] for n in self.executor.program.state}
        )
        for index, queue in enumerate(lane.inputs):
            if self.streaming.inputs[index].axis is None:
                self.set_static(slot, index, saved[f"input/{index}"])
            else:
                queue.put(saved[f"input/{index}"])
        for name, ramp in lane.ramps.items():
            ramp.restore(saved[f"control/{name}"])
