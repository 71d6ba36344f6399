"""The shortest way through, for a lone stream on `native` whose chunks keep one length."""

from __future__ import annotations

from typing import Any

from hopline.backends.cpu import through
from hopline.backends.cpu.executor import CpuExecutor
from hopline.engine.engine import Engine
from hopline.engine.samples import LOUDEST
from hopline.program.value import FLOAT, Array


class Express:
    """`shape` is that of the chunks which it takes. Whatever else touches the stream clears it."""

    def __init__(self, engine: Engine, executor: CpuExecutor) -> None:
        self.shape: tuple[int, ...] | None = None
        self._code, self._executor = through.machine_code(LOUDEST), executor
        self._runner, self._state = engine.regions[0].runner, engine.slots[0]
        (self._input,), (self._output,) = engine.plan.inputs, engine.plan.outputs
        self._count = self._last_count = 0
        self._hop = self._runner.streaming.inputs[0].steps

    def expect(self, shape: tuple[int, ...]) -> None:
        """After such a chunk went through in lockstep."""
        count, self._last_count, last = shape[-1], shape[-1], self._last_count
        if count != last or not count:
            return
        if count != self._count:
            self._through, self._count = through.Through(self._code, self._executor, count), count
        self._run, self._given, made = self._through.run, self._through.given, self._through.made
        self._made, self._lane = (
            made[0] if len(shape) == len(made) == 1 else made,
            self._runner.lanes[0],
        )
        self.shape = shape  # before the check, so that a `set` from another thread is not lost
        if not self._runner.is_in_step(self._lane):
            self.shape = None

    def push(self, samples: Any) -> Array | None:
        if samples.dtype is not FLOAT:
            return None
        self._given[...] = samples
        if (status := self._run()) == through.REFUSED:
            return None
        count, state = status or self._count, self._state
        self._runner.hops += -(-count // self._hop)
        self._lane.done += count
        state.received[self._input] += count
        state.released[self._output] += count
        if status:
            self.shape = None
            return self._runner.checked(0, self._made[..., :count].copy())
        return self._made.copy()


def express_for(engine: Engine) -> Express | None:
    if engine.capacity > 1 or not engine.lockstep.hop_shape:
        return None
    executor = engine.regions[0].runner.executor
    return Express(engine, executor) if isinstance(executor, CpuExecutor) else None
