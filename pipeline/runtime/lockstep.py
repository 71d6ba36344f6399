"""A short cut past the queues, for many streams that each bring exactly one hop."""

from __future__ import annotations

from collections.abc import Sequence

from hopline.program.value import Array
from hopline.runtime.engine import Engine


class Lockstep:
    """It applies to a graph that is one region from one input to one output, at one rate."""

    def __init__(self, engine: Engine) -> None:
        self._engine, plan = engine, engine.plan
        self._input, self._output = next(iter(plan.inputs)), next(iter(plan.outputs))
        self.hop_shape: tuple[int, ...] | None = None
        if len(engine.stages) == len(engine.regions) == len(plan.inputs) == len(plan.outputs) == 1:
            self._runner = engine.regions[0].runner
            streaming, spec = self._runner.streaming, plan.inputs[self._input]
            steps = {port.steps for port in (*streaming.inputs, *streaming.outputs)}
            if (
                spec.kind == "audio"
                and len(steps) == len(streaming.outputs) == 1
                and not streaming.limits
            ):
                self.hop_shape = (spec.channels, *steps)

    def ready(self, slots: Sequence[int]) -> list[int]:
        """The places in `slots` of those that can take the short cut."""
        lanes, states, name = self._runner.lanes, self._engine.slots, self._output
        is_in_step = self._runner.is_in_step
        return [
            place
            for place, slot in enumerate(slots)
            if slot in lanes and is_in_step(lanes[slot]) and not len(states[slot].outputs[name])
        ]

    def push(self, slots: list[int], hops: Array) -> Array:
        steps, states = hops.shape[-1], self._engine.slots
        for slot in slots:
            states[slot].received[self._input] += steps
            states[slot].released[self._output] += steps
        return self._runner.step_whole_hops(slots, hops)
