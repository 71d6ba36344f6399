"""Follows the pieces that a loop cuts from its signals, until they are joined into signals again.

Models collect their results in three ways: a list that is joined at the end, a `cat` at each turn,
or writes into a buffer. All three become a `Join`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from hopline.compiler.refusal import draws_in_a_loop, left_torch
from hopline.compiler.tracing.calls import (
    Call,
    Ref,
    Trace,
    is_random,
    leaves,
    map_leaves,
    needed_calls,
    same_values,
    values_read,
)
from hopline.compiler.tracing.loops.refusals import BOUNDED, COLLECT, LoopRefused
from hopline.compiler.tracing.loops.sites import READS, WRITES, Sites, axis_of, span_of
from hopline.program.operations import resized

_LEAST_COUNTED = 5  # a state is a constant for fewer turns, until the signal has reached it

Source = tuple[Ref, int]
"""A tensor that a loop reads piece by piece, and its time axis."""


@dataclass(frozen=True)
class Cut:
    """A few steps of a source."""

    source: Source
    span: range
    keeps_axis: bool
    site: int
    """The key of the site that cuts it in each turn. 0 for a lone cut, such as `x[..., 0]`."""


@dataclass(frozen=True, eq=False)
class Join:
    """A signal that is made of a loop's results. `call` gave the whole of it."""

    call: Call
    axis: int
    items: list[Ref]


class _Part(NamedTuple):
    """Some steps of a tensor, as a part of a buffer that is still being filled."""

    tensor: Ref
    span: range


def with_constants(trace: Trace) -> list[Call]:
    """Its calls, and those that made its constants, each after its arguments' makers."""
    ordered: dict[Call, None] = {}
    for root in trace.calls:
        waiting = [root]
        while waiting:
            read = values_read(waiting[-1])
            makers = [x.call for x in read if not x.from_data and x.call and x.call not in ordered]
            if makers:
                waiting += reversed(makers)
            else:
                ordered[waiting.pop()] = None
    return list(ordered)


def same_argument(a: Any, b: Any) -> bool:
    """Of two leaves. Constants count as the same if their values are."""
    if isinstance(a, Ref) and isinstance(b, Ref) and a.value is not None and b.value is not None:
        return a.dtype == b.dtype and same_values(a.value, b.value)
    return bool(a is b or a == b)


def new_call(like: Call, name: str, args: dict[str, Any], shape: tuple[int, ...]) -> Call:
    """A call that the model did not make itself. It is blamed on the line of `like`."""
    site = replace(like.site, key=hash((like.site.key, name)))
    call = Call(name, args, site, like.label)
    first = next(x for x in leaves(args) if isinstance(x, Ref))
    call.outputs.append(Ref(shape, first.dtype, call=call))
    return call


