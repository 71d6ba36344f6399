"""Sums of products of 16-bit signals and 8-bit weights, in the instructions that each CPU has.

A lane holds a pair of either. Sums of integers are exact, so every CPU gives the same result.
"""

from __future__ import annotations

from hopline.backends.cpu.assembly import Function, Register, literal
from hopline.codegen.target import Target

# x86's instruction that multiplies pairs and adds their two products, by the pairs that it takes.
# On a CPU with VNNI, LLVM joins it with the sum that follows into one `vpdpwssd`.
_PMADDWD = {
    4: ("", "sse2.pmadd.wd"),
    8: ("+avx2", "avx2.pmadd.wd"),
    16: ("+avx512bw", "avx512.pmaddw.d.512"),
}


class PairSums:
    """Writes the running sums of such products.

    x86 keeps one sum for each pair. Arm's `smlal` works lane by lane, so there each half has one.
    """

    def __init__(self, function: Function, target: Target) -> None:
        self._f, self._is_apart = function, target.sums_for_each_pair == 2
        features = ["", *target.features.split(",")]
        self._widths = [width for width, (needs, _) in _PMADDWD.items() if needs in features]

    def zeros(self, lanes: int) -> Register:
        return literal(0, "i32", 2 * lanes if self._is_apart else lanes)

    def added(self, sums: Register, signal: Register, weights: Register) -> Register:
        f = self._f
        a, b = f.split_lanes(signal, "i16"), f.split_lanes(weights, "i8")
        if self._is_apart:
            terms = f.binary("mul", f.convert("sext", a, "i32"), f.convert("sext", b, "i32"))
        else:
            terms = self._pmaddwd(a, f.convert("sext", b, "i16"))
        return f.binary("add", sums, terms)

    def total(self, sums: Register) -> Register:
        if not self._is_apart:
            return sums
        halves = (self._f.shuffle(sums, range(start, sums.lanes, 2)) for start in (0, 1))
        return self._f.binary("add", *halves)

    def _pmaddwd(self, a: Register, b: Register) -> Register:
        """Vectors of any length are cut or filled up to the lengths that the CPU takes."""
        f, pairs = self._f, a.lanes // 2
        width = next((width for width in self._widths if width >= pairs), self._widths[-1])
        parts = []
        for start in range(0, pairs, width):
            picks = [lane % a.lanes for lane in range(2 * start, 2 * (start + width))]
            args = (x if x.lanes == len(picks) else f.shuffle(x, picks) for x in (a, b))
            parts.append(f.call(f"llvm.x86.{_PMADDWD[width][1]}", list(args), "i32", width))
        while len(parts) > 1:
            both = range(2 * parts[0].lanes)
            parts = [
                f.shuffle(parts[i], both, parts[i : i + 2][-1]) for i in range(0, len(parts), 2)
            ]
        return parts[0] if parts[0].lanes == pairs else f.shuffle(parts[0], range(pairs))
