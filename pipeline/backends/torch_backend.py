"""The reference backend: an eager interpreter over static buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.backends.executor import Executor
from hopline.program.program import Program
from hopline.program.value import POINTWISE, Array, DType, Value
from hopline.threads import one_thread

_RENAMED: dict[str, Callable[..., Tensor]] = {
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
    """One step of a Program on a device. It reads and writes only tensors made up front."""

    def __init__(self, program: Program, slots: int, device: str) -> None:
        self._program, self._slots = program, slots

        def buffer(shape: tuple[int, ...], dtype: DType) -> Tensor:
            return torch.zeros((slots, *shape), dtype=torch_dtype(dtype), device=device)

        self.active = buffer((), np.dtype(bool))
        self.inputs = {name: buffer(x.shape, x.dtype) for name, x in program.inputs.items()}
        self.outputs = [buffer(y.shape, y.dtype) for y in program.outputs]
        self.state = {name: buffer(*kind) for name, kind in program.state.items()}
        self._rows = torch.arange(slots, device=device)
        self._fixed: dict[Value, Any] = {}
        for value in program.values:
            if value.is_constant:
                self._fixed[value] = torch.tensor(np.array(value.array)[None], device=device)
            elif value.op in ("input", "state"):
                buffers = self.inputs if value.op == "input" else self.state
                self._fixed[value] = buffers[value.attrs["name"]]
        self._work = [value for value in program.values if value not in self._fixed]

    def __call__(self) -> None:
        known = dict(self._fixed)
        self._run(self._work, known)
        for buffer, output in zip(self.outputs, self._program.outputs, strict=True):
            buffer.copy_(known[output])
        fresh = {s.attrs["name"]: known[new] for s, new in self._program.updates.items()}
        for value in self._work:
            if value.op == "history":
                axis, steps = value.attrs["axis"] + 1, value.attrs["steps"]
                fresh[value.attrs["name"]] = known[value].narrow(axis, -steps, steps)
        # Select for all before writing any: one state's new value may be a view of another.
        kept = {
            name: torch.where(self.active.view(-1, *[1] * (new.ndim - 1)), new, self.state[name])
            for name, new in fresh.items()
        }
        for name, new in kept.items():
            self.state[name].copy_(new)

    def _run(self, values: Iterable[Value], known: dict[Value, Any]) -> None:
        """A tensor's leading axis is the slots', or of size one where all slots agree."""
        for value in values:
            args = [known[arg] for arg in value.args]
            if value.op in _POINTWISE:
                known[value] = _POINTWISE[value.op](*args)
            elif value.op == "scan":
                known[value] = self._scan(value, args, known)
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
        return self._concat(value, self.state[value.attrs["name"]], x)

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


class TorchExecutor(Executor):
    def __init__(self, program: Program, slots: int, device: str = "cpu") -> None:
        super().__init__(program, slots)
        self.device_step = step = Step(program, slots, device)
        self._uploads = [(step.active, torch.from_numpy(self.active))] + [
            (step.inputs[name], torch.from_numpy(array)) for name, array in self.inputs.items()
        ]
        self._downloads = list(zip(map(torch.from_numpy, self.outputs), step.outputs, strict=True))

    def step(self) -> None:
        with torch.no_grad(), one_thread():
            self.transfer_and_compute()

    def transfer_and_compute(self) -> None:
        for target, source in self._uploads:
            target.copy_(source, non_blocking=True)
        self.device_step()
        for target, source in self._downloads:
            target.copy_(source, non_blocking=True)

    def read_state(self, slot: int) -> dict[str, Array]:
        return {name: s[slot].cpu().numpy().copy() for name, s in self.device_step.state.items()}

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        for name, buffer in self.device_step.state.items():
            buffer[slot].copy_(torch.tensor(state[name]))
