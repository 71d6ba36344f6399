"""Many streams over one copy of the weights, stepped as one batch."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hopline.engine import cost, feed_batch
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.stream import Stream
from hopline.engine.weight_swap import Swap, swap_weights
from hopline.errors import HoplineError, PoolFull
from hopline.runtime.closing import Closing
from hopline.units import milliseconds

_TRIALS, _WARM_UP = 12, 4
_USABLE = (
    0.7  # the share of the allowed time that a batch may take. Callers and jitter get the rest
)


class Pool(Closing):
    """Streams that share an engine. They join with `open`, pause by sending nothing, and leave
    with `close`.

    Threads may share a pool, each with its own streams.
    """

    def __init__(self, engine: Engine, realtime: bool) -> None:
        self._engine, self._streams, self._is_closed = engine, set[Stream](), False
        self.capacity = engine.capacity
        """How many streams it admits: its slots, or fewer if more could not keep up."""
        self._why_full = (
            f"all {self.capacity} slots are taken.\nClose a stream, or open a larger pool."
        )
        if realtime and not engine.plan.takes_text:  # text has no hop that could be late
            self._limit_to_real_time()
        else:
            while engine.add_threads():
                pass

    def _limit_to_real_time(self) -> None:
        slots, plan = self._engine.capacity, self._engine.plan
        allowed = self._engine.hop
        if plan.definition.budget is not None:
            allowed = min(allowed, plan.definition.budget - plan.budgeted.wait)
        full = self._usual_seconds(slots)
        while full > _USABLE * allowed and self._engine.add_threads():
            full = self._usual_seconds(slots)
        if full <= _USABLE * allowed:
            return
        one = self._usual_seconds(1)
        each_further = max(full - one, 1e-9) / max(slots - 1, 1)
        fitting = int(1 + (_USABLE * allowed - one) / each_further)
        self.capacity = max(min(fitting, slots - 1), 0)
        self._why_full = (
            f"another stream would make the others late: a hop of {slots} streams takes "
            f"{milliseconds(full)} here and {milliseconds(allowed)} are allowed, which fits "
            f"{self.capacity}.\nClose a stream, lighten the graph, or pass realtime=False."
        )

    def _usual_seconds(self, count: int) -> float:
        """What `push` takes for a hop of this many streams."""
        times = cost.batch_seconds(self._engine, count, _TRIALS, as_pool=True)
        return statistics.median(times[_WARM_UP:])

    def _open_streams(self) -> set[Stream]:
        return {stream for stream in self._streams if stream.feed.status != "closed"}

    def __len__(self) -> int:
        with self._engine.lock:
            return len(self._open_streams())

    def open(self, *, constant: bool = False) -> Stream:
        """A new stream, which owes nothing to its slot's last user. Raises `PoolFull`."""
        with self._engine.lock:
            if self._is_closed:
                raise HoplineError("this pool is closed.\nOpen another.")
            if len(self._streams) >= self.capacity:  # each `open` need not look at every stream
                self._streams = self._open_streams()
            if len(self._streams) >= self.capacity:
                raise PoolFull(self._why_full)
            stream = Stream(Feed(self._engine, constant, is_pooled=True))
            self._streams.add(stream)
            return stream

    def step(self) -> None:
        """Run all that the streams have queued, in batches. Each then has output to `take`."""
        with self._engine.lock:
            # A stream that loaded an earlier release's state may have an engine of its own.
            for engine in {stream.feed.engine for stream in self._streams}:
                engine.run()

    def push(self, streams: Sequence[Stream], chunks: Any) -> list[Any]:
        """`queue` a chunk to each stream, `step`, and `take` from each.

        It is far cheaper for many streams if the chunks are float32 of one length, and cheapest as
        one array of (streams, channels, samples). If one chunk is refused, no stream takes its own.
        """
        distinct = set(streams)
        if not len(chunks) == len(streams) == len(distinct):
            raise HoplineError(
                f"there are {len(chunks)} chunks for {len(distinct)} streams.\n"
                "Give one for each stream."
            )
        with self._engine.lock:
            if not distinct <= self._streams:
                raise HoplineError(
                    "a stream is closed, or belongs to another pool.\nGive this pool's own."
                )
            feeds = [stream.feed for stream in streams]
            if (made := feed_batch.push_array(self._engine, feeds, chunks)) is not None:
                is_flat = chunks[0].ndim == 1
                for stream in streams:
                    stream.is_flat = is_flat
                return made
            checked = [stream.checked(x) for stream, x in zip(streams, chunks, strict=True)]
            for feed, chunk in zip(feeds, checked, strict=True):
                feed.put_checked(chunk)
            self.step()
            taken = feed_batch.take_all(self._engine, feeds)
            return [stream.as_given(x) for stream, x in zip(streams, taken, strict=True)]

    def load_weights(self, node: str, path: str | Path) -> None:
        """As `Stream.load_weights`, for all the pool's streams and for those that join later."""

        def between_hops(swap: Swap) -> None:
            with self._engine.lock:
                swap()

        swap_weights(self._engine, node, path, between_hops)

    def close(self) -> None:
        """Every stream is closed, even if one fails to."""
        with self._engine.lock, ExitStack() as closing:
            self._is_closed = True
            for stream in self._streams:
                closing.callback(stream.close)
