"""How the torch step keeps its state in place, with as few kernels and copies as it can.

A captured step has fixed addresses, and each slot has its own position. So a history takes one of
three forms, by its length:

| Steps that it keeps | Its tensor holds | A hop |
|---|---|---|
| up to one hop's | them, and then this hop's | writes behind them, and the tensor is the window |
| a few hops' | only them | joins them with this hop's |
| more | a ring, with room for this hop's | writes its own steps, and gathers the window |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hopline.program.operations import History
from hopline.program.program import COUNTER, Program
from hopline.program.value import Array, DType, Shape, Value

_MOST_JOINED_HOPS = 8  # a ring copies less, but needs kernels to find its positions


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _History:
    """The sizes of one history, which decide its form."""

    axis: int  # of one slot's array
    steps: int
    fresh: int  # steps that a hop adds

    @property
    def form(self) -> Literal["window", "joined", "ring"]:
        if self.steps <= self.fresh:
            return "window"
        return "joined" if self.steps <= _MOST_JOINED_HOPS * self.fresh else "ring"

    def places(self, state: Mapping[str, Array]) -> tuple[slice | Array, ...]:
        """The index of its steps in one slot's row, oldest first."""
        start = int(state[COUNTER]) * self.fresh if self.form == "ring" else 0
        return (
            *[slice(None)] * self.axis,
            (start + np.arange(self.steps)) % (self.steps + self.fresh),
        )


class TorchState:
    """The forms of a Program's state. Its tensors are in the order of `program.state`."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._device, self._kinds = device, dict(program.state)
        self.histories: dict[str, _History] = {}
        self.ramps: dict[int, Tensor] = {}  # from 0 up to each ring's length
        for value in program.values:
            if isinstance(value.op, History):
                self._add(value, value.op)

    def _add(self, value: Value, op: History) -> None:
        length = value.shape[op.axis]
        self.histories[op.name] = history = _History(op.axis, op.steps, length - op.steps)
        if history.form != "joined":
            self._kinds[op.name] = value.shape, value.dtype
        if history.form == "ring":
            self.ramps[length] = torch.arange(length, device=self._device)

    @property
    def kinds(self) -> list[tuple[Shape, DType]]:
        return list(self._kinds.values())

    def zeros(self, slots: int) -> list[Tensor]:
        return [
            torch.zeros((slots, *shape), dtype=torch_dtype(dtype), device=self._device)
            for shape, dtype in self.kinds
        ]

    def unpacked(self, rows: Sequence[Array]) -> dict[str, Array]:
        """One slot's row of each tensor, in the form that every backend has."""
        state = dict(zip(self._kinds, rows, strict=True))
        return state | {name: state[name][x.places(state)] for name, x in self.histories.items()}

    def packed(self, state: Mapping[str, Array]) -> list[Array]:
        rows = {name: np.zeros(*kind) for name, kind in self._kinds.items()}
        for name, row in rows.items():
            row[self.histories[name].places(state) if name in self.histories else ...] = state[name]
        return list(rows.values())


class StateInHop:
    """The state's tensors during one step."""

    def __init__(self, forms: TorchState, tensors: dict[str, Tensor]) -> None:
        self._forms, self._tensors = forms, tensors
        self._ring_places: dict[tuple[int, int], Tensor] = {}
        self._moves: list[tuple[Tensor, Tensor]] = []  # where to, and what, once the hop is over

    def window(self, name: str, x: Tensor) -> Tensor:
        """The history's steps, and then `x`. An idle slot's `x` lands where no step is kept."""
        history, kept = self._forms.histories[name], self._tensors[name]
        axis, steps, fresh = history.axis + 1, history.steps, history.fresh
        x = x.expand(len(kept), *x.shape[1:])
        if history.form == "ring":
            places = self._places(history).view(
                len(kept), *[1] * history.axis, -1, *[1] * (kept.ndim - axis - 1)
            )
            places = places.expand(kept.shape)
            kept.scatter_(axis, places.narrow(axis, steps, fresh), x)
            return kept.gather(axis, places)
        if history.form == "window":
            kept.narrow(axis, steps, fresh).copy_(x)
        window = kept if history.form == "window" else torch.cat([kept, x], axis)
        self._moves.append((kept.narrow(axis, 0, steps), window.narrow(axis, fresh, steps)))
        return window

    def _places(self, history: _History) -> Tensor:
        """For each slot, where its window's steps lie in the ring. Rings of one size share this."""
        fresh, length = size = history.fresh, history.steps + history.fresh
        if size not in self._ring_places:
            ahead = self._forms.ramps[length].add(self._tensors[COUNTER][:, None], alpha=fresh)
            self._ring_places[size] = ahead % length
        return self._ring_places[size]

    def advance(self, active: Tensor, updates: Mapping[str, Tensor], is_traced: bool) -> None:
        """Writes the active slots' next state. No window may be read afterwards."""
        own = [kept.untyped_storage() for kept in self._tensors.values()]
        # A new value may be a view of state that is overwritten before its turn comes.
        moves = [
            (
                self._tensors[name],
                new.clone() if any(new.untyped_storage() is x for x in own) else new,
            )
            for name, new in updates.items()
        ]
        for kept, new in [*moves, *self._moves]:
            mask = active.view(-1, *[1] * (kept.ndim - 1))
            if is_traced:  # torch.compile takes no `out` with gaps, and fuses these two anyway
                kept.copy_(torch.where(mask, new, kept))
            else:
                torch.where(mask, new, kept, out=kept)
