"""Finds loops over blocks whose results do not depend on where the blocks end.

Models cut a long signal up to save memory, or to stay within a limit of cuDNN's, and hand a
recurrent layer's state from block to block. One pass over the whole signal gives the same, and its
stream does not have to wait for a block.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from hopline.compiler.tracing.calls import RECURRENT, Call, Ref, leaves, map_leaves, values_read
from hopline.compiler.tracing.loops.pieces import new_call
from hopline.compiler.tracing.loops.turns import Turns, Window
from hopline.program.operations import resized

_STEP_BY_STEP = {"transpose", "permute", "unsqueeze", "clone", "contiguous", "to"}
# They work step by step unless their `dim` is time.
_ALONG_AN_AXIS = {"cat", "select", "slice", "sum", "mean", "var", "softmax"}


def as_one_pass(turns: Turns) -> list[Call] | None:
    """The calls of a typical turn, on whole signals. None unless they surely give the same."""
    size, *other_sizes = set(turns.strides.values())
    steps, *other_steps = {tensor.shape[axis] for tensor, axis in turns.sources}
    if size == 1 or other_sizes or other_steps or turns.first_typical != turns.start or turns.kept:
        return None
    whole: dict[Ref, Ref] = {}  # for each tensor of the turn
    calls = []
    for call in turns.calls[turns.typical].values():
        for piece in values_read(call):
            if (cut := turns.loop.cuts.get(piece)) is not None:
                whole_block = Window(turns.sources.index(cut.source), 0, size, keeps_axis=True)
                if turns.window(cut, turns.typical) == whole_block:
                    whole[piece] = cut.source[0]
        first_states = _first_states(call, turns)
        read = [x for x in values_read(call) if x not in first_states]
        # Time is told by its size, so each block must have one such axis, and nothing else any.
        if any(x.shape.count(size) != (x in whole) for x in read + list(first_states)):
            return None
        if any(x in turns.turn_of and x not in whole for x in read):
            return None
        if not _is_step_by_step(call, size) or (call.name in RECURRENT and not first_states):
            return None
        args = _replaced(call.args, whole | first_states)
        block_shape, dtype = call.outputs[0].shape, call.outputs[0].dtype
        copy = replace(call, args=args, outputs=[])
        copy.outputs.append(Ref(resized(block_shape, block_shape.index(size), steps), dtype))
        copy.outputs += [Ref(last.shape, last.dtype) for last in call.outputs[1:]]
        whole[call.outputs[0]] = copy.outputs[0]
        calls.append(copy)
    for join, blocks in zip(turns.loop.joins, turns.blocks, strict=True):
        block, result = blocks[turns.typical], join.call.outputs[0]
        if block.shape[join.axis] != size or min(blocks) != turns.start:
            return None
        end = result.shape[join.axis]  # a loop may leave out a last block that is not full
        args = {"self": whole[block], "dim": join.axis, "start": 0, "end": end, "step": 1}
        calls.append(replace(new_call(join.call, "slice", args, result.shape), outputs=[result]))
    return calls


def _replaced(args: dict[str, Any], tensors: dict[Ref, Ref]) -> Any:
    return map_leaves(lambda x: tensors.get(x, x) if isinstance(x, Ref) else x, args)


def _first_states(call: Call, turns: Turns) -> dict[Ref, Ref]:
    """For each state that a recurrent layer takes from itself in the turn before, the first one."""
    if call.name not in RECURRENT:
        return {}
    found = {}
    for state, last in zip(leaves(call.args["hx"]), call.outputs[1:], strict=True):
        place = turns.place_of[last]
        first = turns.initial.get(place._replace(turn=turns.start - 1))
        if first and turns.place_of.get(state) == place._replace(turn=place.turn - 1):
            found[state] = first
    return found if len(found) == len(call.outputs) - 1 else {}


def _is_step_by_step(call: Call, size: int) -> bool:
    if call.outputs[0].shape.count(size) != 1:
        return False
    first = values_read(call)[0].shape
    if call.name in RECURRENT:
        return not call.args["bidirectional"] and first[int(call.args["batch_first"])] == size
    if call.name == "cat" and len(call.args["tensors"]) == 1:
        return True
    if call.name in _ALONG_AN_AXIS:
        dims = call.args.get("dim")
        return bool(dims is not None and all(first[dim] != size for dim in leaves(dims)))
    if call.name == "matmul":
        return sum(size in x.shape for x in values_read(call)) == 1
    return call.name in _STEP_BY_STEP or torch.Tag.pointwise in getattr(call.operator, "tags", ())
