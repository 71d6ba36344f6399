"""Steps all the hops of one chunk in a single call. The runtime's fast path is built on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from hopline.program.streaming import input_name
from hopline.program.value import FLOAT

if TYPE_CHECKING:
    from hopline.backends.executor import Executor

REFUSED = -1


class HopLoop:
    """Steps a Program from one float32 input of (channels, hop) to one output with the same hop.

    Call `prepare`. Then, for each chunk, fill `given`, call what `prepare` returned, and read
    `made`. That call returns:

    - 0, if all went well;
    - `REFUSED`, without stepping, if `given` holds NaN or a magnitude over `loudest`;
    - the number of steps that it made, if it stopped at a hop whose output is not all finite.

    This form is plain Python and suits every backend. A backend may offer a faster subclass.
    """

    def __init__(self, executor: Executor, loudest: float) -> None:
        self._executor, self._loudest = executor, loudest
        self._inputs, self._outputs = executor.inputs[input_name(0)], executor.outputs[0]
        self._channels_in, self._channels_out = self._inputs.shape[1], self._outputs.shape[1]
        self._memory = np.zeros(0, FLOAT)

    def prepare(self, slot: int, steps: int) -> Callable[[], int]:
        """Make `given` and `made` this long. Only a Program without state may end in mid-hop."""
        self._slot = slot
        size = (self._channels_in + self._channels_out) * steps
        if self._memory.size < size:
            self._memory = np.zeros(size, FLOAT)
        rows = self._memory[:size].reshape(-1, steps)
        self.given, self.made = rows[: self._channels_in], rows[self._channels_in :]
        return self._run

    def _run(self) -> int:
        if not abs(self.given).max() <= self._loudest:
            return REFUSED
        executor, slot = self._executor, self._slot
        hop_in, hop_out = self._inputs[slot], self._outputs[slot]
        steps: int = self.given.shape[-1]
        hop: int = hop_in.shape[-1]
        executor.active[slot] = True
        try:
            for start in range(0, steps, hop):
                count = min(steps - start, hop)
                hop_in[:, :count] = self.given[:, start : start + count]
                executor.step()
                self.made[:, start : start + count] = hop_out[:, :count]
                if not np.isfinite(hop_out[:, :count]).all():
                    return int(start + count)
        finally:
            executor.active[slot] = False
        return 0
