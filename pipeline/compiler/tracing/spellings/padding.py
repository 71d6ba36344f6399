"""Padding that a model builds by hand, as `pad`."""

from __future__ import annotations

from typing import NamedTuple

import torch

from hopline.compiler.tracing.calls import Call, Ref
from hopline.compiler.tracing.spellings.new_calls import instead_of, on_the_way
from hopline.compiler.tracing.spellings.sources import Steps, fill_of, repeated_step, steps_of
from hopline.program.operations import resized


class Padding(NamedTuple):
    """A mode of `F.pad`, or "symmetric", and the number that a constant one fills with."""

    mode: str
    fill: float | None = None


def _padding(piece: Ref, body: Steps, axis: int, is_head: bool) -> Padding | None:
    """What kind of padding a piece is, for the body that it is put before or after."""
    if (fill := fill_of(piece)) is not None:
        return Padding("constant", fill)
    edge = body.indices[0 if is_head else -1]
    source, indices = steps_of(piece, axis)
    is_inside = all(index in body.indices for index in (*indices[:1], *indices[-1:]))
    if source is body.source and indices.step == -1 and is_inside:
        gap = indices.stop + 1 - edge if is_head else edge - indices.start
        return {0: Padding("symmetric"), 1: Padding("reflect")}.get(gap)
    is_edge = repeated_step(piece, axis) == (body.source, range(edge, edge + 1))
    return Padding("replicate") if is_edge else None


def _own_steps(piece: Ref, axis: int) -> int:
    """How many different steps it has in their order. The piece with the most is the signal."""
    if fill_of(piece) is not None or steps_of(piece, axis).indices.step != 1:
        return 0
    return 1 if repeated_step(piece, axis) else piece.shape[axis]


def pad_call(call: Call, x: Ref, axis: int, amounts: list[int], kind: Padding) -> Call:
    pad = [0, 0] * (len(x.shape) - 1 - axis) + amounts
    operator = torch.ops.aten.pad.default
    return instead_of(call, operator, self=x, pad=pad, mode=kind.mode, value=kind.fill)


def cat_as_padding(call: Call) -> list[Call] | None:
    """A signal joined with copies of its own edges, or followed by a constant."""
    pieces, result = call.args["tensors"], call.outputs[0]
    axis = call.args["dim"] % len(result.shape)
    if len(pieces) < 2 or any(
        (x.dtype, len(x.shape)) != (result.dtype, len(result.shape)) for x in pieces
    ):
        return None

    own_steps = [_own_steps(piece, axis) for piece in pieces]
    middle = own_steps.index(max(own_steps))
    x, body = pieces[middle], steps_of(pieces[middle], axis)
    if not own_steps[middle] or not body.indices:
        return None
    sides = []
    for side, is_head in ((pieces[:middle], True), (pieces[middle + 1 :], False)):
        kinds = {_padding(piece, body, axis, is_head) for piece in side}
        is_mirrored_twice = len(side) > 1 and kinds & {Padding("reflect"), Padding("symmetric")}
        if None in kinds or len(kinds) > 1 or is_mirrored_twice:
            return None
        sides.append((next(iter(kinds), None), sum(piece.shape[axis] for piece in side)))
    (head, before), (tail, after) = sides
    if head and not any(piece.from_data for piece in pieces if piece is not x):
        return None  # the rule for `cat` takes any fixed steps before the signal
    if head and tail and head != tail:
        first = pad_call(call, x, axis, [0, after], tail)
        longer = on_the_way(first, resized(x.shape, axis, x.shape[axis] + after))
        return [first, pad_call(call, longer, axis, [before, 0], head)]
    kind = head or tail
    assert kind is not None
    return [pad_call(call, x, axis, [before, after], kind)]


def write_as_padding(call: Call) -> list[Call] | None:
    """A signal that is written into zeros, or zeros over the steps that `roll` wrapped round."""
    target, x = call.args["self"], call.args["src"]
    axis = call.args["dim"] % len(x.shape)
    size = target.shape[axis]
    written = range(size)[call.args["start"] : call.args["end"] : call.args["step"]]
    start, after = written.start, size - written.start - len(written)
    if written.step != 1:
        return None
    if (roll := target.call) and roll.name == "roll" and (fill := fill_of(x)) is not None:
        shift = len(written) if after else -len(written)
        dims = [dim % len(x.shape) for dim in roll.args["dims"]]
        if (start and after) or dims != [axis] or roll.args["shifts"] != [shift]:
            return None
        kind = Padding("constant", fill)
        return [pad_call(call, roll.args["self"], axis, [shift, -shift], kind)]
    if (fill := fill_of(target)) is None or not x.from_data:
        return None
    padded = pad_call(call, x, axis, [0, after], Padding("constant", fill))
    if not call.args["start"]:
        return [padded]
    # Only the end is padded, which shows the rules how long the zeros are. The write itself stays,
    # since streams have saved its state.
    longer = on_the_way(padded, resized(x.shape, axis, size - start))
    return [padded, instead_of(call, call.operator, **call.args | {"src": longer, "end": None})]