class Pieces:
    """Sorts the calls of one trace into those that work on pieces of a signal, and the others."""

    def __init__(self, trace: Trace, sites: Sites, timed_inputs: list[Ref]) -> None:
        self.cuts: dict[Ref, Cut] = {}
        self.inside: dict[Ref, Call] = {}
        """What is computed from cuts, and by which call."""
        self.looped: set[Ref] = set()
        """The cuts and results that belong to a loop, unlike a lone `x[..., 0]`."""
        self.joins: list[Join] = []
        self.outside: list[Call] = []
        self.whole = set(timed_inputs)
        """The signals, and all that is computed from them without a cut."""
        self._sites = sites
        self._same: dict[Ref, Ref] = {}  # an earlier tensor that is equal to this one
        self._invariants: dict[int, list[Call]] = defaultdict(list)
        self._tables: dict[int, Ref] = {}  # the constant that each site has last cut
        self._written: dict[int, range] = {}  # the steps that each site has last written
        self._buffers: dict[Ref, tuple[int, list[_Part]]] = {}  # the axis, and the contents
        needed = set(needed_calls(trace))
        calls = with_constants(trace)
        self._unfinished = self._unfinished_buffers(calls)
        self._counting = _counting_sites(calls, sites)
        for call in calls:
            args = map_leaves(self._earliest_equal, call.args)
            self._sort(replace(call, args=args), call in needed)
        results = {y for call in needed for y in call.outputs}
        self.joins = [join for join in self.joins if join.call.outputs[0] in results]
        self.outputs = [self._earliest_equal(y) for y in trace.outputs]
        if self.whole.isdisjoint(self.outputs):  # the model returns only what its end gives
            for output in self.outputs:
                self._read_as_last_step(output)

    def _read_as_last_step(self, tensor: Ref) -> None:
        """Makes a loop's last state the last step of a signal, so that a head can read it."""
        call = self.inside.get(tensor)
        if call is None or tensor not in self.looped:
            return
        if not self._sites.repeats(call):  # it is a part of the head
            self.looped.difference_update(call.outputs)
            self.outside.append(call)
            for argument in values_read(call):
                self._read_as_last_step(argument)
            return
        index = call.outputs.index(tensor)
        turns = (each for each in dict.fromkeys(self.inside.values()) if each.site == call.site)
        states = [each.outputs[index] for each in turns]
        if states[-1] is tensor and {state.shape for state in states} == {tensor.shape}:
            shape = (1, *tensor.shape)
            items = [self._add(call, "unsqueeze", {"self": x, "dim": 0}, shape) for x in states]
            joined = new_call(
                call, "cat", {"tensors": items, "dim": 0}, (len(items), *tensor.shape)
            )
            self.joins.append(Join(joined, 0, items))
            last = {"self": joined.outputs[0], "dim": 0, "index": -1}
            self.outside.append(Call("select", last, call.site, call.label, outputs=[tensor]))
            self.looped.remove(tensor)

    def _earliest_equal(self, given: Any) -> Any:
        return self._same.get(given, given) if isinstance(given, Ref) else given

    def _unfinished_buffers(self, calls: list[Call]) -> set[Ref]:
        """The tensors that a later turn writes to, or appends to."""
        found = set()
        for call in reversed(calls):
            if self._sites.joins_time(call) and self._sites.repeats(call):
                found.update(call.args["tensors"])
            elif call.name in WRITES and (self._sites.moves(call) or call.outputs[0] in found):
                found.add(call.args["self"])
        return found

    def _sort(self, call: Call, is_needed: bool = True) -> None:
        """Files one call. Only one that an output needs is refused for what it computes."""
        read = values_read(call)
        if not call.outputs:
            if any(x in self.looped for x in read) or self._sites.repeats(call):
                raise LoopRefused(call, *left_torch().args)
            self.outside.append(call)
        elif is_needed and self._sites.repeats(call) and _draws_anew(call):
            raise LoopRefused(call, *draws_in_a_loop().args)
        elif self._fills_buffer(call, read):
            self._fill(call)
        elif any(x in self._buffers for x in read):
            is_along = call.name in READS and axis_of(call) == self._buffers[read[0]][0]
            if is_along and span_of(call) and span_of(call).step == 1:
                self._read_back(call)
            elif is_needed:
                raise LoopRefused(call, "reads all that a loop has made so far", BOUNDED)
        elif any(x in self.cuts or x in self.inside for x in read):
            self._work_on_pieces(call, read, is_needed)
        elif call.name in READS and self._sites.moves(call):
            self._cut(call)
        elif call.outputs[0].from_data:
            self._outside_loops(call, read)
        elif call.site.key in self._counting:
            self.inside.update(dict.fromkeys(call.outputs, call))
            self.looped.update(call.outputs)

    def _cut(self, call: Call) -> None:
        """For a read that moves along its source from turn to turn."""
        source, axis, (piece,) = call.args["self"], axis_of(call), call.outputs
        if not source.from_data:  # each turn may make its own copy of it
            earlier = self._tables.setdefault(call.site.key, source)
            source = earlier if same_argument(earlier, source) else source
            self._tables[call.site.key] = source
        if piece.shape == source.shape:  # the tracer makes this one before a slice past the end
            self._same[piece] = source
        else:
            self.cuts[piece] = Cut((source, axis), span_of(call), "end" in call.args, call.site.key)
            self.looped.add(piece)

    def _work_on_pieces(self, call: Call, read: list[Ref], is_needed: bool) -> None:
        is_looped = any(x in self.looped for x in read)
        if any(x in self.whole for x in read):
            if is_looped and is_needed and self._sites.repeats(call):
                reason = "reads the whole signal in each turn of a loop"
                raise LoopRefused(call, reason, BOUNDED)
            self.whole.update(call.outputs)
            self.outside.append(call)
            return
        self.inside.update(dict.fromkeys(call.outputs, call))
        if is_looped:
            self.looped.update(call.outputs)
        else:  # it works on the first steps, and may have uses outside the loop too
            self.outside.append(call)

    def _outside_loops(self, call: Call, read: list[Ref]) -> None:
        if self._sites.repeats(call) and read:  # it may give the same at each turn, as `x[0]` does
            earlier = self._invariants[call.site.key]
            if twin := next((other for other in earlier if _same_work(call, other)), None):
                self._same.update(zip(call.outputs, twin.outputs, strict=True))
                return
            earlier.append(call)
        self.outside.append(call)
        if call.name in READS and self._sites.indexes_the_start(call):
            source = (read[0], axis_of(call))
            self.cuts[call.outputs[0]] = Cut(source, span_of(call), "end" in call.args, 0)
        elif any(x in self.whole for x in read):
            self.whole.update(call.outputs)

    def _fills_buffer(self, call: Call, read: list[Ref]) -> bool:
        if self._sites.joins_time(call):
            return any(x in self.looped for x in read)
        if call.name not in WRITES or read[0] in self.inside or read[0] in self.cuts:
            return False
        if call.args.get("step", 1) != 1:
            return False
        is_first = self._sites.indexes_the_start(call) and call.outputs[0] in self._unfinished
        return is_first or self._sites.moves(call)

    def _fill(self, call: Call) -> None:
        """Notes what a buffer holds after this call. The last such call makes it a `Join`."""
        axis, (result,) = axis_of(call), call.outputs
        if call.name == "cat":
            given = [x for x in call.args["tensors"] if 0 not in x.shape]
            parts = [part for x in given for part in self._parts(x, axis)]
        else:
            old, new, span = self._parts(call.args["self"], axis), call.args["src"], span_of(call)
            earlier = self._written.get(call.site.key, span)
            self._written[call.site.key] = span
            if earlier.start < span.start < earlier.stop:
                raise LoopRefused(call, "overlaps what the turn before has written", COLLECT)
            if earlier.start < span.start and call.args["self"] not in self._buffers:
                raise LoopRefused(call, "writes to only a part of each step in a loop", COLLECT)
            if call.name == "select_scatter":
                shape = resized(result.shape, axis, 1)
                new = self._add(call, "unsqueeze", {"self": new, "dim": axis}, shape)
            before, after = range(span.start), range(span.stop, result.shape[axis])
            parts = [*_within(old, before), *self._parts(new, axis), *_within(old, after)]
        if result in self._unfinished:
            self._buffers[result] = (axis, parts)
            return
        # What was there before the loop is cut up as the loop's results are.
        first, size = parts[0], len(parts[len(parts) // 2].span)
        ends = range(first.span.stop, first.span.start, -size)[::-1]
        head = [_Part(first.tensor, range(max(end - size, first.span.start), end)) for end in ends]
        items = [self._tensor_of(part, axis, call) for part in head + parts[1:]]
        self.joins.append(Join(call, axis, items))
        self.whole.add(result)

    def _parts(self, tensor: Ref, axis: int) -> list[_Part]:
        if tensor in self._buffers:
            return self._buffers[tensor][1]
        return [_Part(tensor, range(tensor.shape[axis]))]

    def _read_back(self, call: Call) -> None:
        """A read from a buffer becomes a use of what was written there."""
        axis, parts = self._buffers[call.args["self"]]
        span, (result,) = span_of(call), call.outputs
        found = [self._tensor_of(part, axis, call) for part in _within(parts, span)]
        shape = resized(call.args["self"].shape, axis, len(span))
        steps = self._add(call, "cat", {"tensors": found, "dim": axis}, shape)
        if call.name == "select":
            steps = self._add(call, "squeeze", {"self": steps, "dim": axis}, result.shape)
        self._same[result] = steps

    def _tensor_of(self, part: _Part, axis: int, like: Call) -> Ref:
        tensor, span = part
        shape = resized(tensor.shape, axis, len(span))
        if shape == tensor.shape:
            return tensor
        if tensor in self.whole:
            piece = Ref(shape, tensor.dtype)
            self.cuts[piece] = Cut((tensor, axis), span, True, like.site.key)
            self.looped.add(piece)
            return piece
        if tensor.value is not None and tensor not in self.looped:
            return Ref(shape, tensor.dtype, tensor.value.narrow(axis, span.start, len(span)))
        args = {"self": tensor, "dim": axis, "start": span.start, "end": span.stop, "step": 1}
        return self._add(like, "slice", args, shape)

    def _add(self, like: Call, name: str, args: dict[str, Any], shape: tuple[int, ...]) -> Ref:
        """Makes and files a call of our own, or works out its result if that is a constant."""
        call = new_call(like, name, args, shape)
        read = values_read(call)
        if all(x.value is not None and x not in self.looped for x in read):
            values = [x.value for x in read if x.value is not None]
            joined = torch.cat(values, args["dim"]) if name == "cat" else values[0]
            return Ref(shape, joined.dtype, joined.reshape(shape))
        self._sort(call)
        return call.outputs[0]


def _within(parts: list[_Part], span: range) -> Iterator[_Part]:
    """Those steps of the joined parts that lie in `span`."""
    start = 0
    for tensor, own in parts:
        if kept := own[max(span.start - start, 0) : max(span.stop - start, 0)]:
            yield _Part(tensor, kept)
        start += len(own)


def _same_work(a: Call, b: Call) -> bool:
    ours, theirs = list(leaves(a.args)), list(leaves(b.args))
    return not a.body and len(ours) == len(theirs) and all(map(same_argument, ours, theirs))


def _draws_anew(call: Call) -> bool:
    """Recurrent layers count as random too, for the dropout that they have in training."""
    return is_random(call.operator) and "train" not in call.args


def _counting_sites(calls: list[Call], sites: Sites) -> set[int]:
    """Where a constant is made from the one of the turn before, as in `count = count + 1`."""
    passed: dict[Ref, set[int]] = {}  # the sites through which each has come
    returns = Counter[int]()
    for call in calls:
        if call.outputs and not call.outputs[0].from_data and sites.repeats(call):
            before = set[int]().union(*(passed.get(x, ()) for x in values_read(call)))
            returns[call.site.key] += call.site.key in before
            passed.update(dict.fromkeys(call.outputs, before | {call.site.key}))
    return {site for site, count in returns.items() if count >= _LEAST_COUNTED}
