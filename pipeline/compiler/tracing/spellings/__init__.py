"""Brings other spellings of an operation to the one that has a rule, within one trace.

Each rewrite is exact along any axis, since a single trace does not show which axis is time. The
calls that it makes needless stay in the trace, and the lowering passes them by.
"""

from __future__ import annotations

from collections.abc import Callable

from hopline.compiler.tracing.calls import Call
from hopline.compiler.tracing.spellings.padding import cat_as_padding, write_as_padding
from hopline.compiler.tracing.spellings.picks import (
    gather_as_slice,
    index_as_moves,
    index_put_as_view,
)

_REWRITES: dict[str, Callable[[Call], list[Call] | None]] = {
    "cat": cat_as_padding,
    "slice_scatter": write_as_padding,
    "index": index_as_moves,
    "index_put": index_put_as_view,
    "gather": gather_as_slice,
}


def in_one_form(calls: list[Call]) -> list[Call]:
    return [new for call in calls for new in respelled(call)]


def respelled(call: Call) -> list[Call]:
    """The calls that take its place. The last of them gives its result."""
    rewrite = _REWRITES.get(call.name)
    return (rewrite and rewrite(call)) or [call]
