"""What a server is started with. It is plain data, so that other processes can take it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from hopline.run.recipe import Recipe


class Form(NamedTuple):
    """What a stream carries. Streams of one form share an engine, and step as a batch."""

    kind: str
    rate: int
    channels: int = 1
    size: tuple[int, int] | None = None
    steps: int | None = None
    """For the solvers whose steps a running stream cannot change."""

    def __str__(self) -> str:
        if self.size:
            return "{}×{} frames".format(*self.size)
        return f"{self.channels} channel(s) at {self.rate} Hz"


@dataclass(frozen=True)
class Settings:
    """The options of `hopline serve`, but for its address."""

    recipe: Recipe
    slots: int | None
    """Without it, as many as are measured to keep up."""
    rates: tuple[int, ...]
    channels: int
    sizes: tuple[tuple[int, int], ...]
    idle_seconds: float
    drain_seconds: float
    token: str | None
    hosts: tuple[str, ...]
    origins: tuple[str, ...]
    file_bytes: int
    """Of the largest file that the studio may send."""
