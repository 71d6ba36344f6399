"""The machine that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The passes read only `lanes` and `registers`. An emitter reads the rest."""

    triple: str
    """As LLVM names it, such as `x86_64-unknown-linux-gnu`."""
    cpu: str
    features: str
    """As LLVM lists them, such as `+avx2,+fma`."""
    lanes: int
    """How many float32 values a vector register holds."""
    registers: int
    """How many vector registers there are."""

    @classmethod
    def for_cpu(cls, triple: str, features: str = "", cpu: str = "generic") -> Target:
        """With the widest vectors that the features allow."""
        flags = features.split(",")
        if "+avx512f" in flags:
            lanes, registers = 16, 32
        elif "+avx" in flags or "+avx2" in flags:
            lanes, registers = 8, 16
        else:  # SSE, or NEON
            lanes, registers = 4, 16 if _is_x86(triple) else 32
        return cls(triple, cpu, features, lanes, registers)

    @property
    def is_x86(self) -> bool:
        return _is_x86(self.triple)

    @property
    def has_float16(self) -> bool:
        """Whether one instruction widens a vector of them."""
        return not self.is_x86 or "+f16c" in self.features.split(",")

    @property
    def sums_for_each_pair(self) -> int:
        """The sums that a pair of integer products needs. x86 adds both at once, and Arm cannot."""
        return 1 if self.is_x86 else 2


def _is_x86(triple: str) -> bool:
    return triple.startswith("x86_64")
