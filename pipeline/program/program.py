"""A whole step: (inputs, state) to (outputs, state)."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hopline.program.ops import in_order, placeholder, resized
from hopline.program.value import INT, DType, Shape, Value

COUNTER = "counter"  # the state that counts a slot's steps
MIRROR = "reflection"  # in the name of the state that reflect padding keeps for a signal's end


@dataclass(frozen=True, eq=False)
class Program:
    values: tuple[Value, ...]  # first, so that pickling never recurses deeply
    inputs: dict[str, Value]
    outputs: tuple[Value, ...]
    updates: dict[Value, Value]
    key: str = ""
    """If not empty, no other Program has it, so what a backend builds may be cached under it."""

    @classmethod
    def build(
        cls, inputs: Iterable[Value], outputs: Sequence[Value], updates: Mapping[Value, Value]
    ) -> Program:
        """Keeps only what the outputs need. A history counts as a use of the counter."""
        counter = next((s for s in updates if s.attrs["name"] == COUNTER), None)
        counter = counter or placeholder("state", COUNTER, (), INT)
        updates = {**updates, counter: counter + 1}
        kept: dict[Value, Value] = {}
        while True:
            values = in_order([*outputs, *kept, *kept.values()])
            needed = {value: updates[value] for value in values if value.op == "state"}
            if any(value.op == "history" for value in values):
                needed[counter] = updates[counter]
            if len(needed) == len(kept):
                return cls(tuple(values), {x.attrs["name"]: x for x in inputs}, (*outputs,), kept)
            kept = needed

    def walk(self) -> Iterator[Value]:
        """Every value, those inside scans too."""
        return (value for value, _ in _walk(self.values, 1))

    @functools.cached_property
    def state(self) -> dict[str, tuple[Shape, DType]]:
        """Each named piece of one slot's state."""
        pieces = {}
        for value in self.values:
            if value.op == "state":
                pieces[value.attrs["name"]] = (value.shape, value.dtype)
            elif value.op == "history":
                shape = resized(value.shape, value.attrs["axis"], value.attrs["steps"])
                pieces[value.attrs["name"]] = (shape, value.dtype)
        return pieces

    @property
    def state_bytes(self) -> dict[str, int]:
        return {name: math.prod(s) * dtype.itemsize for name, (s, dtype) in self.state.items()}

    @property
    def multiply_adds(self) -> int:
        """Of matrix products and convolutions, for one hop of one slot."""
        return multiply_adds(self.values)

    @property
    def weight_bytes(self) -> int:
        products = (value for value in self.walk() if value.op in ("matmul", "conv"))
        weights = {arg for value in products for arg in value.args if arg.is_constant}
        return sum(weight.size * weight.dtype.itemsize for weight in weights)

    @property
    def torch_only(self) -> list[str]:
        """The operations here that no backend but torch can run."""
        calls = (value for value in self.walk() if value.op == "torch")
        return sorted({call.attrs["operation"] for call in calls})


def multiply_adds(values: Iterable[Value]) -> int:
    total = 0
    for value, turns in _walk(values, 1):
        if value.op == "matmul":
            total += turns * value.size * value.args[0].shape[-1]
        elif value.op == "conv":
            total += turns * value.size * math.prod(value.args[1].shape[1:])
    return total


def _walk(values: Iterable[Value], turns: int) -> Iterator[tuple[Value, int]]:
    for value in values:
        yield value, turns
        if value.op == "scan":
            yield from _walk(value.attrs["body"].values, turns * value.attrs["count"])
