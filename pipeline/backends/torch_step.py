"""A Program as torch's operations: the reference, and what a CUDA graph captures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, assert_never

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.backends.stopwatch import ValueStopwatch
from hopline.backends.torch_state import StateInHop, TorchState, torch_dtype
from hopline.program import operations as op
from hopline.program.program import Program
from hopline.program.value import Value

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# One for each row of `POINTWISE`.
KERNELS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "rounded_mul": torch.mul,
    "div": torch.div,
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "max": torch.maximum,
    "min": torch.minimum,
    "neg": torch.neg,
    "abs": torch.abs,
    "copysign": torch.copysign,
    "sqrt": torch.sqrt,
    "floor": torch.floor,
    "round": torch.round,
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift": torch.bitwise_right_shift,
    "where": torch.where,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "atan": torch.atan,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "pow": torch.pow,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def _multiply_adds(program: Program) -> dict[Value, tuple[Value, Value]]:
    """The sums that are one kernel together with a product: that product, and the other term."""
    uses = program.uses()
    return {
        value: (product, term)
        for value in program.walk()
        if value.op.opcode == "add" and value.dtype.kind == "f"
        for product, term in (value.args, value.args[::-1])
        if product.op.opcode == "mul" and uses[product] == 1 and product is not term
    }


def _may_be_halved(value: Value) -> bool:
    return isinstance(value.op, op.Conv) or value.op == op.Matmul(exact=False)


class TorchStep:
    """Takes the `active` mask, the inputs, the outputs and the state, and writes the last two."""

    def __init__(
        self, program: Program, most_slots: int, device: torch.device, options: Sequence[str]
    ) -> None:
        """With fp16 or bf16 among `options`, products run in that, unless they are `exact`."""
        self._program, self._slots, self._is_traced = program, most_slots, "compile" in options
        self._half = next((_HALVES[name] for name in options if name in _HALVES), None)
        self._rows = torch.arange(most_slots, device=device)
        self.state = TorchState(program, device)
        self._constants = {
            value: torch.tensor(np.array(value.array)[None]).to(device)
            for value in program.values
            if value.is_constant
        }
        self._in_half = {value for value in program.walk() if self._half and _may_be_halved(value)}
        self._halved = {
            arg: self._constants[arg].to(self._half)
            for value in self._in_half
            for arg in value.args
            if arg.is_constant
        }
        self._multiply_adds = _multiply_adds(program)
        self._fused_products = {product for product, _ in self._multiply_adds.values()}
        self._work = [value for value in program.values if value.op.arity != 0]
        self.stopwatch = ValueStopwatch(self._work)
        # Each tensor is dropped after its last use, so that its memory can serve another.
        kept = {*program.outputs, *program.updates.values()}
        last_uses = {arg: value for value in self._work for arg in value.args if arg not in kept}
        self._finished: dict[Value, list[Value]] = {value: [] for value in self._work}
        for arg, value in last_uses.items():
            self._finished[value].append(arg)

    def __call__(self, active: Tensor, *tensors: Tensor) -> None:
        program, self._slots, rest = self._program, len(active), iter(tensors)
        inputs = {name: next(rest) for name in program.inputs}
        outputs = [next(rest) for _ in program.outputs]
        state = dict(zip(program.state, rest, strict=True))
        self._in_hop = StateInHop(self.state, state)
        known: dict[Value, Any] = dict(self._constants)
        for value in program.values:
            if isinstance(value.op, op.Input):
                known[value] = inputs[value.name]
            elif isinstance(value.op, op.State):
                known[value] = state[value.name]
        for value in self.stopwatch.values():
            self._run([value], known)
            for arg in self._finished[value]:
                del known[arg]
        for buffer, output in zip(outputs, program.outputs, strict=True):
            buffer.copy_(known[output])
        updates = {old.name: known[new] for old, new in program.updates.items()}
        self._in_hop.advance(active, updates, self._is_traced)
        del self._in_hop

    def fused(self, examples: Sequence[Tensor]) -> Callable[..., None]:
        """The same step through `torch.compile`, which sees only the operations."""
        from torch.fx.experimental.proxy_tensor import make_fx

        operations = make_fx(lambda *tensors: self(*tensors))(*(x.clone() for x in examples))
        compiled = torch.compile(operations, dynamic=False, fullgraph=True)
        with torch.no_grad():
            compiled(*examples)
        return compiled

    def _run(self, values: Iterable[Value], known: dict[Value, Any]) -> None:
        for value in values:
            if value in self._in_half:
                halves = [self._halved.get(arg, known[arg]).to(self._half) for arg in value.args]
                known[value] = self._compute(value, halves, known).float()
            elif value in self._fused_products:  # its factors wait for the sum that reads them
                known[value] = [known[arg] for arg in value.args]
            elif value in self._multiply_adds:
                product, term = self._multiply_adds[value]
                known[value] = torch.addcmul(known[term], *known[product])
            else:
                known[value] = self._compute(value, [known[arg] for arg in value.args], known)

    def _compute(self, value: Value, args: list[Tensor], known: dict[Value, Any]) -> Any:
        """A tensor's leading axis is the slots', or of size one where all slots agree."""
        x = args[0]
        match value.op:
            case op.Pointwise(function):
                return KERNELS[function](*args)
            case op.Cast(dtype):
                return x.to(torch_dtype(dtype))
            case op.Reshape(shape):
                return x.reshape(len(x), *shape)
            case op.Transpose(order):
                return x.permute(0, *(axis + 1 for axis in order))
            case op.Slice(axis):
                return x[(slice(None),) * (axis + 1) + (value.op.span,)]
            case op.Broadcast(shape):
                return x.expand(len(x), *shape)
            case op.Concat(axis):
                return self._concat(args, axis)
            case op.Take():
                return self._take(*args)
            case op.Reduce(kind, axes):
                return _REDUCTIONS[kind](x, [axis + 1 for axis in axes], keepdim=True)
            case op.Matmul():
                return self._matmul(*args)
            case op.Conv():
                return self._conv(value.op, *args)
            case op.History():
                return self._in_hop.window(value.name, x)
            case op.Scan():
                return self._scan(value.op, args, known)
            case op.Result(index):
                return x[index]
            case op.Torch():
                rows = zip(*map(self._per_slot, args), strict=True)
                results = torch.stack([value.op.call(*row) for row in rows])
                return results.to(torch_dtype(value.dtype))
            case op.Constant() | op.Input() | op.State() | op.Parameter():
                raise ValueError(f"{value} is given, not computed")
            case _:
                assert_never(value.op)

    def _per_slot(self, x: Tensor) -> Tensor:
        return x.expand(self._slots, *x.shape[1:])

    def _concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([self._per_slot(part) for part in parts], axis + 1)

    def _take(self, table: Tensor, index: Tensor) -> Tensor:
        rows = self._rows[: len(table)].view(-1, *[1] * (index.ndim - 1))
        return table[rows, index]

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        is_shared = b.shape[:-2].numel() == 1  # as a plain matrix, all rows make one product
        return torch.matmul(a, b.reshape(b.shape[-2:]) if is_shared else b)

    def _conv(self, conv: op.Conv, x: Tensor, weight: Tensor) -> Tensor:
        stride, dilation, groups = conv.stride, conv.dilation, conv.groups
        convolve = _CONVOLUTIONS[len(stride)]
        if len(weight) == 1:
            y = convolve(x.flatten(0, 1), weight[0], None, stride, 0, dilation, groups)
            return y.unflatten(0, (len(x), -1))  # type: ignore[no-any-return]
        # Each slot has weights of its own, so the slots become groups.
        x = self._per_slot(x).transpose(0, 1).flatten(1, 2)
        y = convolve(x, weight.flatten(0, 1), None, stride, 0, dilation, groups * self._slots)
        return y.unflatten(1, (self._slots, -1)).transpose(0, 1)  # type: ignore[no-any-return]

    def _scan(self, scan: op.Scan, args: list[Tensor], known: dict[Value, Any]) -> list[Tensor]:
        body = scan.body
        state, xs = args[: len(body.carried)], args[len(body.carried) :]
        turns = []
        for turn in range(scan.count):
            known.update(zip(body.carried, state, strict=True))
            known.update((frame, x[:, turn]) for frame, x in zip(body.frames, xs, strict=False))
            self._run(body.values, known)
            state = [known[new] for new in body.updated]
            turns.append([self._per_slot(known[y]) for y in body.emitted])
        return state + [torch.stack(column, 1) for column in zip(*turns, strict=True)]
