"""Steps all the callers of one form in batches, those that keep real time first."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hopline.engine import feed_batch
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.worker import Function, Worker, call_each
from hopline.errors import HoplineError, PoolFull, RunError
from hopline.program.value import Array
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK
from hopline.serve import wire
from hopline.serve.caller import Caller, Ending, Item, Packet, Setting
from hopline.serve.deadlines import Stalls
from hopline.serve.metrics import Metrics
from hopline.serve.offer import Offer
from hopline.serve.refusals import Close, Refusal

log = logging.getLogger("hopline")
Result = TypeVar("Result")
Batch = dict[Caller, list[Item]]
Results = dict[Caller, list[Any] | Refusal]
"""For each caller of a batch, the messages to send it, or why its stream has failed."""
_SLICE_SECONDS = 0.0006  # of compute that one caller gets in a turn


def _failure(error: Exception) -> Refusal:
    log.warning("A stream failed: %s", error)
    return Refusal(Close.FAILED, "failed", "the graph failed on this stream. See the server's log.")


def _ending_of(items: list[Item]) -> Ending | None:
    """Nothing comes after one, so it can only be the last."""
    return items[-1] if items and isinstance(items[-1], Ending) else None


class Batcher:
    """Runs one engine for the server: from each caller's inbox, through a feed, to its outbox."""

    def __init__(self, engine: Engine, offer: Offer, metrics: Metrics) -> None:
        self.engine, self.offer, self._metrics = engine, offer, metrics
        self.hop = float(engine.hop)
        ((self._input, self.spec),) = engine.plan.inputs.items()
        self.rate = float(self.spec.rate)
        seconds_in_a_slice = max(self.hop, min(_SLICE_SECONDS / offer.load, 1))
        self.slice_steps = math.ceil(seconds_in_a_slice * self.rate)
        """The most that one caller has stepped in a turn, so that it holds up no other."""
        self.callers: set[Caller] = set()
        # Handing a light graph to a thread would cost more than its step.
        self._worker = Worker[Function, Any]("server", call_each) if offer.is_heavy else None
        self.stalls = Stalls()
        self._joining = 0
        self._ready: dict[Caller, None] = {}  # those with work, in the order of their turns
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def __len__(self) -> int:
        return len(self.callers) + self._joining

    async def _do(self, work: Callable[..., Result], *arguments: Any) -> Result:
        if not self._worker:
            return work(*arguments)
        job = self._worker.submit(functools.partial(work, *arguments))
        result: Result = await asyncio.wrap_future(job)
        return result

    async def open(self, wire_format: str) -> Caller:
        self._joining += 1
        try:
            caller = Caller(await self._do(Feed, self.engine), wire_format, self.rate, self._wake)
        except PoolFull:
            raise Refusal(Close.TRY_LATER, "full", "the server is full. Try later.") from None
        except HoplineError as error:
            raise _failure(error) from None
        finally:
            self._joining -= 1
        loop = asyncio.get_running_loop()

        def wake_for_slow_node() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed: the server is ending
                loop.call_soon_threadsafe(self._wake, caller)

        caller.feed.supervise_slow_nodes(on_done=wake_for_slow_node)
        self.callers.add(caller)
        self.stalls.watch_while(lambda: bool(self.callers))
        return caller

    def _wake(self, caller: Caller) -> None:
        if caller in self.callers:
            self._ready[caller] = None
            self._woken.set()

    async def _run(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            batch, on_time = self._next_batch()
            try:
                results = await self._do(self._step, batch)
            except Exception as error:  # of the backend, so no one stream is to blame
                results = dict.fromkeys(batch, _failure(error))
            now, hops = time.monotonic(), 0
            for caller, items in batch.items():
                hops += self._count(caller, items, now)
            self._metrics.hops.inc(hops)
            for caller, result in results.items():
                await self._deliver(caller, batch[caller], result)
            await asyncio.sleep(0)
            if len(on_time) < len(batch):  # let all that came meanwhile reach its inbox
                await asyncio.sleep(0)

    def _must_wait(self, caller: Caller) -> bool:
        """Whether it has to sit out until its slow node has done more."""
        if caller.is_dropped:
            caller.feed.cancel_work()
        if caller.is_dropped or (caller.inbox and isinstance(caller.inbox[0], Ending)):
            return caller.feed.is_busy  # a flush or a close would hold up all the others
        # Only a live source cannot wait. Any other is read more slowly, and so loses nothing.
        return caller.has_run_ahead and caller.feed.is_backlogged

    def _next_batch(self) -> tuple[Batch, set[Caller]]:
        """Every caller that keeps real time, and in turn one of those that run ahead of it."""
        for caller in [caller for caller in self._ready if self._must_wait(caller)]:
            del self._ready[caller]  # until its slow node wakes it
        on_time = {caller for caller in self._ready if caller.keeps_real_time}
        ahead = next((caller for caller in self._ready if caller not in on_time), None)
        batch: Batch = {}
        for caller in [*on_time, *([ahead] if ahead else [])]:
            batch[caller] = caller.take(self.slice_steps)
            del self._ready[caller]
            if caller.inbox:
                self._ready[caller] = None
        if self._ready:
            self._woken.set()
        return batch, on_time

    def _step(self, batch: Batch) -> Results:
        results: Results = {caller: [] for caller in batch}
        refused = self._queue_all(batch)
        stepping = [caller for caller in batch if caller not in refused and not caller.is_dropped]
        refused |= self._run_engine(stepping)
        stepped = [caller for caller in stepping if caller not in refused]
        going_on = [caller for caller in stepped if not _ending_of(batch[caller])]
        taken = feed_batch.take_all(self.engine, [caller.feed for caller in going_on])
        ready = dict(zip(going_on, taken, strict=True))
        for caller in stepped:
            try:
                steps = ready[caller] if caller in ready else caller.feed.flush()
                results[caller] = self._messages(caller, steps)
            except RunError as error:
                refused[caller] = _failure(error)
        results.update(refused)
        return results

    def _run_engine(self, callers: list[Caller]) -> dict[Caller, Refusal]:
        """Returns the callers on whose streams a node failed. The others go on without them."""
        by_slot = {caller.feed.slot: caller for caller in callers}
        failed: dict[Caller, Refusal] = {}
        while True:
            try:
                self.engine.run([*by_slot])
                return failed
            except RunError as error:
                if error.slot is None:
                    raise
                failed[by_slot.pop(error.slot)] = _failure(error)

    def _queue_all(self, batch: Batch) -> dict[Caller, Refusal]:
        """Gives each caller's items to its feed. Returns the callers whose input is bad."""
        queued, refused = self._queue_alike(batch), {}
        for caller, items in batch.items():
            try:
                if caller not in queued:
                    self._queue(caller, items)
            except Refusal as refusal:
                refused[caller] = refusal
        return refused

    def _queue_alike(self, batch: Batch) -> set[Caller]:
        """Where many callers each bring one packet of the same form, one array serves them all.

        Returns those callers. If one of their packets is at fault, each is left to `_queue`.
        """
        queued: set[Caller] = set()
        if self.spec.kind != "audio" or len(batch) < FEWEST_IN_BLOCK:
            return queued
        alike = defaultdict[tuple[str, int], dict[Caller, bytes | memoryview]](dict)
        for caller, items in batch.items():
            if len(items) == 1 and isinstance(packet := items[0], Packet) and packet.data:
                alike[caller.wire_format, packet.steps][caller] = packet.data
        for (wire_format, steps), packets in alike.items():
            joined = wire.decode(b"".join(packets.values()), wire_format, self.spec)
            rows = joined.reshape(self.spec.channels, len(packets), steps).swapaxes(0, 1)
            if feed_batch.can_put(self.engine, feeds := [caller.feed for caller in packets], rows):
                feed_batch.put_array(self.engine, feeds, rows)
                queued.update(packets)
        return queued

    def _queue(self, caller: Caller, items: list[Item]) -> None:
        try:
            for item in items:
                if isinstance(item, Setting):
                    caller.feed.controls.store(item.checked)
                elif isinstance(item, Packet):
                    steps = (
                        np.zeros((*self.spec.shape, item.steps), self.spec.dtype)
                        if item.data is None
                        else wire.decode(item.data, caller.wire_format, self.spec)
                    )
                    caller.feed.put({self._input: steps})
        except Refusal:
            raise
        except HoplineError:
            problem = "the samples are far over full scale, which is 1. Check the URL's format."
            raise Refusal(Close.BAD_DATA, "bad_data", problem) from None

    def _messages(self, caller: Caller, ready: dict[str, Array]) -> list[Any]:
        messages: list[Any] = []
        for name, spec in self.engine.output_specs.items():
            if spec.kind != "events":
                messages[:0] = wire.encode(ready[name], caller.wire_format, spec)
            elif any(ready[name].flat):
                messages.append(ready[name])
        return messages

    async def _deliver(
        self, caller: Caller, items: list[Item], result: list[Any] | Refusal
    ) -> None:
        if isinstance(result, Refusal):
            caller.drop(result)
        else:
            for message in result:
                caller.send(message)
        ending = _ending_of(items)
        if ending or caller.is_dropped:
            self._metrics.bad_samples.inc(caller.feed.bad_samples)
            try:
                await self._do(caller.feed.close)
            except Exception as error:
                log.warning("A node failed to close: %s", error)
            self.callers.discard(caller)
            self._ready.pop(caller, None)
            caller.send(ending)
            caller.is_released.set()

    def _count(self, caller: Caller, items: list[Item], now: float) -> int:
        """Returns the hops that these items completed.

        A hop's time runs from when its last packet was due. Only real time has deadlines.
        """
        packets = [item for item in items if isinstance(item, Packet)]
        steps, before = caller.steps - sum(packet.steps for packet in packets), caller.hops
        for packet in packets:
            steps += packet.steps
            hops = int(steps / self.rate / self.hop + 1e-6) - caller.hops
            caller.hops += hops
            if hops and packet.due is not None:
                caller.hop_times.append(seconds := now - packet.due)
                self._metrics.hop_seconds.observe(seconds)
                if seconds > self.hop:
                    caller.late_hops += hops
                    caller.lateness.note_late_hop(now)
                    self._metrics.late_hops.inc(hops)
        return caller.hops - before

    def close(self) -> None:
        self._task.cancel()
        if self._worker:
            self._worker.close()
        with contextlib.ExitStack() as closing:
            for caller in self.callers:
                closing.callback(caller.feed.close)
