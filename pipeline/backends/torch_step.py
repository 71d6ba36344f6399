"""A Program as a pure function of tensors: the reference, and what a CUDA graph captures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.program.program import Program
from hopline.program.value import POINTWISE, DType, Value

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "rounded_mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift": torch.bitwise_right_shift,
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
}
_POINTWISE = {name: _RENAMED.get(name) or getattr(torch, name) for name in POINTWISE}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


class Step:
    """Takes the `active` mask, the inputs and the state. Gives the outputs and the next state."""

    def __init__(self, program: Program, most_slots: int, device: str, options: Sequence[str]):
        """With fp16 or bf16 among `options`, products but for Fourier transforms take that."""
        self._program, self._slots = program, most_slots
        self._half = next((_HALVES[name] for name in options if name in _HALVES), None)
        self._rows = torch.arange(most_slots, device=device)
        self._constants = {
            value: torch.tensor(np.array(value.array)[None]).to(device)
            for value in program.values
            if value.is_constant
        }
        self._halved = {
            arg: self._constants[arg].to(self._half)
            for value in program.walk()
            if self._is_halved(value)
            for arg in value.args
            if arg.is_constant
        }
        self._work = [v for v in program.values if v.op not in ("constant", "input", "state")]
        self._histories = [value for value in self._work if value.op == "history"]
        kept = {*program.outputs, *program.updates.values(), *self._histories}
        last_uses = {arg: value for value in self._work for arg in value.args if arg not in kept}
        self._finished: dict[Value, list[Value]] = {value: [] for value in self._work}
        for arg, value in last_uses.items():
            self._finished[value].append(arg)

    def __call__(self, active: Tensor, *tensors: Tensor) -> list[Tensor]:
        program, self._slots = self._program, len(active)
        inputs = dict(zip(program.inputs, tensors, strict=False))
        self._state = state = dict(zip(program.state, tensors[len(inputs) :], strict=True))
        known: dict[Value, Any] = dict(self._constants)
        for value in program.values:
            if value.op in ("input", "state"):
                known[value] = (inputs if value.op == "input" else state)[value.attrs["name"]]
        for value in self._work:
            self._run([value], known)
            for arg in self._finished[value]:
                del known[arg]
        fresh = {s.attrs["name"]: known[new] for s, new in program.updates.items()}
        for value in self._histories:
            axis, steps = value.attrs["axis"] + 1, value.attrs["steps"]
            fresh[value.attrs["name"]] = known[value].narrow(axis, -steps, steps)
        return [known[output] for output in program.outputs] + [
            torch.where(active.view(-1, *[1] * (old.ndim - 1)), fresh[name], old)
            for name, old in state.items()
        ]

    def fused(self, examples: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        """The same function, through `torch.compile`, which sees only the operations."""
        from torch.fx.experimental.proxy_tensor import make_fx

        operations = make_fx(lambda *tensors: self(*tensors))(*(x.clone() for x in examples))
        compiled = torch.compile(operations, dynamic=False, fullgraph=True)
        with torch.no_grad():
            compiled(*examples)
        return compiled

    def _is_halved(self, value: Value) -> bool:
        return bool(self._half) and value.op in ("matmul", "conv") and not value.attrs.get("exact")

    def _run(self, values: Iterable[Value], known: dict[Value, Any]) -> None:
        """A tensor's leading axis is the slots', or of size one where all slots agree."""
        for value in values:
            args = [known[arg] for arg in value.args]
            if value.op in _POINTWISE:
                known[value] = _POINTWISE[value.op](*args)
            elif value.op == "scan":
                known[value] = self._scan(value, args, known)
            elif self._is_halved(value):
                halves = (self._halved.get(a, known[a]).to(self._half) for a in value.args)
                known[value] = getattr(self, f"_{value.op}")(value, *halves).float()
            else:
                known[value] = getattr(self, f"_{value.op}")(value, *args)

    def _per_slot(self, x: Tensor) -> Tensor:
        return x.expand(self._slots, *x.shape[1:])

    def _cast(self, value: Value, x: Tensor) -> Tensor:
        return x.to(torch_dtype(value.dtype))

    def _reshape(self, value: Value, x: Tensor) -> Tensor:
        return x.reshape(len(x), *value.shape)

    def _transpose(self, value: Value, x: Tensor) -> Tensor:
        return x.permute(0, *(axis + 1 for axis in value.attrs["order"]))

    def _slice(self, value: Value, x: Tensor) -> Tensor:
        axis, start, step = (value.attrs[name] for name in ("axis", "start", "step"))
        span = slice(start, start + value.shape[axis] * step, step)
        return x[(slice(None),) * (axis + 1) + (span,)]

    def _broadcast(self, value: Value, x: Tensor) -> Tensor:
        return x.expand(len(x), *value.shape)

    def _concat(self, value: Value, *parts: Tensor) -> Tensor:
        return torch.cat([self._per_slot(part) for part in parts], value.attrs["axis"] + 1)

    def _take(self, value: Value, table: Tensor, index: Tensor) -> Tensor:
        rows = self._rows[: len(table)].view(-1, *[1] * (index.ndim - 1))
        return table[rows, index]

    def _reduce(self, value: Value, x: Tensor) -> Tensor:
        axes = [axis + 1 for axis in value.attrs["axes"]]
        return _REDUCTIONS[value.attrs["kind"]](x, axes, keepdim=True)

    def _matmul(self, value: Value, a: Tensor, b: Tensor) -> Tensor:
        shared = b.shape[:-2].numel() == 1  # as a plain matrix, all rows make one product
        return torch.matmul(a, b.reshape(b.shape[-2:]) if shared else b)

    def _conv(self, value: Value, x: Tensor, weight: Tensor) -> Tensor:
        stride, dilation, groups = (value.attrs[name] for name in ("stride", "dilation", "groups"))
        convolve = _CONVOLUTIONS[value.ndim]
        if len(weight) == 1:
            y = convolve(x.flatten(0, 1), weight[0], None, stride, 0, dilation, groups)
            return y.unflatten(0, (len(x), -1))  # type: ignore[no-any-return]
        # Each slot has weights of its own, so the slots become groups.
        x = self._per_slot(x).transpose(0, 1).flatten(1, 2)
        y = convolve(x, weight.flatten(0, 1), None, stride, 0, dilation, groups * self._slots)
        return y.unflatten(1, (self._slots, -1)).transpose(0, 1)  # type: ignore[no-any-return]

    def _history(self, value: Value, x: Tensor) -> Tensor:
        return self._concat(value, self._state[value.attrs["name"]], x)

    def _scan(self, value: Value, args: list[Tensor], known: dict[Value, Any]) -> list[Tensor]:
        body = value.attrs["body"]
        state, xs = args[: len(body.carried)], args[len(body.carried) :]
        turns = []
        for turn in range(value.attrs["count"]):
            known.update(zip(body.carried, state, strict=True))
            known.update((frame, x[:, turn]) for frame, x in zip(body.frames, xs, strict=False))
            self._run(body.values, known)
            state = [known[new] for new in body.updated]
            turns.append([self._per_slot(known[y]) for y in body.emitted])
        return state + [torch.stack(column, 1) for column in zip(*turns, strict=True)]

    def _result(self, value: Value, results: list[Tensor]) -> Tensor:
        return results[value.attrs["index"]]  # type: ignore[no-any-return]

    def _torch(self, value: Value, *args: Tensor) -> Tensor:
        rows = zip(*(self._per_slot(arg) for arg in args), strict=True)
        results = torch.stack([value.attrs["call"](*row) for row in rows])
        return results.to(torch_dtype(value.dtype))
