"""The pass that stores attention's keys and values once, and reads only those that count.

A history has its steps in order, which costs a second copy of a ring. Attention does not need that
order, so its caches are read as they lie in the ring, and its small masks and biases are put into
the same order. A ring fills from its start, so the keys that count come first until it is full.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from hopline.codegen.key_axes import KeyAxes, Keyed, Window, key_axes, same_axis
from hopline.program import operations as op
from hopline.program import ops
from hopline.program.operations import Args, TensorType, require, resized
from hopline.program.passes import replaced
from hopline.program.program import COUNTER, Program
from hopline.program.value import BOOL, INT, Value, constant, reshape

GUARD_RUN = 16  # keys that a guard keeps or skips together. No vector is wider
_DEEPEST_SEARCH = 16  # operations between a cache and the place where its heads were repeated
_HEADS = -3


@dataclass(frozen=True)
class Cache(op.History):
    """Some sinks, and then a history in the order of its ring.

    It takes this hop's steps, their places in the ring, the sinks, and a guard. Keys at which the
    guard is false need not be read, and nothing need be computed from them. Any further arguments
    are copies of the sinks' state, which are named only so that they are still saved.
    """

    repeats: int = field(default=1)
    """The Program's state has each head so many times in a row."""
    arity = None

    def result(self, args: Args) -> TensorType:
        x, _, sinks, *_ = args
        size = sinks.shape[self.axis] + self.steps + x.shape[self.axis]
        return resized(x.shape, self.axis, size), x.dtype

    def check(self, args: Args) -> None:
        x, places, sinks, guard, *_ = args
        op.Concat(self.axis).check((sinks, x))
        require((places.shape, places.dtype) == ((x.shape[self.axis],), INT), "it needs places")
        keys = self.result(args)[0][self.axis]
        require((guard.shape, guard.dtype) == ((keys,), BOOL), "its guard must fit its keys")


def with_caches(program: Program) -> Program:
    """Only the CPU's code generator can run the result. Its state keeps the Program's form."""
    readers: dict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        for arg in dict.fromkeys(value.args):
            readers[arg].append(value)
    found = key_axes(program, readers)
    return replaced(program, _Rewriter(program, found, readers).change) if found.caches else program


