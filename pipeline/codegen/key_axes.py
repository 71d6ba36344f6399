"""Finds the histories that are attention's caches, and the values that have their axis of keys.

Attention treats all keys alike and ends in sums over them, so their order does not matter. Its mask
also makes some of them count for nothing. Both are read from the operations, whatever built them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hopline.codegen.expressions import NEUTRAL
from hopline.program import operations as op
from hopline.program.program import Program
from hopline.program.value import Value, in_order


class Window(NamedTuple):
    """How many keys are sinks, come from earlier hops, and come from this one."""

    sinks: int
    steps: int
    fresh: int


class Masked(NamedTuple):
    """A value equals `number` at each key where `mask`, which has no other axis, is false."""

    mask: Value
    number: Any


@dataclass(frozen=True)
class Keyed:
    """A value that has one element along `axis` for each key of some caches."""

    axis: int
    window: Window
    caches: frozenset[Value]
    masked: Masked | None = None


@dataclass
class KeyAxes:
    """What was found by following the keys of some caches through a Program."""

    caches: dict[Value, list[Value]]
    """For each History, the values that hold its keys: itself, or its sinks joined to it."""
    keyed: dict[Value, Keyed] = field(default_factory=dict)
    masks: dict[Value, set[Value | None]] = field(default_factory=lambda: defaultdict(set))
    """For each cache, the masks of all the sums over its keys. None for a sum that has none."""
    attended: set[Value] = field(default_factory=set)
    """The caches that reach a product of two values over their keys."""
    refused: set[Value] = field(default_factory=set)
    """The caches that reach something to which the order of keys matters."""

    def mask_of(self, cache: Value) -> Value | None:
        """Keys that it leaves out need not be read."""
        first, *others = self.masks[cache]
        return None if others else first


class _NeedsOrder(Exception):
    """An operation's result depends on the order of the keys."""


def key_axes(program: Program, readers: dict[Value, list[Value]]) -> KeyAxes:
    results = {*program.outputs, *program.updates.values()}
    caches = {}
    for value in program.values:
        if not isinstance(value.op, op.History) or value in results:
            continue
        # A shorter history is moved at each hop, which also stores it only once.
        if value.op.steps > value.args[0].shape[value.op.axis]:
            is_joined = _only_joins_sinks(value, readers[value], program)
            caches[value] = readers[value] if is_joined else [value]
    while True:  # since keys in ring order fit only values in ring order, one loss can bring more
        found = _followed(program, caches, results)
        kept = found.attended - found.refused
        if len(kept) == len(caches):
            return found
        caches = {history: whole for history, whole in caches.items() if history in kept}


def _only_joins_sinks(history: Value, readers: list[Value], program: Program) -> bool:
    """Two queries may each keep the sinks as state of their own, which must then be the same."""
    assert isinstance(history.op, op.History)
    join = op.Concat(history.op.axis)
    if any(x.op != join or x.args[1:] != (history,) or x.args[0] is history for x in readers):
        return False
    sinks = [joined.args[0] for joined in readers]
    keeps_itself = (x.op.opcode == "where" and program.updates.get(x.args[2]) is x for x in sinks)
    return len(sinks) == 1 or (all(keeps_itself) and len({x.args[:2] for x in sinks}) == 1)


def _followed(program: Program, caches: dict[Value, list[Value]], results: set[Value]) -> KeyAxes:
    found = KeyAxes(caches)
    histories = {whole: history for history, each in caches.items() for whole in each}
    for value in program.values:
        given = [found.keyed[arg] for arg in value.args if arg in found.keyed]
        sources = frozenset(cache for each in given for cache in each.caches)
        if history := histories.get(value):
            assert isinstance(history.op, op.History)
            axis, steps = history.op.axis, history.op.steps
            sinks, fresh = value.shape[axis] - history.shape[axis], history.shape[axis] - steps
            found.keyed[value] = Keyed(axis, Window(sinks, steps, fresh), frozenset([history]))
            found.refused |= sources
        elif given:
            try:
                _require(len({each.window for each in given}) == 1)
                if keyed := _after(value, replace(given[0], caches=sources), found):
                    found.keyed[value] = keyed
            except _NeedsOrder:
                found.refused |= sources
    for value in results & found.keyed.keys():
        found.refused |= found.keyed[value].caches
    return found


