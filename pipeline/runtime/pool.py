"""Many streams over one copy of the weights, stepped as one batch."""

from __future__ import annotations

from hopline.errors import HoplineError, PoolFull
from hopline.runtime import cost
from hopline.runtime.closing import Closing
from hopline.runtime.engine import Engine
from hopline.runtime.stream import Stream
from hopline.units import milliseconds

_USABLE = 0.75  # of the time that a batch may take; the rest is for callers, and for jitter


class Pool(Closing):
    """Streams join with `open`, pause by sending nothing, and leave with `close`.

    Threads may share a pool, each with its own streams.
    """

    def __init__(self, engine: Engine, realtime: bool) -> None:
        self._engine, self._streams, self._closed = engine, dict[int, Stream](), False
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
        one, full = (
            cost.measure(engine, count, hops=7, paced=True).median for count in (1, engine.capacity)
        )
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

    def close(self) -> None:
        with self._engine.lock:
            self._closed = True
            for stream in self._streams.values():
                stream.close()
