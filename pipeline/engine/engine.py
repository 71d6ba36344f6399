"""Steps a plan's stages in order, for any number of slots, and moves steps between them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.engine.batched_stage import BatchedStage
from hopline.engine.host_stage import HostStage, RunMode, bank_for
from hopline.engine.listening import Duration, Listener, Reader, Trimmed
from hopline.engine.region_stage import RegionStage
from hopline.engine.resample_stage import ResampleStage
from hopline.engine.slow_stage import SlowStage
from hopline.engine.speaking_stage import SpeakingStage
from hopline.errors import HoplineError, PoolFull
from hopline.graph.definition import Edge
from hopline.graph.node import HostNode
from hopline.graph.roles import ChangesRate, Speaks
from hopline.plan.plan import Plan
from hopline.plan.region import Region
from hopline.program.value import Array
from hopline.runtime.queue import StepQueue
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK, Block, QueueBank
from hopline.runtime.saved_state import named_under
from hopline.threads import allowed_cores, checked_threads

MOST_SLOTS, MOST_POOL_BYTES = 65536, 2**36
TYPICAL_CHUNK = Fraction(1, 100)  # seconds
_MOST_STEPS_AHEAD = 4  # the time to compile all numbers up to this grows with its square
Stage = RegionStage | ResampleStage | HostStage


class Lap(NamedTuple):
    """One stage's turn in a run of the engine."""

    stage: Stage
    began: float
    ended: float
    has_worked: bool
    """False if it only found that it has to wait for more input."""