def _require(condition: bool) -> None:
    if not condition:
        raise _NeedsOrder


def _after(value: Value, first: Keyed, found: KeyAxes) -> Keyed | None:
    """What an operation makes of keys. None if it sums over them."""
    x, axis = value.args[0], first.axis
    match value.op:
        case op.Transpose(order):
            return replace(first, axis=order.index(axis))
        case op.Reshape():
            kept = same_axis(x.shape, axis, value.shape)
            _require(kept is not None)
            return replace(first, axis=kept or 0)
        case op.Broadcast():
            return first
        case op.Slice(along) if along != axis:
            return first
        case op.Pointwise() | op.Cast():
            _require({found.keyed[x].axis for x in value.args if x in found.keyed} == {axis})
            return replace(first, masked=_masked(value, axis, found.keyed))
        case op.Reduce(kind, axes):
            if axis not in axes:
                return replace(first, masked=None)
            _note_sum(first, [first.masked], NEUTRAL[kind].of_floats, found)
            return None
        case op.Matmul() if not any(factor.is_constant for factor in value.args):
            factors = [found.keyed.get(factor) for factor in value.args]
            along_each = tuple(each and each.axis - value.ndim for each in factors)
            if along_each in ((-2, None), (None, -1)):
                return replace(first, masked=None)
            _require(along_each == (-1, -2))
            found.attended |= first.caches
            _note_sum(first, [each.masked for each in factors if each], 0, found)
            return None
    raise _NeedsOrder


def same_axis(old: tuple[int, ...], axis: int, new: tuple[int, ...]) -> int | None:
    """Where a reshape leaves an axis, unless it splits it or joins it with another."""
    place = (math.prod(old[:axis]), old[axis])
    return next((a for a, size in enumerate(new) if (math.prod(new[:a]), size) == place), None)


def _note_sum(keyed: Keyed, terms: Iterable[Masked | None], neutral: float, found: KeyAxes) -> None:
    mask = next((each.mask for each in terms if each and each.number == neutral), None)
    for cache in keyed.caches:
        found.masks[cache].add(mask)


def _masked(value: Value, axis: int, keyed: dict[Value, Keyed]) -> Masked | None:
    """Follows the minus infinity that a mask puts into scores, until a softmax makes it zero."""
    function, args = value.op.opcode, value.args
    known = [keyed[arg].masked if arg in keyed else None for arg in args]
    numbers = [each.number if each else _number(x) for each, x in zip(known, args, strict=True)]
    fills = function == "where" and args[2].is_constant and numbers[2] is not None
    if fills and args[0].size == args[0].shape[axis] and _is_known_ahead(args[0]):
        return Masked(args[0], numbers[2])
    masks = {each.mask for each in known if each}
    if len(masks) != 1:
        return None
    (mask,) = masks
    if all(number is not None for number in numbers):
        with np.errstate(all="ignore"):
            return Masked(mask, value.op.evaluate([np.asarray(number) for number in numbers]))
    # What is not finite in the other operand spoils the keys that do count just the same.
    if function == "sub" and numbers[0] == -math.inf:
        return Masked(mask, numbers[0])
    if (function == "mul" and 0 in numbers) or (function == "div" and numbers[0] == 0):
        return Masked(mask, value.dtype.type(0))
    return None


def _number(x: Value) -> Any:
    is_fixed = isinstance(x.op, op.Constant) and not x.op.may_be_replaced
    return x.array.flat[0] if is_fixed and x.size == 1 else None


def _is_known_ahead(mask: Value) -> bool:
    """Whether it changes from hop to hop, and can be computed before any cache is read."""
    needs_past = (isinstance(value.op, op.History | op.Scan) for value in in_order([mask]))
    return not mask.is_constant and not any(needs_past)
