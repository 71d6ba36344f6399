"""Recurrent layers"""

from __future__ import annotations

from collections.abc import Callable

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.products import matmul
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal, static
from hopline.program import ops
from hopline.program.value import Value, constant, reshape

Cell = Callable[[Value, Value, list[Value]], list[Value]]


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [ops.narrow(x, 1, index * width, width) for index in range(count)]


def _lstm(given: Value, recalled: Value, state: list[Value]) -> list[Value]:
    admit, keep, candidate, release = _gates(recalled + given, 4)
    cell = keep.map("sigmoid") * state[1] + admit.map("sigmoid") * candidate.map("tanh")
    return [release.map("sigmoid") * cell.map("tanh"), cell]


def _gru(given: Value, recalled: Value, state: list[Value]) -> list[Value]:
    x, h = _gates(given, 3), _gates(recalled, 3)
    candidate = (x[2] + (x[0] + h[0]).map("sigmoid") * h[2]).map("tanh")
    return [candidate + (x[1] + h[1]).map("sigmoid") * (state[0] - candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, recalled, _: [(recalled + given).map("tanh")],
    "rnn_relu": lambda given, recalled, _: [(recalled + given).map("max", 0)],
}


def _layer(
    cell: Cell, x: Signal, start: list[Value], weights: list[Signal], has_biases: bool
) -> tuple[Signal, list[Value]]:
    """One direction of one layer, over (sequence, batch, features). Also gives the last state."""
    from_input, from_hidden, *rest = (w.permute(range(w.ndim)[::-1]) for w in weights)
    biases, projection = (rest[:2], rest[2:]) if has_biases else ([static(0.0)] * 2, rest)

    def step(state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        state = cell(inputs[0], ops.matmul(state[0], from_hidden.value) + biases[1].value, state)
        if projection:
            state[0] = ops.matmul(state[0], projection[0].value)
        return state, state[:1]

    given = matmul(x, from_input) + biases[0]
    if x.axis == 0:
        return axes.recur(step, start, [given])[0], []
    last, (y,) = ops.scan(step, start, [given.value])
    return given.like(y), last


def _reversed(x: Signal) -> Signal:
    return x.like(ops.take(x.value, constant(range(x.shape[0])[::-1])))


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
    if x.axis == 2 or any(start.time and not start.is_uniform for start in starts):
        raise Refusal("has time in its features or in its first state")
    cell, directions = _CELLS[op.step.first.name], 1 + bidirectional
    count, finals = len(params) // (num_layers * directions), []
    for layer in range(num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            start = [reshape(ops.narrow(s.value, 0, index, 1), s.shape[1:]) for s in starts]
            order = _reversed if index % directions else lambda signal: signal
            weights = params[index * count : (index + 1) * count]
            y, last = _layer(cell, order(x), start, weights, has_biases)
            outputs.append(order(y))
            finals.append([reshape(state, (1, *state.shape)) for state in last])
        x = axes.concat(outputs, 2)
    last_states = [x.like(ops.concat(column, 0)) for column in zip(*finals, strict=True)]
    return [x.move_axis(0, 1) if batch_first else x, *last_states]