class Engine:
    """A plan that is ready to run, with a slot for each signal. A `Feed` takes one slot.

    Each edge of the graph is a queue of time-aligned steps, so a node with several inputs simply
    waits for its latest branch. Threads may share an engine: they take turns through `lock`.

    Args:
        plan: from `Graph.plan_for`.
        slots: how many signals it can run at once. They share one copy of the weights.
        whole_files: nobody waits for the output, so take long hops, which cost less.
        live: the caller keeps a clock, so slow nodes run on a worker and may drop chunks.
        threads: the most that work on a hop. Default: all allowed cores for `whole_files`, or one.
    """

    def __init__(
        self,
        plan: Plan,
        slots: int = 1,
        whole_files: bool = False,
        live: bool = False,
        threads: int | None = None,
    ) -> None:
        _require_room(plan, slots)
        self.given_threads = checked_threads(threads)
        self.plan, self.capacity, self.lock = plan, slots, threading.RLock()
        self.is_live = live
        self.output_specs = {name: sink.outputs["out"] for name, sink in plan.outputs.items()}
        mode = RunMode(live, whole_files, slots > 1, plan.backend, self.given_threads)
        self.stages: list[Stage] = []
        for stage in plan.stages:
            if isinstance(stage, Region):
                self.stages.append(RegionStage(plan, stage, slots, whole_files))
            elif isinstance(stage.node, ChangesRate):
                self.stages.append(ResampleStage(stage, plan.resamplers_backend, slots, self.hop))
            elif isinstance(stage.node, Speaks):
                self.stages.append(SpeakingStage(stage, mode, slots))
            elif isinstance(stage.node, HostNode):
                kind = SlowStage if live and stage.node.slow else HostStage
                self.stages.append(kind(stage, mode, slots))
        self.regions = [stage for stage in self.stages if isinstance(stage, RegionStage)]
        self.output_banks = {name: bank_for(x, slots) for name, x in self.output_specs.items()}
        self._banks: dict[Edge, list[QueueBank]] = {}  # by the edge that they read
        for name, sink in plan.outputs.items():
            self._banks.setdefault(sink.sources["in"], []).append(self.output_banks[name])
        for each in self.stages:
            for edge, bank in zip(each.inputs, each.banks, strict=True):
                self._banks.setdefault(edge, []).append(bank)
        self._block_stages: dict[Stage, BatchedStage] = {
            each: each
            for each in self.stages
            if isinstance(each, BatchedStage) and each.takes_blocks
            if all(map(self.takes_blocks, each.outputs))
        }
        self._is_taken, self._has_ended = np.zeros((2, slots), bool)  # by slot
        self.laps: list[Lap] | None = None
        """While this is a list, each run adds the times of its stages to it."""
        self._readers: dict[int, dict[Edge, list[Reader]]] = {}  # by slot
        self._listening: dict[int, ExitStack] = {}  # by slot. Each closes the slot's listeners
        self._to_trim: dict[int, list[Trimmed]] = {}  # by slot
        self._use_threads(self.given_threads or (allowed_cores() if whole_files else 1))
        for region in self.regions:
            choice.warn_of_unused_threads(region.backend, self.given_threads)

    @property
    def executors(self) -> list[Executor]:
        batched = (stage for stage in self.stages if isinstance(stage, BatchedStage))
        return [executor for stage in batched for executor in stage.executors]

    def _use_threads(self, count: int) -> None:
        self.threads = count
        """The most threads that work on a hop."""
        for executor in self.executors:
            executor.threads = count

    def add_threads(self) -> bool:
        """Doubles the threads, before any signal runs. Returns False if no more would help."""
        useful = max((executor.useful_threads for executor in self.executors), default=1)
        if self.given_threads or self.threads >= (most := min(useful, allowed_cores())):
            return False
        self._use_threads(min(2 * self.threads, most))
        return True

    @property
    def hop(self) -> Fraction:
        """In seconds: the graph's longest, or a typical chunk where every node takes any."""
        steps = (1 / spec.rate for spec in self.plan.inputs.values())
        return self.plan.latency.hop or max(TYPICAL_CHUNK, *steps)

    @property
    def solver_steps(self) -> int:
        """The most that any region may take now."""
        return max((region.steps for region in self.regions), default=0)

    def prepare_offered_steps(self) -> None:
        """Compile ahead where the graph has a parameter for the steps of a user's network.

        Our own models are left until they are asked for, so that their first start stays short.
        """
        offered = {use for uses in self.plan.definition.aliases.values() for use in uses}
        for stage, region in zip(self.regions, self.plan.regions, strict=True):
            if any(x.is_users and (name, "steps") in offered for name, x in region.solvers.items()):
                stage.prepare_all(_MOST_STEPS_AHEAD)

    def wait_in_steps(self, output: str) -> int:
        """The most steps by which this output lags the input.

        Where there is video, all outputs wait alike, so that audio keeps time with it.
        """
        wait = self.plan.latency_of(output).wait
        if any(spec.kind == "video" for spec in self.output_specs.values()):
            wait += self.plan.held_for(output)
        return math.ceil(wait * self.output_specs[output].rate)

    def run(self, slots: Sequence[int] | None = None) -> None:
        """Step all that was put into these slots, as one batch. By default, every slot.

        If one slot's node fails, the `RunError` has its `slot`. Run the others again.
        """
        with self.lock:
            self._run(list(self._readers) if slots is None else slots, is_ending=False)

    def _run(self, slots: Sequence[int], is_ending: bool) -> None:
        stages = self.stages if self.laps is None else self._timed(self.laps, slots, is_ending)
        many = self._unfinished(slots) if len(slots) >= FEWEST_IN_BLOCK else None
        for stage in stages:
            rest = slots
            if is_ending:
                for slot in slots:
                    stage.finish(slot)
            elif many is not None and stage in self._block_stages:
                rest = self._step_blocks(self._block_stages[stage], many)
            try:
                stage.run(rest)
            finally:  # the hops that it finished before a failure are not lost
                for slot in rest:
                    for edge, queue in zip(stage.outputs, stage.slots[slot].outputs, strict=True):
                        if queue.size:
                            self.put(slot, edge, queue.take())

    def _unfinished(self, slots: Sequence[int]) -> Array:
        ordered = np.sort(slots)
        unfinished: Array = ordered[~self._has_ended[ordered]]
        return unfinished

    def _step_blocks(self, stage: BatchedStage, slots: Array) -> list[int]:
        """Steps blocks for as long as many slots are ready. Returns the few that still are."""
        while len(slots := stage.ready(slots)) >= FEWEST_IN_BLOCK:
            for blocks in stage.step(slots):
                for edge, block in zip(stage.outputs, blocks, strict=True):
                    self.put_block(edge, block)
        rest: list[int] = slots.tolist()
        return rest

    def takes_blocks(self, edge: Edge) -> bool:
        """Whether `put_block` suits the edge. A tap's listener hears one slot at a time."""
        return not self.plan.taps and all(bank.takes_blocks for bank in self._banks.get(edge, ()))

    def _timed(self, laps: list[Lap], slots: Sequence[int], is_ending: bool) -> Iterator[Stage]:
        """Each stage, with a lap that lasts until the next one is asked for."""

        def waiting(stage: Stage) -> int:
            return sum([queue.size for slot in slots for queue in stage.slots[slot].inputs])

        began = time.perf_counter()
        for stage in self.stages:
            before = waiting(stage)
            yield stage
            has_worked, ended = is_ending or waiting(stage) < before, time.perf_counter()
            laps.append(Lap(stage, began, ended, has_worked))
            began = ended

    def listen(self, slot: int, listener: Listener) -> None:
        """Passes one edge of this slot to the listener. The plan must have that edge as a tap."""
        edge = self.plan.taps[listener.node]
        listener.open(spec := self.plan.spec(edge))
        with self.lock:
            self._listening.setdefault(slot, ExitStack()).callback(listener.close)
            readers = self._readers[slot]
            clocks = [x for x in self.plan.clocks.values() if self.plan.spec(x).kind != "video"]
            if spec.kind == "audio" and clocks:
                trimmed = Trimmed(listener, spec, [self.duration(slot, x) for x in clocks])
                self._to_trim.setdefault(slot, []).append(trimmed)
                readers.setdefault(edge, []).append(trimmed)
            else:
                readers.setdefault(edge, []).append(listener)

    def duration(self, slot: int, edge: Edge) -> Duration:
        """A counter of what passes along the edge from now on. It counts before others read."""
        duration = Duration(self.plan.spec(edge))
        self._readers[slot].setdefault(edge, []).insert(0, duration)
        return duration

    def _close_listeners(self, slot: int) -> None:
        self._to_trim.pop(slot, None)
        if listening := self._listening.pop(slot, None):
            listening.close()

    # The methods below are for `Feed`, which holds the lock around each.

    def start(self) -> tuple[int, dict[str, StepQueue]]:
        """Open every node for a new signal. Returns its slot, and a queue for each output."""
        slot = int(self._is_taken.argmin())
        if self._is_taken[slot]:
            raise PoolFull(
                f"all {self.capacity} slots are taken.\nClose a feed, or make a larger engine."
            )
        with ExitStack() as undo:
            for stage in self.stages:
                stage.start(slot)
                undo.callback(stage.stop, slot)
            undo.pop_all()
        outputs = {name: bank.open(slot) for name, bank in self.output_banks.items()}
        wiring = [(sink.sources["in"], outputs[name]) for name, sink in self.plan.outputs.items()]
        for stage in self.stages:
            wiring += zip(stage.inputs, stage.slots[slot].inputs, strict=True)
        self._readers[slot], self._is_taken[slot], self._has_ended[slot] = {}, True, False
        for edge, queue in wiring:
            self._readers[slot].setdefault(edge, []).append(queue)
        return slot, outputs

    def put(self, slot: int, edge: Edge, steps: Array) -> None:
        for queue in self._readers[slot].get(edge, ()):
            queue.put(steps)

    def put_block(self, edge: Edge, block: Block) -> None:
        for bank in self._banks.get(edge, ()):
            bank.put(block)

    def finish(self, slot: int) -> None:
        """End the slot's signal, and run every stage to its end."""
        self._has_ended[slot] = True
        for trimmed in self._to_trim.get(slot, ()):
            trimmed.is_ending = True
        self._run([slot], is_ending=True)
        self._close_listeners(slot)

    def stop(self, slot: int) -> None:
        """Every node is closed, even if one fails to."""
        del self._readers[slot]
        self._is_taken[slot] = False
        with ExitStack() as closing:
            for banks in self._banks.values():
                for bank in banks:
                    closing.callback(bank.close, slot)
            closing.callback(self._close_listeners, slot)
            for stage in self.stages:
                closing.callback(stage.stop, slot)

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        """The state of every stage. If `strict`, it refuses what a file could not hold."""
        return {
            _prefix(stage) + name: array
            for stage in self.stages
            for name, array in stage.snapshot(slot, strict).items()
        }

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Brings `old` state up to date. `now` is a snapshot of the slot that will take it."""
        new = dict(old)
        for stage in self.stages:
            prefix = _prefix(stage)
            migrated = stage.from_version_1(named_under(prefix, old), named_under(prefix, now))
            new |= {prefix + name: array for name, array in migrated.items()}
        return new

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        for stage in self.stages:
            stage.restore(slot, named_under(_prefix(stage), saved))
        # The state holds input that no listener has counted, so its end can no longer be told.
        self._to_trim.pop(slot, None)


def _prefix(stage: Stage) -> str:
    """Saved state names a stage by its first output."""
    return f"{stage.outputs[0]}:"


def _require_room(plan: Plan, slots: int) -> None:
    if not isinstance(slots, int) or not 1 <= slots <= MOST_SLOTS:
        raise HoplineError(f"a pool cannot have {slots} slots.\nGive 1 to {MOST_SLOTS}.")
    if slots == 1:  # the planner has limited one slot's state
        return
    slot_bytes = sum(row.state_bytes for row in plan.rows())
    if slot_bytes * slots > MOST_POOL_BYTES:
        raise HoplineError(
            f"{slots} slots would keep over {MOST_POOL_BYTES >> 30} GiB of state.\n"
            f"Give at most {MOST_POOL_BYTES // slot_bytes}."
        )
