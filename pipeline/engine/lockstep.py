"""A short cut past the queues, for chunks that are whole hops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hopline.program.value import Array
from hopline.runtime.whole_hops import step_through, step_whole_hops

if TYPE_CHECKING:
    from hopline.engine.engine import Engine


class Lockstep:
    """It applies to a graph that is one region from one input to one output, at one rate."""

    def __init__(self, engine: Engine) -> None:
        self._slots, plan = engine.slots, engine.plan
        self._input, self._output = next(iter(plan.inputs)), next(iter(plan.outputs))
        self.hop_shape: tuple[int, ...] | None = None
        if len(engine.stages) == len(engine.regions) == len(plan.inputs) == len(plan.outputs) == 1:
            self._runner = engine.regions[0].runner
            streaming, spec = self._runner.streaming, plan.inputs[self._input]
            steps = {port.steps for port in (*streaming.inputs, *streaming.outputs)}
            if (
                spec.kind == engine.output_specs[self._output].kind == "audio"
                and len(steps) == len(streaming.outputs) == 1
                and not streaming.limits
            ):
                self.hop_shape = (spec.channels, *steps)
                self._least = 1 if streaming.is_stateless else self.hop_shape[1]

    def _is_ready(self, slot: int) -> bool:
        lane = self._runner.lanes.get(slot)
        return (
            lane is not None
            and self._runner.is_in_step(lane)
            and not len(self._slots[slot].outputs[self._output])
        )

    def _count(self, slot: int, steps: int) -> None:
        state = self._slots[slot]
        state.received[self._input] += steps
        state.released[self._output] += steps

    def ready(self, slots: Sequence[int]) -> list[int]:
        """The places in `slots` of those that can take the short cut."""
        return [place for place, slot in enumerate(slots) if self._is_ready(slot)]

    def push(self, slots: list[int], hops: Array) -> Array:
        """One hop for each of many slots."""
        for slot in slots:
            self._count(slot, hops.shape[-1])
        return step_whole_hops(self._runner, slots, hops)

    def push_one(self, slot: int, samples: Array) -> Array | None:
        """Any whole hops for one slot, as (channels, n). None if it cannot take the short cut."""
        assert self.hop_shape
        channels, steps = samples.shape
        if channels != self.hop_shape[0] or steps % self._least or not self._is_ready(slot):
            return None
        if steps > self.hop_shape[1] and self._runner.executor.depth > 1:
            return None  # the queues keep several hops in flight
        ready = step_through(self._runner, slot, samples)
        self._count(slot, ready.shape[1])
        return ready
