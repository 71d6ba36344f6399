"""The noise that stands in for `randn` and its family, as one operation that the tracer sees."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from hopline.primitives import polar_noise

PER_TURN = 1 / math.tau  # an angle times this is uniform in 0..1

_draws: ContextVar[Counter[str]] = ContextVar("draws")


@contextmanager
def counting_draws() -> Iterator[None]:
    """Around one run of a model, so that every run gives its draws the same seeds."""
    token = _draws.set(Counter())
    try:
        yield
    finally:
        _draws.reset(token)


def draw(shape: list[int], is_uniform: bool, time_axis: int | None, module: str) -> Tensor:
    """Each draw is independent of the others.

    Its seed comes from the path of its module and a count within that, so it stays the same when a
    graph compiles the model together with other nodes.
    """
    counts = _draws.get()
    counts[module] += 1
    seed = zlib.crc32(f"{module}#{counts[module]}".encode())
    noise: Tensor = torch.ops.hopline.seeded_noise(shape, is_uniform, time_axis, seed)
    return noise


def _offline(
    size: list[int], is_uniform: bool, time_axis: int | None, seed: int, device: object = None
) -> Tensor:
    if device == torch.device("meta"):  # a probe for shapes alone
        return torch.empty(size, device="meta")
    frame = [1 if axis == time_axis else count for axis, count in enumerate(size)]
    along_time = [count if axis == time_axis else 1 for axis, count in enumerate(size)]
    element, position = (torch.arange(math.prod(x)).reshape(x) for x in (frame, along_time))
    radius, angle = polar_noise(position, element, seed)
    noise: Tensor = angle * PER_TURN if is_uniform else radius * angle.cos()
    return noise


# The tag makes the tracer keep the call, where it would freeze any other that reads no input.
torch.library.define(
    "hopline::seeded_noise",
    "(SymInt[] size, bool is_uniform, int? time_axis, int seed, *, Device? device=None) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
torch.library.impl("hopline::seeded_noise", "default", _offline)
