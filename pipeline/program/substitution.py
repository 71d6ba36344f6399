"""Computes the same values again, from other values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hopline.program import ops
from hopline.program.operations import History, Scan
from hopline.program.value import Value, in_order, made_at, make


def substituted(
    roots: Sequence[Value],
    replacements: Mapping[Value, Value],
    history: Callable[[Value, Value], Value] | None = None,
) -> list[Value]:
    """`roots`, with each key of `replacements` giving way to its value, of the same type.

    Whatever does not depend on one of those stays the same object, and so is shared.
    `history(old, steps)` makes what takes the place of a History whose new steps have changed.
    """
    new = dict(replacements)
    for value in in_order(roots):
        if value in new or not any(arg in new for arg in value.args):
            continue
        with made_at(value.source):
            if isinstance(value.op, Scan):
                new[value] = _scan(value.op, value.args, new)
            elif history and isinstance(value.op, History):
                new[value] = history(value, new[value.args[0]])
            else:
                new[value] = make(value.op, *(new.get(arg, arg) for arg in value.args))
    return [new.get(root, root) for root in roots]


def _scan(scan: Scan, args: Sequence[Value], outside: Mapping[Value, Value]) -> Value:
    """It gets parameters of its own, since the old scan may stay in the same Program."""
    body = scan.body
    carried, frames = ([Value.of(x.op) for x in old] for old in (body.carried, body.frames))
    parameters = dict(zip((*body.carried, *body.frames), (*carried, *frames), strict=True))
    results = substituted([*body.updated, *body.emitted], {**outside, **parameters})
    given = [outside.get(arg, arg) for arg in args[: len(parameters)]]
    return ops.loop(given, carried, frames, results[: len(carried)], results[len(carried) :])
