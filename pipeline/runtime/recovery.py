"""Keeps a stream going after its model has given NaN or infinity."""

from __future__ import annotations

import numpy as np

from hopline.backends.executor import Executor
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.runtime.guard import Guard, has_run_away
from hopline.runtime.slot_state import SlotState


class Recovery:
    """Replaces non-finite output by zeros, and restarts the models whose state has gone bad.

    Without a guard it does neither, so that verification sees what the Program really gives.
    """

    def __init__(
        self, streaming: StreamingProgram, executor: Executor, guard: Guard | None
    ) -> None:
        self._streaming, self._executor, self._guard = streaming, executor, guard
        self.suspects: set[SlotState] = set()
        """The slots that have given non-finite values since `restart_suspects` last ran."""

    def sanitised(self, state: SlotState, output: int, steps: Array) -> Array:
        if not self._guard:
            return steps
        steps, count = self._guard.sanitised(output, steps, warn=not state.bad_values)
        if count:
            state.bad_values += count
            self.suspects.add(state)
        return steps

    def inspect_state(self, state: SlotState) -> None:
        """Look for NaN in the model's state, for outputs that cannot show it, such as tokens."""
        if not self._guard:
            return
        arrays = self._executor.read_state(state.slot).values()
        if count := sum(int(np.isnan(x).sum()) for x in arrays if x.dtype.kind == "f"):
            is_first = not state.bad_values
            state.bad_values += count
            self.suspects.add(state)
            if is_first:
                self._guard.warn()

    def restart_suspects(self) -> None:
        """If a suspect's state is not finite, its model starts again as for a new signal.

        The stream's position is kept, so its output stays aligned with its input.
        """
        while self.suspects:
            state = self.suspects.pop()
            if has_run_away(self._executor.read_state(state.slot).values()):
                state.origin = state.done + self._streaming.preroll * self._streaming.hop
                self._executor.reset(state.slot)
                state.write_to(self._executor)
