"""Many streams over one copy of the weights, stepped as one batch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.samples import LOUDEST
from hopline.engine.stream import Stream
from hopline.errors import HoplineError, PoolFull
from hopline.runtime.closing import Closing
from hopline.units import milliseconds

_TRIALS = 12
_USABLE = 0.7  # of the time that a batch may take; the rest is for callers, and for jitter


class Pool(Closing):
    """Streams join with `open`, pause by sending nothing, and leave with `close`.

    Threads may share a pool, each with its own streams.
    """

    def __init__(self, engine: Engine, realtime: bool) -> None:
        self._engine, self._streams, self._closed = engine, dict[int, Stream](), False
        self._lockstep = engine.lockstep
        self.capacity = engine.capacity
        """How many streams it admits: its slots, or fewer if more could not keep up."""
        self._why = f"all {self.capacity} slots are taken.\nClose a stream, or open a larger pool."
        if realtime:
            self._limit_to_real_time()

    def _limit_to_real_time(self) -> None:
        engine, plan = self._engine, self._engine.plan
        allowed = engine.hop
        if plan.definition.budget is not None:
            allowed = min(allowed, plan.definition.budget - plan.latency.wait)
        one, full = (self._measure(count) for count in (1, engine.capacity))
        if full > _USABLE * allowed:
            each = max(full - one, 1e-9) / max(engine.capacity - 1, 1)
            self.capacity = max(
                min(int(1 + (_USABLE * allowed - one) / each), engine.capacity - 1), 0
            )
            self._why = (
                f"another stream would make the others late: a hop of {engine.capacity} streams "
                f"takes {milliseconds(full)} here and {milliseconds(allowed)} are allowed, "
                f"which fits "
                f"{self.capacity}.\nClose a stream, lighten the graph, or pass realtime=False."
            )

    def _measure(self, count: int) -> float:
        """The usual seconds that `push` takes for a hop of this many streams."""
        streams = [Stream(self._engine, slot) for slot in range(count)]
        hop = cost.noise(self._engine)
        times = []
        try:
            for _ in range(_TRIALS):
                began = time.perf_counter()
                if next(iter(hop.values())).shape == self._lockstep.hop_shape:
                    self.push(streams, np.stack([*hop.values()] * count))
                else:
                    cost.step_together(self._engine, streams, hop)
                times.append(time.perf_counter() - began)
                time.sleep(
                    max(min(float(self._engine.hop), 0.02) - times[-1], 0)
                )  # so that caches go cold
        finally:
            for stream in streams:
                stream.close()
        return statistics.median(times[_TRIALS // 3 :])

    def __len__(self) -> int:
        return len(self._engine.slots)

    def open(self, *, constant: bool = False) -> Stream:
        """A new stream, which owes nothing to its slot's last user. Raises `PoolFull`."""
        with self._engine.lock:
            if self._closed:
                raise HoplineError("this pool is closed.\nOpen another.")
            if len(self) >= self.capacity:
                raise PoolFull(self._why)
            slot = next(slot for slot in range(self.capacity) if slot not in self._engine.slots)
            self._streams[slot] = Stream(self._engine, slot, constant)
            return self._streams[slot]

    def step(self) -> None:
        """Run all that the streams have queued, in batches. Each then has output to `take`."""
        with self._engine.lock:
            self._engine.run()

    def push(self, streams: Sequence[Stream], chunks: Any) -> list[Any]:
        """`queue` a chunk to each stream, `step`, and `take` from each.

        It is far cheaper for many streams if `chunks` is one float32 array of (streams, channels,
        samples), with exactly a hop for each.
        """
        if len(chunks) != len(streams) or len(set(streams)) < len(streams):
            raise HoplineError(
                f"there are {len(chunks)} chunks for {len(set(streams))} streams.\n"
                "Give one for each stream."
            )
        if any(stream._engine is not self._engine for stream in streams):
            raise HoplineError("a stream belongs to another pool.\nGive this pool's own.")
        with self._engine.lock:
            results: list[Any] = [None] * len(streams)
            if places := self._in_lockstep(streams, chunks):
                slots = [streams[place]._slot for place in places]
                for place, result in zip(
                    places, self._lockstep.push(slots, chunks[places]), strict=True
                ):
                    results[place] = result
            if len(places) < len(streams):
                rest = [place for place, result in enumerate(results) if result is None]
                for place in rest:
                    streams[place].queue(chunks[place])
                self.step()
                for place in rest:
                    results[place] = streams[place].take()
            return results

    def _in_lockstep(self, streams: Sequence[Stream], chunks: Any) -> list[int]:
        is_array = isinstance(chunks, np.ndarray) and chunks.dtype == np.float32
        if not is_array or chunks.shape[1:] != self._lockstep.hop_shape:
            return []
        plain = (abs(chunks).max((1, 2)) <= LOUDEST).tolist()  # the others need screening
        return self._lockstep.ready(
            [s._slot if ok and s._is_plain else -1 for s, ok in zip(streams, plain, strict=True)]
        )

    def close(self) -> None:
        with self._engine.lock:
            self._closed = True
            for stream in self._streams.values():
                stream.close()
