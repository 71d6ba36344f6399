"""The machines that a graph can be exported for. All run Linux."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass

from hopline.backends.cpu.machine import host_target
from hopline.codegen.target import Target
from hopline.errors import HoplineError, suggest

# Where the CPUID instruction shows each feature, as the driver's name for a register and a bit.
# Each table has what one of the standard levels of x86-64 adds to the last.
_BASIC, _STRUCTURED, _EXTENDED = "CPUID_1_ECX", "CPUID_7_EBX", "CPUID_EXTENDED_ECX"
_V2 = {
    "sse3": (_BASIC, 0),
    "ssse3": (_BASIC, 9),
    "cx16": (_BASIC, 13),
    "sse4.1": (_BASIC, 19),
    "sse4.2": (_BASIC, 20),
    "popcnt": (_BASIC, 23),
    "sahf": (_EXTENDED, 0),
}
_V3 = _V2 | {
    "fma": (_BASIC, 12),
    "movbe": (_BASIC, 22),
    "xsave": (_BASIC, 27),  # that the system has turned it on
    "avx": (_BASIC, 28),
    "f16c": (_BASIC, 29),
    "bmi": (_STRUCTURED, 3),
    "avx2": (_STRUCTURED, 5),
    "bmi2": (_STRUCTURED, 8),
    "lzcnt": (_EXTENDED, 5),
}
_V4 = _V3 | {
    "avx512f": (_STRUCTURED, 16),
    "avx512dq": (_STRUCTURED, 17),
    "avx512cd": (_STRUCTURED, 28),
    "avx512bw": (_STRUCTURED, 30),
    "avx512vl": (_STRUCTURED, 31),
}
_SAVED_REGISTERS = {4: 0, 8: 0x06, 16: 0xE6}  # by lanes: the bits that XGETBV must show


@dataclass(frozen=True)
class ExportTarget:
    """A kind of CPU that `--target` can name."""

    name: str
    description: str
    architecture: str
    """As compilers and QEMU name it."""
    cpu: str
    features: tuple[str, ...]

    @property
    def codegen(self) -> Target:
        features = ",".join(f"+{feature}" for feature in self.features)
        return Target.for_cpu(f"{self.architecture}-unknown-linux-gnu", features, self.cpu)

    @property
    def cpu_checks(self) -> dict[str, int]:
        """The bits that the driver requires of an x86 CPU, by its name for each register."""
        if not self.codegen.is_x86:
            return {}
        masks = dict.fromkeys((_BASIC, _STRUCTURED, _EXTENDED), 0)
        for register, bit in map(_V4.__getitem__, self.features):
            masks[register] |= 1 << bit
        return masks | {"SAVED_REGISTERS": _SAVED_REGISTERS[self.codegen.lanes]}

    @property
    def is_this_system(self) -> bool:
        return sys.platform == "linux" and platform.machine() == self.architecture

    @property
    def runs_here(self) -> bool:
        has = host_target().features.split(",")
        needs = self.features if self.codegen.is_x86 else ()
        return self.is_this_system and all(f"+{feature}" in has for feature in needs)


TARGETS = {
    target.name: target
    for target in (
        ExportTarget("x86-64", "x86-64 with AVX2", "x86_64", "x86-64-v3", tuple(_V3)),
        ExportTarget("x86-64-v2", "x86-64 with SSE4.2", "x86_64", "x86-64-v2", tuple(_V2)),
        ExportTarget("x86-64-v4", "x86-64 with AVX-512", "x86_64", "x86-64-v4", tuple(_V4)),
        ExportTarget("arm64", "Arm64", "aarch64", "generic", ("neon",)),
    )
}
_ALIASES = {"x86_64": "x86-64", "amd64": "x86-64", "x86-64-v3": "x86-64", "aarch64": "arm64"}


def find_target(name: str | None = None) -> ExportTarget:
    """By default this machine's family, without the features that only some of its CPUs have."""
    name = (name or platform.machine()).lower()
    if (known := _ALIASES.get(name, name)) not in TARGETS:
        raise HoplineError(f"there is no target '{name}'.\n{suggest(name, TARGETS)}")
    return TARGETS[known]
