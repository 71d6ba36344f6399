"""Brings other spellings of an operation to the one that has a rule, within one trace.

Each rewrite is exact along any axis, since a single trace does not show which axis is time. The
calls that it makes needless stay in the trace, and the lowering passes them by.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hopline.compiler.tracing.calls import Call, Ref
from hopline.program.operations import resized

RESHAPES = ("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
COPIES = ("clone", "contiguous")
_FILLS = {"zeros": 0, "ones": 1, "full": None}


def in_one_form(calls: list[Call]) -> list[Call]:
    return [new for call in calls for new in respelled(call)]


def respelled(call: Call) -> list[Call]:
    """The calls that take its place. The last of them gives its result."""
    rewrite = _REWRITES.get(call.name)
    return (rewrite and rewrite(call)) or [call]


def _instead_of(call: Call, operator: Any, result: Ref | None = None, **args: Any) -> Call:
    """A call that gives the same result, or `result` on the way to it."""
    name = operator.overloadpacket.__name__
    new = Call(name, args, call.site, call.label, operator, [result or call.outputs[0]])
    if result:
        result.call = new
    return new


class Steps(NamedTuple):
    """Which steps of `source` a tensor holds along one axis, in their order."""

    source: Ref
    indices: range


def steps_of(ref: Ref, axis: int) -> Steps:
    """Follows a tensor back through the slices, flips and copies along `axis` that made it."""
    picks = []
    while call := ref.call:
        if call.name == "slice" and call.args["dim"] % len(ref.shape) == axis:
            picks.append(slice(call.args["start"], call.args["end"], call.args["step"]))
        elif call.name == "flip" and [dim % len(ref.shape) for dim in call.args["dims"]] == [axis]:
            picks.append(slice(None, None, -1))
        elif call.name not in (*COPIES, "slice") or call.args["self"].shape != ref.shape:
            break
        ref = call.args["self"]
    indices = range(ref.shape[axis])
    for pick in reversed(picks):
        indices = indices[pick]
    return Steps(ref, indices)


def _repeated_step(piece: Ref, axis: int) -> Steps | None:
    """The one step that a tensor repeats along `axis`, as `x[..., :1].expand(...)` does."""
    one_step = resized(piece.shape, axis, 1)
    around = math.prod(one_step[:axis]), math.prod(one_step[axis + 1 :])
    ref = piece
    while (call := ref.call) and call.name in (*RESHAPES, *COPIES, "expand", "repeat"):
        source = call.args["self"]
        if call.name in ("expand", "repeat"):
            old = (1,) * (len(ref.shape) - len(source.shape)) + source.shape
            for grown in (dim for dim, size in enumerate(old) if size != ref.shape[dim]):
                if old[grown] > 1 or (math.prod(old[:grown]), math.prod(old[grown:])) != around:
                    return None
        ref = source
    if call and call.name == "select":
        ref, index = call.args["self"], call.args["index"]
        if call.args["dim"] % len(ref.shape) != axis or resized(ref.shape, axis, 1) != one_step:
            return None
        source, indices = steps_of(ref, axis)
        return Steps(source, indices[index:][:1])
    return steps_of(ref, axis) if ref.shape == one_step else None


def _fill(ref: Ref) -> float | None:
    """The number that a tensor was filled with, as by `zeros` or `new_full`."""
    while (call := ref.call) and call.name in (*RESHAPES, *COPIES, "expand", "repeat", "to"):
        ref = call.args["self"]
    kind = call.name.removeprefix("new_").removesuffix("_like") if call else ""
    if not call or kind not in _FILLS:
        return None
    fill = call.args.get("fill_value", _FILLS[kind])
    return fill if isinstance(fill, int | float) else None


class _Padding(NamedTuple):
    mode: str
    fill: float | None = None


def _padding(piece: Ref, body: Steps, axis: int, is_head: bool) -> _Padding | None:
    """What kind of padding a piece is, for the body that it is put before or after."""
    if (fill := _fill(piece)) is not None:
        return _Padding("constant", fill)
    edge = body.indices[0 if is_head else -1]
    source, indices = steps_of(piece, axis)
    if source is body.source and indices.step == -1:
        gap = indices.stop + 1 - edge if is_head else edge - indices.start
        return {0: _Padding("symmetric"), 1: _Padding("reflect")}.get(gap)
    is_edge = _repeated_step(piece, axis) == (body.source, range(edge, edge + 1))
    return _Padding("replicate") if is_edge else None


def _pad_call(
    call: Call, x: Ref, axis: int, amounts: list[int], kind: _Padding, result: Ref | None = None
) -> Call:
    pad = [0, 0] * (len(x.shape) - 1 - axis) + amounts
    operator = torch.ops.aten.pad.default
    return _instead_of(call, operator, result, self=x, pad=pad, mode=kind.mode, value=kind.fill)


def _cat_as_padding(call: Call) -> list[Call] | None:
    """A signal joined with copies of its own edges, or followed by a constant."""
    pieces, result = call.args["tensors"], call.outputs[0]
    axis = call.args["dim"] % len(result.shape)
    if len(pieces) < 2 or any(
        (x.dtype, len(x.shape)) != (result.dtype, len(result.shape)) for x in pieces
    ):
        return None

    def likeness_to_body(index: int) -> int:
        piece = pieces[index]
        is_padding = _fill(piece) is not None or steps_of(piece, axis).indices.step != 1
        return 0 if is_padding else 1 if _repeated_step(piece, axis) else piece.shape[axis]

    middle = max(range(len(pieces)), key=likeness_to_body)
    x, body = pieces[middle], steps_of(pieces[middle], axis)
    if not likeness_to_body(middle) or not body.indices:
        return None
    sides = []
    for side, is_head in ((pieces[:middle], True), (pieces[middle + 1 :], False)):
        kinds = {_padding(piece, body, axis, is_head) for piece in side}
        is_mirrored_twice = len(side) > 1 and kinds & {_Padding("reflect"), _Padding("symmetric")}
        if None in kinds or len(kinds) > 1 or is_mirrored_twice:
            return None
        sides.append((next(iter(kinds), None), sum(piece.shape[axis] for piece in side)))
    (head, before), (tail, after) = sides
    if head and head.mode == "constant" and (not tail or tail.mode == "constant"):
        return None  # the rule for `cat` takes any fixed steps before the signal
    if head and tail and head != tail:
        longer = Ref(resized(x.shape, axis, x.shape[axis] + after), x.dtype)
        first = _pad_call(call, x, axis, [0, after], tail, longer)
        return [first, _pad_call(call, longer, axis, [before, 0], head)]
    kind = head or tail
    assert kind is not None
    return [_pad_call(call, x, axis, [before, after], kind)]


def _write_as_padding(call: Call) -> list[Call] | None:
    """A signal that is written into a longer tensor of zeros."""
    buffer, x = call.args["self"], call.args["src"]
    axis, fill = call.args["dim"] % len(x.shape), _fill(buffer)
    if fill is None or call.args["step"] != 1 or not x.from_data:
        return None
    size, kind = buffer.shape[axis], _Padding("constant", fill)
    start = range(size)[call.args["start"] :].start
    amounts = [0, size - start - x.shape[axis]]
    if not call.args["start"]:
        return [_pad_call(call, x, axis, amounts, kind)]
    # Only the end is padded, which shows the rules how long the zeros are. The write itself stays,
    # since streams have saved its state.
    longer = Ref(resized(x.shape, axis, size - start), x.dtype)
    args = call.args | {"src": longer, "end": None}
    return [
        _pad_call(call, x, axis, amounts, kind, longer),
        _instead_of(call, call.operator, **args),
    ]


def _holds_only(ref: Ref | None, wanted: Any) -> bool:
    return ref is not None and ref.value is not None and bool((ref.value == wanted).all())


def _is_full_mask(indices: list[Ref | None]) -> bool:
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and not any(skipped)
    return is_mask and _holds_only(mask, True)


def _reshape_call(call: Call, x: Ref) -> list[Call]:
    shape = list(call.outputs[0].shape)
    return [_instead_of(call, torch.ops.aten.reshape.default, self=x, shape=shape)]


def _index_as_view(call: Call) -> list[Call] | None:
    """`x[mask]` where no step is padding, and `x[arange(batch), lengths - 1]`."""
    x, indices = call.args["self"], call.args["indices"]
    if _is_full_mask(indices):
        return _reshape_call(call, x)
    rows, *between, last = indices if len(indices) > 1 else [None, None]
    axis = len(indices) - 1
    if rows is None or rows.dtype == torch.bool or rows.shape != x.shape[:1] or any(between):
        return None
    is_last_step = _holds_only(last, x.shape[axis] - 1) and len(last.shape) < 2
    if not is_last_step or not _holds_only(rows, torch.arange(x.shape[0])):
        return None
    return [_instead_of(call, torch.ops.aten.select.int, self=x, dim=axis, index=-1)]


def _index_put_as_view(call: Call) -> list[Call] | None:
    """`y[mask] = values`, where no step is padding."""
    values, result = call.args["values"], call.outputs[0]
    fills_all = math.prod(values.shape) == math.prod(result.shape) and not call.args["accumulate"]
    return (
        _reshape_call(call, values) if fills_all and _is_full_mask(call.args["indices"]) else None
    )


def _gather_as_slice(call: Call) -> list[Call] | None:
    """`x.gather(dim, lengths - 1)`."""
    x, index = call.args["self"], call.args["index"]
    axis = call.args["dim"] % max(len(x.shape), 1)
    if index.shape != resized(x.shape, axis, 1) or not _holds_only(index, x.shape[axis] - 1):
        return None
    operator = torch.ops.aten.slice.Tensor
    return [_instead_of(call, operator, self=x, dim=axis, start=-1, end=None, step=1)]


_REWRITES: dict[str, Callable[[Call], list[Call] | None]] = {
    "cat": _cat_as_padding,
    "slice_scatter": _write_as_padding,
    "index": _index_as_view,
    "index_put": _index_put_as_view,
    "gather": _gather_as_slice,
}
