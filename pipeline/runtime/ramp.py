"""A live parameter, moving to its newest value without a jump."""

from __future__ import annotations

import numpy as np

from hopline.program.value import Array


class Ramp:
    def __init__(self, value: float, steps: int) -> None:
        """`steps` is how long a change takes."""
        self.value = self.target = value
        self._steps, self._slope, self._heading = max(steps, 1), 0.0, value
        self._counts, self._filled = np.zeros(0, np.float32), False

    def fill(self, buffer: Array, used: int) -> None:
        """Write the next values, of which the first `used` count. `target` may change meanwhile."""
        target = self.target
        if target != self._heading:
            self._heading, self._slope = target, (target - self.value) / self._steps
        if self.value == target:
            if not self._filled:
                buffer[:], self._filled = target, True
            return
        if len(self._counts) != len(buffer):
            self._counts = np.arange(1, len(buffer) + 1, dtype=np.float32)
        low, high = sorted((self.value, target))
        np.multiply(self._counts, self._slope, out=buffer)
        buffer += self.value
        buffer.clip(low, high, out=buffer)
        self.value, self._filled = min(max(self.value + self._slope * used, low), high), False

    @property
    def is_at_rest(self) -> bool:
        """Whether the buffer that it last filled still holds."""
        return self._filled and self.value == self.target

    def forget_buffer(self) -> None:
        self._filled = False

    def snapshot(self) -> Array:
        return np.array([self.value, self.target, self._slope, self._heading])

    def restore(self, saved: Array) -> None:
        self.value, self.target, self._slope, self._heading = map(float, saved)


class Switch(Ramp):
    """A live parameter that is text. It changes at once."""

    def __init__(self, value: str) -> None:
        self.target = value  # type: ignore[assignment]

    def snapshot(self) -> Array:
        return np.array(self.target)

    def restore(self, saved: Array) -> None:
        self.target = saved.item()
