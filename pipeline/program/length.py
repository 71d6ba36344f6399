"""The exact offline length of a signal, as a function of the input's length."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from hopline.program.value import Value

UNKNOWN_END = 2**44  # the input's length until a flush; years at any rate


@dataclass(frozen=True)
class Length:
    """`(inner * scale + offset) // divisor`.

    `inner` is the input's length. With `parts`, it is the longest of those, or the shortest.
    """

    scale: int = 1
    offset: int = 0
    divisor: int = 1
    parts: tuple[Length, ...] = ()
    pick: str = "max"

    def __call__(self, steps: Any) -> Any:
        """Takes an integer, or a Program's value."""
        inner, *others = [part(steps) for part in self.parts] or [steps]
        for other in others:
            if isinstance(inner, Value):
                inner = inner.map(self.pick, other)
            else:
                inner = max(inner, other) if self.pick == "max" else min(inner, other)
        inner = inner * self.scale + self.offset
        return inner if self.divisor == 1 else inner // self.divisor

    def __str__(self) -> str:
        """As a formula of `n`, the input's length."""
        text = f"{self.pick}({', '.join(map(str, self.parts))})" if self.parts else "n"
        if self.scale != 1:
            text = f"{self.scale} * {text}"
        if self.offset:
            text += f" + {self.offset}" if self.offset > 0 else f" - {-self.offset}"
        return text if self.divisor == 1 else f"({text}) // {self.divisor}"

    def then(self, scale: int = 1, offset: int = 0, divisor: int = 1) -> Length:
        """This length, multiplied, shifted and divided once more."""
        if scale != 1 and self.divisor != 1:
            return Length(parts=(self,)).then(scale, offset, divisor)
        offset = self.offset * scale + offset * self.divisor
        scale, divisor = self.scale * scale, self.divisor * divisor
        common = math.gcd(scale, divisor)
        return Length(scale // common, offset // common, divisor // common, self.parts, self.pick)

    @staticmethod
    def extreme(pick: str, *lengths: Length) -> Length:
        distinct = tuple(dict.fromkeys(lengths))
        return distinct[0] if len(distinct) == 1 else Length(parts=distinct, pick=pick)
