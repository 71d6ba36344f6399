"""The Program: one hop's work, from (inputs, state) to (outputs, state)."""

from __future__ import annotations

import functools
import math
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hopline.program import printer, verifier
from hopline.program.operations import Conv, History, Matmul, Scan, Torch
from hopline.program.ops import placeholder
from hopline.program.value import INT, DType, Shape, Value, in_order

COUNTER = "counter"  # the state that counts a slot's hops
MIRROR = "reflection"  # in the name of the state that reflect padding keeps for a signal's end


@dataclass(frozen=True, eq=False)
class Program:
    """What the compiler makes and every backend runs. All of its shapes are fixed.

    Make one with `build`, which verifies it. `print(program)` lists it.
    """

    values: tuple[Value, ...]
    """Each after its arguments. They come first, so that pickling never recurses deeply."""
    inputs: dict[str, Value]
    outputs: tuple[Value, ...]
    updates: dict[Value, Value]
    """For each `State`, its value in the next hop."""
    key: str = ""
    """If not empty, no other Program has it, so what a backend builds may be cached under it."""

    @classmethod
    def build(
        cls, inputs: Iterable[Value], outputs: Sequence[Value], updates: Mapping[Value, Value]
    ) -> Program:
        """Keeps only the values and the state that the outputs need."""
        counter = next((state for state in updates if state.name == COUNTER), None)
        counter = counter or placeholder("state", COUNTER, (), INT)
        updates = {**updates, counter: counter + 1}
        kept: dict[Value, Value] = {}
        while True:
            values = in_order([*outputs, *kept, *kept.values()])
            needed = {value: updates[value] for value in values if value in updates}
            if any(isinstance(value.op, History) for value in values):
                needed[counter] = updates[counter]  # it gives a ring buffer its position
            if len(needed) == len(kept):
                break
            kept = needed
        program = cls(tuple(values), {x.name: x for x in inputs}, tuple(outputs), kept)
        verifier.verify(program)
        return program

    def with_key(self) -> Program:
        """A copy with a new, random `key`, for a Program that is about to be cached."""
        return replace(self, key=secrets.token_hex())

    def __str__(self) -> str:
        return printer.program_text(self)

    def walk(self) -> Iterator[Value]:
        """Every value, those inside scans too."""
        return (value for value, _ in walk_with_turns(self.values))

    def uses(self) -> Counter[Value]:
        """How many readers each value has. An output, an update and a scan's result each count."""
        uses = Counter([*self.outputs, *self.updates.values()])
        for value in self.walk():
            uses.update(set(value.args))
            if isinstance(value.op, Scan):
                uses.update(value.op.body.updated + value.op.body.emitted)
        return uses

    @functools.cached_property
    def state(self) -> dict[str, tuple[Shape, DType]]:
        """Each named piece of one slot's state."""
        return {
            value.name: (shape, value.dtype)
            for value in self.values
            if (shape := value.state_shape) is not None
        }

    @property
    def state_bytes(self) -> dict[str, int]:
        return {name: math.prod(s) * dtype.itemsize for name, (s, dtype) in self.state.items()}

    @functools.cached_property
    def operation_count(self) -> int:
        """How many operations compute in one hop. One in a scan counts once for each turn."""
        return sum(turns for value, turns in walk_with_turns(self.values) if value.op.computes)

    @functools.cached_property
    def multiply_adds(self) -> int:
        """The work of its matrix products and convolutions, for one hop of one slot."""
        return multiply_adds(self.values)

    @functools.cached_property
    def weight_bytes(self) -> int:
        """The size of the constants that matrix products and convolutions read."""
        products = (value for value in self.walk() if isinstance(value.op, Matmul | Conv))
        weights = {arg for value in products for arg in value.args if arg.is_constant}
        return sum(weight.nbytes for weight in weights)

    @functools.cached_property
    def torch_only(self) -> list[str]:
        """The operators here that no backend but torch can run."""
        return sorted({value.op.operator for value in self.walk() if isinstance(value.op, Torch)})


def multiply_adds(values: Iterable[Value]) -> int:
    return sum(turns * x.op.multiply_adds(x.args) for x, turns in walk_with_turns(values))


def walk_with_turns(values: Iterable[Value], turns: int = 1) -> Iterator[tuple[Value, int]]:
    """Each value, those inside scans too, with how often one hop computes it."""
    for value in values:
        yield value, turns
        if isinstance(value.op, Scan):
            yield from walk_with_turns(value.op.body.values, turns * value.op.count)
