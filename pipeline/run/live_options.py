"""The options of a live run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hopline.media.devices import DEFAULT_BLOCK_SECONDS
from hopline.media.formats import Encoding
from hopline.media.network import Network
from hopline.media.targets import DEFAULT_TIMEOUT
from hopline.run.inputs import InputOptions
from hopline.run.taps import TapTarget, parse_taps


@dataclass(frozen=True)
class LiveOptions:
    """The keyword arguments of `LiveRun`. They mean what the options of `hopline run` mean.

    Times are in seconds.
    """

    backend: str = "auto"
    threads: int | None = None
    start: float = 0
    duration: float | None = None
    rate: int | None = None
    channel: int | Sequence[int] | None = None
    track: int | None = None
    size: tuple[int, int] | None = None
    block: float = DEFAULT_BLOCK_SECONDS
    slack: float | None = None
    reconnect: bool = False
    timeout: float = DEFAULT_TIMEOUT
    ca_file: str | Path | None = None
    codec: Sequence[str] = ()
    quality: int | None = None
    bit_rate: int | None = None
    allow_loss: Sequence[str] = ()
    force: bool = False
    tap: Sequence[str] = ()
    trace: bool = False
    time_nodes: bool = False
    """Add each node's time to the report. `trace` does so too."""

    @property
    def taps(self) -> list[TapTarget]:
        return parse_taps(_names(self.tap))

    def for_inputs(self) -> InputOptions:
        return InputOptions(
            track=self.track,
            start=self.start,
            rate=self.rate,
            channel=self.channel,
            size=self.size,
            network=Network(self.timeout, self.reconnect, self.ca_file),
            duration=self.duration,
            allowed_losses=_names(self.allow_loss),
            codecs=_names(self.codec),
        )

    def for_encoders(self) -> Encoding:
        return Encoding(_names(self.codec), self.quality, self.bit_rate, _names(self.allow_loss))


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