class _Rewriter:
    """Replaces the histories that are caches, and puts what meets their keys into ring order."""

    def __init__(self, program: Program, found: KeyAxes, readers: dict[Value, list[Value]]) -> None:
        self._updates, self._found, self._readers = program.updates, found, readers
        self._histories = {x: history for history, each in found.caches.items() for x in each}
        self._made: dict[Value, Value] = {}
        self._hops = next(state for state in program.updates if state.name == COUNTER)

    def change(self, old: Value, new: Value) -> Value:
        keyed = self._found.keyed.get(old)
        if keyed and (history := self._histories.get(old)):
            if history not in self._made:
                self._made[history] = self._cache(history, new, keyed)
            return self._made[history]
        if keyed and isinstance(old.op, op.Pointwise):
            args = (
                arg if was in self._found.keyed else self._in_ring_order(arg, keyed)
                for was, arg in zip(old.args, new.args, strict=True)
            )
            return replace(new, args=tuple(args))
        if isinstance(old.op, op.Matmul) and new.args[1].shape != old.args[1].shape:
            # The heads that share a cache become rows of one product, which reads it once.
            a, cache = new.args
            rows = a.shape[-2] * a.shape[_HEADS] // cache.shape[_HEADS]
            a = reshape(a, (*a.shape[:_HEADS], cache.shape[_HEADS], rows, a.shape[-1]))
            return reshape(Value.of(old.op, a, cache), old.shape)
        return new

    def _cache(self, old: Value, new: Value, keyed: Keyed) -> Value:
        axis, window = keyed.axis, keyed.window
        history = new.args[1] if isinstance(new.op, op.Concat) else new
        (x,) = history.args
        no_sinks = constant(np.zeros(resized(x.shape, axis, 0)), x.dtype)
        sinks = no_sinks if history is new else new.args[0]
        repeats = math.gcd(*(self._shared_heads(whole, axis) for whole in self._found.caches[old]))
        if repeats > 1:
            heads = x.ndim + _HEADS
            x, sinks = (
                ops.narrow(part, heads, 0, part.shape[heads] // repeats, repeats)
                for part in (x, sinks)
            )
        places = self._wrapped(np.arange(window.fresh), self._hops * window.fresh, window)
        cache = Cache(axis, window.steps, history.name, repeats)
        copies = (joined.args[0].args[2] for joined in self._found.caches[old][1:])
        return Value.of(cache, x, places, sinks, self._guard(old, keyed), *copies)

    def _wrapped(self, indices: np.ndarray, shift: Value, window: Window) -> Value:
        """Indices into the ring, moved on by `shift`, as indices into the whole cache."""
        size = window.steps + window.fresh
        moved = constant(indices) + (shift - shift // size * size)
        wrapped: Value = (moved < size).where(moved, moved - size) + window.sinks
        return wrapped

    def _in_ring_order(self, x: Value, keyed: Keyed) -> Value:
        axis, window = keyed.axis, keyed.window
        if x.shape[axis] == 1:
            return x
        if x.is_constant and (x.array == x.array.take([0], axis)).all():
            return x
        ring = np.arange(window.steps + window.fresh)
        recent = self._wrapped(ring, (self._hops + 1) * -window.fresh, window)
        return ops.take(x, ops.concat([constant(np.arange(window.sinks)), recent], 0), axis)

    def _guard(self, cache: Value, keyed: Keyed) -> Value:
        """True up to the last key that counts, and on to the end of its run."""
        keys = np.arange(sum(keyed.window))
        mask = self._found.mask_of(cache)
        if mask is None or len(keys) <= GUARD_RUN:
            return constant(np.ones(len(keys), bool))
        counts = self._in_ring_order(reshape(mask, (len(keys),)), replace(keyed, axis=0))
        last = ops.reduce("max", counts.where(constant(keys), -1), [0])
        guard: Value = constant(keys - keys % GUARD_RUN) <= last
        return guard

    def _shared_heads(self, cache: Value, axis: int) -> int:
        """In grouped-query attention, a model repeats each head's keys for several queries."""
        heads = cache.ndim + _HEADS
        if not 0 <= heads < axis:
            return 1
        for reader in self._readers[cache]:
            is_right_factor = isinstance(reader.op, op.Matmul) and reader.args[0] is not cache
            if not is_right_factor or reader.args[0].shape[heads] != cache.shape[heads]:
                return 1
        return math.gcd(self._repeats(cache, heads, frozenset(), 0), cache.shape[heads])

    def _repeats(self, x: Value, axis: int, assumed: frozenset[Value], depth: int) -> int:
        """How many neighbours along an axis are always equal. Zero if all are."""

        def of(args: Args, along: int, also: Args = ()) -> int:
            return math.gcd(*(self._repeats(y, along, assumed | {*also}, depth + 1) for y in args))

        if x.shape[axis] == 1 or x in assumed:
            return 0
        if depth > _DEEPEST_SEARCH:
            return 1
        match x.op:
            case op.Pointwise() | op.Cast() | op.Broadcast():
                return of(x.args, axis)
            case op.Transpose(order):
                return of(x.args, order[axis])
            case op.Slice() | op.Concat() | op.History() if x.op.axis != axis:
                return of(x.args, axis)
            case op.Take() if axis >= x.args[1].ndim:
                return of(x.args[:1], axis - x.args[1].ndim + 1)
            case op.State():  # it starts as zeros, so it repeats as its updates do
                return of((self._updates[x],), axis, also=(x,))
            case op.Reshape():
                old = x.args[0].shape
                if (kept := same_axis(x.shape, axis, old)) is not None:
                    return of(x.args, kept)
                after = math.prod(x.shape[axis + 1 :])
                inner = next((a for a in range(len(old)) if math.prod(old[a + 1 :]) == after), None)
                if inner is not None and x.shape[axis] % old[inner] == 0:
                    return of(x.args, inner) or old[inner]
        return 1
