"""Streams chunks of any length through one fixed-shape step, for each of its slots."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hopline.backends.executor import Executor
from hopline.errors import HoplineError, RunError
from hopline.program.length import UNKNOWN_END
from hopline.program.program import COUNTER
from hopline.program.streaming import Port, StreamingProgram, input_name
from hopline.program.value import Array
from hopline.runtime.guard import Guard, has_run_away, peak_bound
from hopline.runtime.queue import StepQueue
from hopline.runtime.ramp import Ramp

_HOPS_BETWEEN_CHECKS = 16  # of state, where outputs are integers and so cannot show NaN
_SAME_WEIGHTS = 2e-5  # between their records: more than another machine's rounding makes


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
        self.origin = 0  # the unit at which the model last started
        self.bad_values = 0


class Runner:
    def __init__(self, streaming: StreamingProgram, executor: Executor) -> None:
        self.lanes: dict[int, Lane] = {}
        self.hops = 0
        self.guard: Guard | None = None
        self._suspects: set[int] = set()
        self._attach(streaming, executor)

    def _attach(self, streaming: StreamingProgram, executor: Executor) -> None:
        self.streaming, self.executor = streaming, executor
        self._least = 1 if streaming.is_stateless else streaming.hop
        self.views = [
            _view(executor.inputs[input_name(index)], port)
            for index, port in enumerate(streaming.inputs)
        ]
        self._moving = [
            (index, port.steps // streaming.hop, self.views[index])
            for index, port in enumerate(streaming.inputs)
            if port.axis is not None
        ]
        self.results = list(map(_view, executor.outputs, streaming.outputs))
        self._warm = max(0, *(-(-y.delay // y.steps) * streaming.hop for y in streaming.outputs))
        self._hides_nan = any(y.dtype.kind not in "fc" for y in streaming.outputs)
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
        self.executor.inputs["end"][slot] = (
            UNKNOWN_END if lane.end is None else max(lane.end - lane.origin, 0)
        )
        for ramp in lane.ramps.values():
            ramp.forget_buffer()

    def set_static(self, slot: int, index: int, array: Array) -> None:
        self.views[index][slot] = array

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

    def run(self, slots: Iterable[int] | None = None) -> None:
        """Step, all ready slots at once, until none is ready. `slots` are those that may be."""
        executor, flying = self.executor, deque[list[tuple[int, Lane, int, int]]]()
        lanes = self.lanes.items() if slots is None else [(s, self.lanes[s]) for s in slots]
        try:
            while due := [
                (slot, lane, lane.done, units)
                for slot, lane in lanes
                if (units := self._units_due(lane))
            ]:
                for slot, lane, _, units in due if self.streaming.limits else ():
                    self._check_limits(slot, lane, units)
                for slot, lane, _, units in due:
                    self._load(slot, lane, units)
                    executor.active[slot], lane.done = True, lane.done + units
                executor.submit()
                executor.active[:] = False
                self.hops += 1
                flying.append(due)
                while len(flying) == executor.depth or (flying and self._suspects):
                    self._collect(flying.popleft())
                self._restart_spoilt()
        finally:
            for batch in flying:
                self._collect(batch)
        self._restart_spoilt()

    def _collect(self, batch: list[tuple[int, Lane, int, int]]) -> None:
        self.executor.collect()
        for slot, lane, done, units in batch:
            self._unload(slot, lane, done, units)

    def is_in_step(self, lane: Lane) -> bool:
        """Whether a hop of its first input would give a hop of each output, and change no ramp."""
        for ramp in lane.ramps.values():
            if not ramp.is_at_rest:
                return False
        is_warm = lane.done >= lane.origin + self._warm
        return is_warm and lane.end is None and not len(lane.inputs[0])

    def checked(self, slot: int, result: Array) -> Array:
        """The first output, mended if it needs to be, and then the state too."""
        if not peak_bound(result) < math.inf:
            result = self._mended(slot, 0, result)
            self._restart_spoilt()
        return result

    def _check_limits(self, slot: int, lane: Lane, units: int) -> None:
        for limit in self.streaming.limits:
            reached = lane.done + units if lane.end is None else lane.end
            if limit.length(reached) > limit.steps:
                raise RunError(
                    f"{limit.source}: the model's table of {limit.steps} positions has run out.\n"
                    "Reset the stream sooner, or use rotary or relative positions."
                )._of_slot(slot)

    def _load(self, slot: int, lane: Lane, units: int) -> None:
        for index, steps, view in self._moving:
            given = lane.inputs[index].take(units * steps if lane.done >= 0 else 0)
            count = given.shape[-1]
            view[slot, ..., :count] = given
            if count < units * steps:
                view[slot, ..., count:] = 0
        for name, ramp in lane.ramps.items():
            if not ramp.is_at_rest:
                buffer = self.executor.inputs[name][slot]
                ramp.fill(buffer, units * len(buffer) // self.streaming.hop)

    def _unload(self, slot: int, lane: Lane, done: int, units: int) -> None:
        hop = self.streaming.hop
        for index, port in enumerate(self.streaming.outputs):
            first, count = done * port.steps // hop - port.delay, units * port.steps // hop
            if lane.end is not None:
                count = max(min(count, port.length(lane.end) - first), 0)
            skipped = max(-first, 0)
            if lane.origin:  # what comes before a fresh start means nothing
                unknown = max(min(lane.origin * port.steps // hop - first, count) - skipped, 0)
                lane.outputs[index].put_zeros(unknown)
                skipped += unknown
            steps = self.results[index][slot, ..., skipped:count]
            lane.outputs[index].put(self._mended(slot, index, steps))
        is_settled = self._hides_nan and lane.end is None and done > lane.origin + self._warm
        if self.guard and is_settled and not done // hop % _HOPS_BETWEEN_CHECKS:
            state = self.executor.read_state(slot).values()
            if count := sum(int(np.isnan(x).sum()) for x in state if x.dtype.kind == "f"):
                self._suspects.add(slot)
                lane.bad_values += count
                if lane.bad_values == count:
                    self.guard.warn()

    def _mended(self, slot: int, output: int, steps: Array) -> Array:
        if not self.guard:
            return steps
        lane = self.lanes[slot]
        steps, count = self.guard.mended(output, steps, warn=not lane.bad_values)
        if count:
            lane.bad_values += count
            self._suspects.add(slot)
        return steps

    def _restart_spoilt(self) -> None:
        """Such a model goes on as if its signal began here. The stream keeps its time."""
        while self._suspects:
            slot = self._suspects.pop()
            if slot in self.lanes and has_run_away(self.executor.read_state(slot).values()):
                lane = self.lanes[slot]
                lane.origin = lane.done + self.streaming.preroll * self.streaming.hop
                self.executor.reset(slot)
                self._announce(slot)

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
                self.views[index][slot] if is_static else queue.peek(len(queue))
            )
        for name, ramp in lane.ramps.items():
            saved[f"control/{name}"] = ramp.snapshot()
        saved |= {f"weights/{name}": np.array(x) for name, x in self.streaming.weights.items()}
        position = [lane.done, lane.seed, self.streaming.hop]
        return saved | {"position": np.array(position), "origin": np.array(lane.origin)}

    def _require_own(self, saved: Mapping[str, Array], now: Mapping[str, Array]) -> None:
        def shapes(arrays: Mapping[str, Array]) -> dict[str, Any]:
            return {n: x.shape if n.startswith("state/") else None for n, x in arrays.items()}

        if shapes(saved) != shapes(now) or saved["position"][2] != self.streaming.hop:
            raise HoplineError(
                "this state was saved from another model, or with another hop.\n"
                "Open the stream as it was opened when the state was saved."
            )
        for name in (name for name in now if name.startswith("weights/")):
            theirs, ours = saved[name], now[name]
            if theirs.shape != ours.shape or abs(theirs - ours).max() > _SAME_WEIGHTS:
                raise HoplineError(
                    "this state was saved from a model with other weights.\n"
                    "Load the weights that it was saved with, or start a new signal."
                )

    def restore(self, slot: int, saved: Mapping[str, Any]) -> None:
        self._require_own(saved, self.snapshot(slot))
        lane = self.start(slot, int(saved["position"][1]), self.lanes[slot].ramps)
        lane.done, lane.origin = int(saved["position"][0]), int(saved["origin"])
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
