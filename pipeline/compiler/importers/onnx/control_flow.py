"""Branches, loops and sequences. They run as Python's own, so the tracer treats them as such."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from hopline.compiler.importers.onnx.registry import (
    OPERATORS,
    Call,
    Graph,
    integers,
    number,
    operator,
)

OPERATORS |= {
    "SequenceAt": lambda sequence, place: sequence[number(place)],
    "SequenceConstruct": lambda *tensors: list(tensors),
    "SequenceEmpty": lambda dtype=1: [],
    "SequenceLength": lambda sequence: torch.tensor(len(sequence)),
}


@operator("SequenceInsert")
def _inserted(sequence: list[Tensor], x: Tensor, place: Tensor | None = None) -> list[Tensor]:
    at = len(sequence) if place is None else number(place)
    return [*sequence[:at], x, *sequence[at:]]


@operator("SplitToSequence")
def _pieces(
    x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(integers(split) if split.ndim else number(split), axis))


@operator("ConcatFromSequence")
def _joined(sequence: list[Tensor], axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@operator("If")
def _branch(
    holds: Tensor, *, then_branch: Graph, else_branch: Graph, call: Call
) -> tuple[Any, ...]:
    return tuple(call.run(then_branch if holds else else_branch, []))


@operator("Loop")
def _loop(
    turns: Tensor | None, goes_on: Tensor | None, *first: Any, body: Graph, call: Call
) -> tuple[Any, ...]:
    has_condition = goes_on is not None
    condition = torch.tensor(True) if goes_on is None else goes_on
    carried, emitted = list(first), []
    for turn in itertools.count() if turns is None else range(number(turns)):
        if has_condition and not condition:
            break
        condition, *results = call.run(body, [torch.tensor(turn), condition, *carried])
        carried = results[: len(first)]
        emitted.append(results[len(first) :])
    return *carried, *(torch.stack(column) for column in zip(*emitted, strict=True))


@operator("Scan")
def _scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    call: Call,
) -> tuple[Any, ...]:
    carried, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    sources = [
        (x.flip(axis) if backward else x).unbind(axis)
        for x, axis, backward in _with_axes(scanned, scan_input_axes, scan_input_directions)
    ]
    emitted = []
    for frames in zip(*sources, strict=True):
        results = call.run(body, [*carried, *frames])
        emitted.append(results[len(carried) :])
        carried = results[: len(carried)]
    columns = _with_axes(list(zip(*emitted, strict=True)), scan_output_axes, scan_output_directions)
    stacked = (torch.stack(ys[::-1] if backward else ys, axis) for ys, axis, backward in columns)
    return *carried, *stacked


def _with_axes(items: Any, axes: list[int] | None, directions: list[int] | None) -> Any:
    zeros = [0] * len(items)
    return zip(items, axes or zeros, directions or zeros, strict=True)
