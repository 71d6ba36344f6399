"""LSTM, GRU and RNN, as torch's own recurrent layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hopline import primitives
from hopline.compiler.importers.fixed_sizes import for_batch
from hopline.compiler.importers.onnx.registry import Call, Unsupported, integers, operator

# Where torch's gates are among ONNX's.
_GATE_ORDER = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
_LAYERS: dict[tuple[str, ...], Any] = {
    ("LSTM", "sigmoid", "tanh", "tanh"): torch.lstm,
    ("GRU", "sigmoid", "tanh"): torch.gru,
    ("RNN", "tanh"): torch.rnn_tanh,
    ("RNN", "relu"): torch.rnn_relu,
}


def _torch_layer(kind: str, activations: list[str] | None, directions: int) -> Any:
    for (name, *own), layer in _LAYERS.items():
        if name == kind and (
            not activations or [a.lower() for a in activations] == own * directions
        ):
            return layer
    raise Unsupported(f"{kind} with the activations {activations}")


@operator(*_GATE_ORDER)
def _recurrent(
    x: Tensor,
    from_input: Tensor,
    from_hidden: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_hidden: Tensor | None = None,
    first_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    kind = call.node.operator
    directions, _, width = from_hidden.shape
    layer = _torch_layer(kind, activations, directions)
    if input_forget or (peepholes is not None and peepholes.any()):
        raise Unsupported("LSTM with peepholes or input_forget")
    x = x.transpose(0, 1) if layout else x
    if lengths is not None and set(integers(lengths)) != {len(x)}:
        raise Unsupported(f"{kind} on sequences of different lengths")

    def first_state(given: Tensor | None) -> Tensor:
        if given is None:
            return x.new_zeros(directions, x.shape[1], width)
        return for_batch(given.transpose(0, 1) if layout else given, x.shape[1])

    if biases is None:
        biases = from_hidden.new_zeros(directions, 2 * from_hidden.shape[1])
    weights = [
        torch.cat([part.split(width)[gate] for gate in _GATE_ORDER[kind]])
        for side in range(directions)
        for part in (from_input[side], from_hidden[side], *biases[side].chunk(2))
    ]
    state = first_state(first_hidden)
    x = x.flip(0) if direction == "reverse" else x
    if kind == "GRU" and not linear_before_reset:
        y, *last = _reset_first_gru(x, state, weights)
    else:
        states = (state, first_state(first_cell)) if kind == "LSTM" else state
        # With biases, one layer, no dropout, not training, and time first.
        y, *last = layer(x, states, weights, True, 1, 0.0, False, directions == 2, False)
    y = (y.flip(0) if direction == "reverse" else y).unflatten(2, (directions, width))
    if layout:
        return y.transpose(0, 1), *(each.transpose(0, 1) for each in last)
    return y.transpose(1, 2), *last


def _reset_first_gru(x: Tensor, first: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """ONNX's default GRU applies its reset gate before the product, and torch's after it."""
    forward = _reset_first_direction(x, first[0], *weights[:4])
    if len(first) == 1:
        return forward, forward[-1:]
    backward = _reset_first_direction(x.flip(0), first[1], *weights[4:])
    return torch.cat([forward, backward.flip(0)], -1), torch.stack([forward[-1], backward[-1]])


def _reset_first_direction(
    x: Tensor, first: Tensor, from_input: Tensor, from_hidden: Tensor, *biases: Tensor
) -> Tensor:
    to_reset, to_update, to_new = (part.T for part in from_hidden.chunk(3))

    def step(hidden: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        x_reset, x_update, x_new = given.chunk(3, -1)
        reset = (x_reset + hidden @ to_reset).sigmoid()
        candidate = (x_new + (reset * hidden) @ to_new).tanh()
        hidden = candidate + (x_update + hidden @ to_update).sigmoid() * (hidden - candidate)
        return hidden, hidden

    y: Tensor = primitives.scan(step, first, x @ from_input.T + sum(biases), time_axis=0)
    return y
