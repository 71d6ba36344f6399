"""Recurrent layers"""

from __future__ import annotations

from collections.abc import Callable

from hopline.compiler import axes, last_step, origins
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.products import matmul
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal, align, static
from hopline.program import ops
from hopline.program.value import Value, constant, reshape

Cell = Callable[[Value, Value, list[Value]], list[Value]]
"""Gives the next state, from the projected input, the projected hidden state, and the state."""


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [ops.narrow(x, 1, index * width, width) for index in range(count)]


def _lstm(x: Value, h: Value, state: list[Value]) -> list[Value]:
    input_gate, forget_gate, candidate, output_gate = _gates(h + x, 4)
    kept = forget_gate.map("sigmoid") * state[1]
    cell = kept + input_gate.map("sigmoid") * candidate.map("tanh")
    return [output_gate.map("sigmoid") * cell.map("tanh"), cell]


def _gru(x: Value, h: Value, state: list[Value]) -> list[Value]:
    x_reset, x_update, x_new = _gates(x, 3)
    h_reset, h_update, h_new = _gates(h, 3)
    candidate = (x_new + (x_reset + h_reset).map("sigmoid") * h_new).map("tanh")
    return [candidate + (x_update + h_update).map("sigmoid") * (state[0] - candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [(h + x).map("tanh")],
    "rnn_relu": lambda x, h, _: [(h + x).map("max", 0)],
}


def _layer(
    cell: Cell,
    x: Signal,
    start: list[Value],
    weights: list[Signal],
    has_biases: bool,
    feeds_head: bool,
) -> tuple[Signal, list[Value]]:
    """One direction of one layer, over (sequence, batch, features). Also gives the last state."""
    from_input, from_hidden, *rest = (w.permute(range(w.ndim)[::-1]) for w in weights)
    biases = rest[:2] if has_biases else [static(0.0)] * 2
    projection = rest[2:] if has_biases else rest  # only an LSTM with proj_size has one

    def step(state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        state = cell(inputs[0], ops.matmul(state[0], from_hidden.value) + biases[1].value, state)
        if projection:
            state[0] = ops.matmul(state[0], projection[0].value)
        return state, state if feeds_head else state[:1]

    given = matmul(x, from_input) + biases[0]
    if x.axis == 0:  # along time, where only a head can have the last state
        ys = axes.recur(step, start, [given])
        return ys[0], [last_step.read(y).regroup(0, 1).value for y in ys if feeds_head]
    last, (y,) = ops.scan(step, start, [given.value])
    return given.like(y), last


def _reversed(x: Signal) -> Signal:
    return x.like(ops.take(x.value, constant(range(x.shape[0])[::-1])))


def _feeds_head(op: Operation) -> bool:
    """Whether its last state is used, and only for the model's one final result."""
    states = range(1, len(op.call.first.outputs))
    if not all(last_step.leads_to_head(op, index) for index in states):
        return False
    return any(origins.is_read(op.lowering.probes, op.call.output(index)) for index in states)


@rule(*_CELLS)
def recurrent(
    op: Operation,
    x: Signal,
    hx: Signal | list[Signal],
    params: list[Signal],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Signal]:
    """Along time, or along another axis within each frame, where it may run both ways."""
    x = x.move_axis(1, 0) if batch_first else x
    if x.axis == 0 and bidirectional:
        raise Refusal("is bidirectional, so it needs the whole signal", WINDOWED)
    starts = hx if isinstance(hx, list) else [hx]
    moving = [start for start in starts if start.time and not start.is_uniform]
    if x.axis == 2 or any(start.axis != 1 or x.axis != 1 for start in moving):
        raise Refusal("takes the whole signal as its features, or as its first state", WINDOWED)
    if moving:  # it runs within each block of steps, and each block has its own first state
        values, time = align([x, *starts])
        x, *starts = (Signal(value, time) for value in values)
    cell, feeds_head = _CELLS[op.name], x.axis == 0 and _feeds_head(op)
    directions = 2 if bidirectional else 1
    count = len(params) // (num_layers * directions)  # weights for each direction of a layer
    finals = []
    for layer in range(num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            start = [reshape(ops.narrow(s.value, 0, index, 1), s.shape[1:]) for s in starts]
            is_backward = index % directions == 1
            weights = params[index * count : (index + 1) * count]
            y, last = _layer(
                cell, _reversed(x) if is_backward else x, start, weights, has_biases, feeds_head
            )
            outputs.append(_reversed(y) if is_backward else y)
            finals.append([reshape(state, (1, *state.shape)) for state in last])
        x = axes.concat(outputs, 2)
    joined = [ops.concat(column, 0) for column in zip(*finals, strict=True)]
    last_states = [Signal(value) if feeds_head else x.like(value) for value in joined]
    return [x.move_axis(0, 1) if batch_first else x, *last_states]
