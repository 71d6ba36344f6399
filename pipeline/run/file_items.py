"""Reads the inputs of a run on files, in step with one another."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from hopline.engine.worker import Function, Worker
from hopline.media.reader import MediaReader
from hopline.media.timeline import SteadyRate, Timed
from hopline.program.value import Array
from hopline.run.inputs import Inputs

Routed = tuple[str | None, Timed]
"""An item, with the port that takes it. An item that goes round the graph has none."""
Progress = Callable[[str, float, float | None], None]
"""Hears what is being done, how many seconds of it are done, and how many there are, if known."""
_ITEMS_AHEAD = 6
_INTERLEAVING_SECONDS = 3


def steps_of(item: Timed) -> Array:
    """Its data as the engine takes it, with time last."""
    data: Array = item.data
    return data[..., None] if item.kind == "video" else data


def _read(inputs: Inputs, source: Any, steady: bool) -> Iterator[Routed]:
    seconds = inputs.options.duration
    ports = {inputs.specs[p].kind: p for p, each in inputs.sources.items() if each is source}
    video = ports.get("video")
    spaced = SteadyRate(inputs.specs[video].rate) if video and steady else None
    # As a float, 0.4 s would lie just after the frame at 0.4 s, and take it in.
    last = math.inf if seconds is None else Fraction(seconds).limit_denominator(10**6)
    unfinished = set(ports)
    has_others = isinstance(source, MediaReader) and bool(source.carried or source.aside)
    is_alone = len(ports) == 1 and not has_others
    for read in source.items():
        for item in spaced(read) if spaced and read.kind == "video" else [read]:
            if item.kind in ports and item.kind != "video" and seconds is not None:
                rate = inputs.specs[ports[item.kind]].rate
                room = max(round((seconds - item.seconds) * rate), 0)
                if room <= item.data.shape[-1]:
                    unfinished.discard(item.kind)
                item = item._replace(data=item.data[..., :room])
            if item.seconds < last:
                yield ports.get(item.kind), item
            else:
                unfinished.discard(item.kind)
        if not unfinished and (is_alone or read.seconds > last + _INTERLEAVING_SECONDS):
            if isinstance(source, MediaReader):
                source.report_damage(until=float(last))
            return


def read_in_step(inputs: Inputs, steady: bool) -> Iterator[Routed]:
    """Always from the source that is furthest behind, so that no queue grows.

    One that has ended goes on as silence, or as its last frame, until the longest has.
    With `steady`, frames are repeated or dropped so that they come evenly spaced.
    """
    reading = {each: _read(inputs, each, steady) for each in inputs.sources.values()}
    reached = dict.fromkeys(reading, Fraction(0))
    counts, newest = dict.fromkeys(inputs.sources, 0), dict[str, Timed]()
    while reading:
        source = min(reading, key=reached.__getitem__)
        if (routed := next(reading[source], None)) is None:
            del reading[source]
            continue
        yield routed
        port, item = routed
        if port is None or len(reached) == 1:
            continue
        counts[port] += 1 if item.kind == "video" else item.data.shape[-1]
        newest[port], reached[source] = item, counts[port] / inputs.specs[port].rate
        for ended, spec in inputs.specs.items():
            missing = int(reached[source] * spec.rate) - counts[ended]
            if inputs.sources[ended] not in reading and missing > 0:
                counts[ended] += missing
                if spec.kind == "video":
                    yield from [(ended, newest[ended])] * missing
                else:
                    silence = np.zeros((*spec.shape, missing), np.float32)
                    yield ended, Timed(spec.kind, silence, reached[source])


def read_ahead(items: Iterator[Routed], worker: Worker[Function, Any]) -> Iterator[Routed]:
    """Not for pipes, which can block for ever."""
    read_one = functools.partial(next, items, None)
    coming = deque(worker.submit(read_one) for _ in range(_ITEMS_AHEAD))
    while (item := coming.popleft().result()) is not None:
        coming.append(worker.submit(read_one))
        yield item
