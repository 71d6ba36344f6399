"""The generator: it follows a network's flow from a starting point to its end."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hopline
from hopline.errors import HoplineError
from hopline.models.flow.solvers import Prediction, Schedule, solve
from hopline.primitives import in_blocks


@dataclass(frozen=True)
class _Solver:
    """Unlike a closure, it equals its copies, so the compiler sees the same one in each trace."""

    schedule: Schedule
    predicts: Prediction

    def __call__(self, predict: Callable[[Tensor, float], Tensor], start: Tensor) -> Tensor:
        return solve(predict, start, self.schedule, self.predicts)


class Generator(nn.Module):
    """Solves the flow of `network(point, time, *conditions)`, in the network's own layout.

    Args:
        network: gives a tensor of the point's shape.
        schedule: the solver and its steps.
        predicts: whether the network gives the velocity, or where the path ends.
        guidance: classifier-free guidance. Each prediction is moved this far along the line from
            the one for conditions of zero, at 0, to the one for the real conditions, at 1.
        batch_axis: the point's axis whose length `time` has. With None, `time` holds one value.
        blocks: the steps of a block, and the point's axis of time. Blocks are then solved in turn,
            and `time` has a second axis, with a value for each step.
    """

    def __init__(
        self,
        network: nn.Module,
        schedule: Schedule,
        *,
        predicts: Prediction = "velocity",
        guidance: float = 1.0,
        batch_axis: int | None = 0,
        blocks: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.schedule, self.blocks = network, schedule, blocks
        self.predicts, self.guidance, self.batch_axis = predicts, guidance, batch_axis

    def forward(self, start: Tensor, *conditions: Any, schedule: Schedule | None = None) -> Tensor:
        if len(conditions) == 1 and not takes_conditions(self.network, 1):
            conditions = ()  # a node's only input then just says where the path starts

        def predict(point: Tensor, time: float | Tensor) -> Tensor:
            guided = self._call(point, time, conditions)
            if self.guidance == 1:
                return guided
            free = self._call(point, time, [torch.zeros_like(each) for each in conditions])
            return free + (guided - free) * self.guidance

        solver = _Solver(schedule or self.schedule, self.predicts)
        if self.blocks:
            return in_blocks(predict, solver, start, *self.blocks)
        return solver(predict, start)

    def _call(self, point: Tensor, time: float | Tensor, conditions: Sequence[Any]) -> Tensor:
        batch = 1 if self.batch_axis is None else point.shape[self.batch_axis]
        if isinstance(time, Tensor):
            times = time.to(point.real.dtype).expand(batch, -1)
        else:
            times = point.real.new_full((batch,), time)
        result = self.network(point, times, *conditions)
        # Broadcasting would hide the mistake, and so would a complex result for a real point.
        if _described(result) != _described(point):
            raise HoplineError(
                f"its network gives {_described(result)} for an x that is {_described(point)}. "
                "The two must match"
            )
        return result  # type: ignore[no-any-return]


def takes_conditions(network: nn.Module, count: int) -> bool:
    """Whether it can be called with a point, a time and this many more."""
    try:
        inspect.signature(network.forward).bind(*range(2 + count))
    except TypeError:
        return False
    except ValueError:  # TorchScript shows no signature, so only the call can tell
        pass
    return True


def _described(x: Any) -> str:
    if not isinstance(x, Tensor):
        return f"a {type(x).__name__}"
    return f"{'complex' if x.is_complex() else 'real'} {tuple(x.shape)}"


class FromInput(nn.Module):
    """Starts the path at the first signal plus noise. Signals have time last, as in a graph."""

    def __init__(self, solver: Callable[..., Tensor], sigma: float, seed: int) -> None:
        """`solver` takes the start, and then the signals."""
        super().__init__()
        self.solver, self.sigma, self.seed = solver, sigma, seed

    def start(self, first: Tensor) -> Tensor:
        return first + self.sigma * hopline.noise(first, seed=self.seed) if self.sigma else first

    def forward(self, *signals: Tensor) -> Tensor:
        return self.solver(self.start(signals[0]), *signals)


class FromNoise(FromInput):
    """Starts the path at noise alone, with `upsample` steps for each step of the first signal."""

    def __init__(
        self,
        solver: Callable[..., Tensor],
        sigma: float,
        seed: int,
        shape: tuple[int, ...],
        is_complex: bool,
        upsample: int,
    ) -> None:
        super().__init__(solver, sigma, seed)
        self.shape, self.is_complex, self.upsample = shape, is_complex, upsample

    def start(self, first: Tensor) -> Tensor:
        # Noise takes its place in time from a signal, whose values it never reads.
        clock = first[(0,) * (first.ndim - 1)].real.float()
        if self.upsample > 1:
            clock = clock.repeat_interleave(self.upsample)
        like = clock.expand(*self.shape, -1)
        like = torch.complex(like, like) if self.is_complex else like
        return self.sigma * hopline.noise(like, seed=self.seed)
