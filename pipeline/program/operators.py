"""Python's operators, for a Program's values, the compiler's signals and the CPU's vectors."""

from __future__ import annotations

from typing import Any, Self


class Operators:
    """Python's operators in terms of `apply`, which takes the name of a pointwise function."""

    def apply(self, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self.apply("add", self, other)

    def __sub__(self, other: Any) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply("mul", self, other)

    def __truediv__(self, other: Any) -> Self:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("div", other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self.apply("floordiv", self, other)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __lt__(self, other: Any) -> Self:
        return self.apply("lt", self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply("le", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply("le", other, self)

    def __and__(self, other: Any) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.apply("xor", self, other)

    def __invert__(self) -> Self:
        return self.apply("xor", self, True)

    def __rshift__(self, bits: int) -> Self:
        return self.apply("shift", self, bits)

    __radd__, __rmul__ = __add__, __mul__

    def map(self, op: str, *others: Any) -> Self:
        """Any function from `POINTWISE`, or a cast, by the dtype's name."""
        return self.apply(op, self, *others)

    def where(self, chosen: Any, otherwise: Any) -> Self:
        return self.apply("where", self, chosen, otherwise)

    def log(self) -> Self:
        return self.map("log")

    def sqrt(self) -> Self:
        return self.map("sqrt")

    def float(self) -> Self:
        return self.map("float32")
