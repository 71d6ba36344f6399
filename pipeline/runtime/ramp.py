"""A live parameter, moving to its newest value without a jump."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from hopline.program.value import Array

RAMP_SECONDS = Fraction(1, 20)


class Ramp:
    """Moves `value` to `target` in a straight line. Any thread may set `target` at any time."""

    def __init__(self, value: float, steps: int) -> None:
        """`steps` is how long a change takes."""
        self.value = self.target = value
        self.resting_at: float | None = None
        """The value that fills the whole of the last buffer, if there is one."""
        self._steps, self._slope, self._heading = max(steps, 1), 0.0, value
        self._counts = np.zeros(0, np.float32)

    def fill(self, buffer: Array, used: int) -> None:
        """Write the next values to the buffer, and move on by the first `used` of them."""
        target = self.target
        if target != self._heading:
            self._heading, self._slope = target, (target - self.value) / self._steps
        if self.value == target:
            if self.resting_at != target:
                buffer[:] = self.resting_at = target
            return
        if len(self._counts) != len(buffer):
            self._counts = np.arange(1, len(buffer) + 1, dtype=np.float32)
        low, high = sorted((self.value, target))
        np.multiply(self._counts, self._slope, out=buffer)
        buffer += self.value
        buffer.clip(low, high, out=buffer)
        self.value = min(max(self.value + self._slope * used, low), high)
        self.resting_at = None

    def forget_buffer(self) -> None:
        """The next `fill` gets another buffer, which it must write even if nothing has moved."""
        self.resting_at = None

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
