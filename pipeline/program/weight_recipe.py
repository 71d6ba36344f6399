"""How a Program's constants follow from its model's weights, so that others can take their place.

Between a weights file and a Program, two things happen. The model itself computes with its weights,
as weight norm does, and one trace of it shows the tensors that result. The compiler then folds
operations on those tensors, which a recipe records and can do again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from hopline.program.operations import Constant, Op
from hopline.program.passes import with_constants
from hopline.program.program import Program
from hopline.program.value import Array, DType, Shape, Value, unfolded

Place: TypeAlias = tuple[str, Shape]
"""A module's path, and the shape of a tensor that it reads."""
_SAMPLED = 61  # values of each array


class Checksum(NamedTuple):
    """Tells a model's arrays apart, at a small part of the cost of a hash."""

    shape: Shape
    dtype: str
    total: int
    sample: bytes

    @classmethod
    def of(cls, array: Array) -> Checksum:
        total = array.view(f"u{array.itemsize}").sum(dtype=np.uint64)
        sample = array.flat[:: array.size // _SAMPLED + 1]
        return cls(array.shape, array.dtype.str, int(total), sample.tobytes())

    @property
    def may_be_left_out(self) -> bool:
        """The compiler leaves out a sum with zeros, and a product with ones."""
        return set(np.frombuffer(self.sample, self.dtype).tolist()) in ({0}, {1})


@dataclass(frozen=True)
class TracedWeights:
    """What two traces of a model show of its weights."""

    lengths: tuple[int, ...]
    shapes: list[Place]
    """The module and the shape of each tensor that the model holds."""
    constants: dict[Place, dict[Checksum, Array]]
    """The distinct arrays that meet the signal, in the order in which they first do."""
    calls: list[tuple[str, str]]
    """Each call's module, and its name with the Python numbers that it was given."""


@dataclass(frozen=True, eq=False)
class _Folded:
    """An operation that the compiler has computed ahead from the model's arrays."""

    op: Op
    args: tuple[_Source, ...]
    dtype: DType


_Source: TypeAlias = "Checksum | _Folded | Array"
"""An array of the model's, an operation, or an array that the compiler made."""


class NeedsCompiling(Exception):
    """The Program cannot take these weights. The message says why."""


@dataclass(frozen=True, eq=False)
class WeightRecipe:
    """How to make a Program's constants again from other weights.

    It names the model's arrays by their checksums, so it holds no copy of them.
    Those stay the checksums of the weights that were compiled, however often others replace them.
    """

    lengths: tuple[int, ...]
    """The lengths of the two traces, in units."""
    checked_length: int
    """The length of the signal on which to compare the Program with the model."""
    shapes: list[Place]
    calls: list[tuple[str, str]]
    checksums: dict[Place, list[Checksum]]
    sources: Mapping[int, _Source]
    """For each constant that comes from the model, by its place among the Program's values."""

    @classmethod
    def of(cls, program: Program, traced: TracedWeights, checked_length: int) -> WeightRecipe:
        checksums = {place: list(arrays) for place, arrays in traced.constants.items()}
        from_model = {checksum for each in checksums.values() for checksum in each}
        known: dict[Value, _Source] = {}

        def source_of(value: Value) -> _Source:
            if value not in known:
                known[value] = value.array
                if made := unfolded(value):
                    args = tuple(map(source_of, made.args))
                    if not all(isinstance(arg, np.ndarray) for arg in args):
                        known[value] = _Folded(made.op, args, value.dtype)
                elif (checksum := Checksum.of(value.array)) in from_model:
                    known[value] = checksum
            return known[value]

        found = {i: source_of(x) for i, x in enumerate(program.values) if x.is_constant}
        sources = {i: x for i, x in found.items() if not isinstance(x, np.ndarray)}
        return cls(traced.lengths, checked_length, traced.shapes, traced.calls, checksums, sources)

    def marked(self, program: Program) -> Program:
        """The Program, with a mark on each constant that other weights may replace."""
        values = (program.values[index] for index in self._replaceable())
        return with_constants(program, {x: Constant(x.array, may_be_replaced=True) for x in values})

    def _replaceable(self) -> dict[int, set[Checksum]]:
        """By its index, each constant that may be replaced, with the arrays that it comes from."""
        read = {index: set(_checksums_in(source)) for index, source in self.sources.items()}
        return {i: each for i, each in read.items() if not all(x.may_be_left_out for x in each)}

    def applied(self, program: Program, traced: TracedWeights) -> Program:
        """The same Program, with the weights of another trace."""
        # Python may have read a weight, as a limit or a switch that a test signal never meets.
        for old, new in itertools.zip_longest(self.calls, traced.calls):
            if old != new:
                raise NeedsCompiling(_built_in((old or new)[0]))
        arrays, changed = self._matched(traced)
        read = self._replaceable()
        in_program = set[Checksum]().union(*read.values())
        for checksum, module in changed.items():
            if checksum.may_be_left_out or checksum not in in_program:
                raise NeedsCompiling(_built_in(module))
        if any(not x.isdisjoint(changed) and not x <= arrays.keys() for x in read.values()):
            raise NeedsCompiling("the model reads them in another way")
        with np.errstate(all="ignore"):
            constants = {
                program.values[index]: Constant(
                    _evaluated(self.sources[index], arrays), may_be_replaced=True
                )
                for index, checksums in read.items()
                if checksums <= arrays.keys()
            }
        return with_constants(program, constants)

    def _matched(self, traced: TracedWeights) -> tuple[dict[Checksum, Array], dict[Checksum, str]]:
        """The new array for each old one, and a module that reads each one that has changed."""
        arrays: dict[Checksum, Array] = {}
        successors: dict[Checksum, Checksum] = {}
        changed: dict[Checksum, str] = {}
        for place, olds in self.checksums.items():
            module, news = place[0], traced.constants.get(place, {})
            if len(news) < len(olds) and news.keys() <= set(olds):
                continue  # the others came with an option, as the mask of `max_context` does
            if len(news) != len(olds):
                raise NeedsCompiling(_built_in(module))
            for old, (new, array) in zip(olds, news.items(), strict=True):
                if successors.setdefault(old, new) != new:  # equal arrays are one constant
                    raise NeedsCompiling(_built_in(module))
                arrays[old] = array
                if new != old:
                    changed[old] = module
        return arrays, changed


def _built_in(module: str) -> str:
    return f"the former values in '{module}' are built into its code"


def _checksums_in(source: _Source) -> Iterator[Checksum]:
    if isinstance(source, Checksum):
        yield source
    elif isinstance(source, _Folded):
        for arg in source.args:
            yield from _checksums_in(arg)


def _evaluated(source: _Source, arrays: Mapping[Checksum, Array]) -> Array:
    if isinstance(source, Checksum):
        return arrays[source]
    if isinstance(source, _Folded):
        args = [_evaluated(arg, arrays) for arg in source.args]
        return np.asarray(source.op.evaluate(args), source.dtype)
    return source
