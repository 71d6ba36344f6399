"""The interface between the engine and every runner: files, devices, the server and pools."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hopline.engine.controls import Controls
from hopline.engine.engine import Engine
from hopline.engine.host_stage import HostStage
from hopline.engine.samples import require_fit, screened
from hopline.engine.slow_stage import SlowStage
from hopline.engine.speaking import Speaking
from hopline.engine.weight_swap import Swap, swap_weights
from hopline.errors import HoplineError, HoplineWarning, RunError, suggest
from hopline.graph.definition import Edge
from hopline.graph.node import HostNode
from hopline.program.value import Array
from hopline.runtime.closing import Closing
from hopline.runtime.fast_path import CutShort
from hopline.runtime.runner import Runner
from hopline.runtime.saved_state import SavedState
from hopline.runtime.slot_state import SlotState
from hopline.text import END_OF_TEXT, text_steps

Chunks = Mapping[str, Array]


class CheckedChunks(NamedTuple):
    """Chunks that a feed has accepted, but not yet queued."""

    by_port: Chunks
    bad_values: int
    """How many NaN or infinite values were replaced by zeros."""


class Feed(Closing):
    """One signal passing through an engine, in a slot of its own.

    Chunks go in and come out as dicts of arrays by port. Each array has its spec's shape and then
    time, and may have any length. Nothing is converted: `Stream` does that, on top of a feed.

    Use a feed from one thread at a time. `controls`, `load_weights` and `cancel_work` are safe
    from any thread.
    With `constant`, each output starts with silence, so that it always keeps up with the input.
    """

    def __init__(self, engine: Engine, constant: bool = False, is_pooled: bool = False) -> None:
        self.engine, self.constant, self._lock = engine, constant, engine.lock
        if constant and engine.plan.takes_text:
            raise HoplineError("text has no pace for the output to keep.\nLeave out `constant`.")
        with self._lock:
            self.slot, self._outputs = engine.start()
            self._speaking = Speaking(engine, self.slot) if engine.plan.takes_text else None
        self.status = "open"
        """It goes from "open" to "flushed", and from either to "closed"."""
        self._states = [stage.slots[self.slot] for stage in engine.stages]
        self._slow_work = [x.work[self.slot] for x in engine.stages if isinstance(x, SlowStage)]
        self.ramps = {name: ramp for x in self._states for name, ramp in x.ramps.items()}
        self.controls = Controls(engine.plan, self.ramps)
        """Its live parameters."""
        self.delays = {name: engine.wait_in_steps(name) for name in self._outputs}
        """The most steps by which each output lags. With `constant`, exactly this many."""
        self._silence = {name: steps if constant else 0 for name, steps in self.delays.items()}
        self._edges = {name: Edge(name, "out") for name in engine.plan.inputs}
        self.queued, self.taken = dict.fromkeys(self._edges, 0), dict.fromkeys(self._outputs, 0)
        """By port, the steps that went into and out of the queues, but none that bypassed them."""
        self._bypassed = self._bad_inputs = 0
        self._can_bypass = is_one_region(engine) and not any(self._silence.values())
        self._shares_engine = is_pooled or engine.capacity > 1
        # A lone feed steps without the lock, so only its own thread knows when it is between hops.
        self._swaps = deque[Swap]()
        if self._can_bypass:
            (self._input,), (self._output,) = self._edges, self._outputs
            self._runners = engine.regions[0].runners
            self._region_state = engine.regions[0].slots[self.slot]
            self._waiting, self._ready = self._region_state.inputs[0], self._outputs[self._output]

    @property
    def received(self) -> dict[str, int]:
        """How many steps each input has been given."""
        return {name: count + self._bypassed for name, count in self.queued.items()}

    @property
    def released(self) -> dict[str, int]:
        """How many steps of each output have been returned, apart from `constant`'s silence."""
        return {name: count + self._bypassed for name, count in self.taken.items()}

    @property
    def bad_samples(self) -> int:
        """How many NaN or infinite values, given or made by a node, were taken as zeros."""
        return self._bad_inputs + sum(state.bad_values for state in self._states)

    @property
    def host_nodes(self) -> list[HostNode]:
        """This feed's own copies of the graph's host nodes."""
        return [x.slots[self.slot].node for x in self.engine.stages if isinstance(x, HostStage)]

    def push(self, chunks: Chunks, refuse_loud: bool = True) -> dict[str, Array]:
        """`put` the chunks, run the engine for this feed alone, and `take` the output."""
        if self._can_bypass and len(chunks) == 1 and np.ndim(chunks.get(self._input, 0)) == 2:
            made = self.bypass_queues(np.asarray(chunks[self._input]))
            if made is not None:
                return {self._output: made}
        return self.push_through_queues(chunks, refuse_loud)

    def push_through_queues(self, chunks: Chunks, refuse_loud: bool = True) -> dict[str, Array]:
        """`push`, for a caller that has already tried `bypass_queues`."""
        with self._lock:
            self.put(chunks, refuse_loud)
            self.engine.run([self.slot])
            return self._take()

    def put(self, chunks: Chunks, refuse_loud: bool = True) -> None:
        """Queue chunks for any of the inputs, without stepping. If one is refused, none is taken.

        `refuse_loud` refuses audio that is far over full scale, as 16-bit values in floats are.
        """
        self.put_checked(self.checked(chunks, refuse_loud))

    def checked(self, chunks: Chunks, refuse_loud: bool = True) -> CheckedChunks:
        """Raises what `put` would, and changes nothing. `put_checked` queues the result."""
        self.require_open()
        specs, clean, bad = self.engine.plan.inputs, {}, 0
        for name, chunk in chunks.items():
            if name not in specs:
                raise HoplineError(f"this graph has no input '{name}'.\n{suggest(name, specs)}")
            require_fit(chunk, specs[name], name)
            if self._speaking:
                self._speaking.require_room(chunk.shape[-1])
            clean[name], count = screened(chunk, refuse_loud and specs[name].kind == "audio")
            bad += count
        return CheckedChunks(clean, bad)

    def put_checked(self, chunks: CheckedChunks) -> None:
        if chunks.bad_values and not self._bad_inputs:
            warnings.warn("the input holds NaN or infinity, taken as zeros", HoplineWarning, 5)
        self._bad_inputs += chunks.bad_values
        with self._lock:
            self._take_new_weights()
            for name, chunk in chunks.by_port.items():
                self.engine.put(self.slot, self._edges[name], chunk)
                self.queued[name] += chunk.shape[-1]

    def take(self) -> dict[str, Array]:
        """The steps that are ready for each output, perhaps none. The arrays are the caller's."""
        self.require_open()
        with self._lock:
            return self._take()

    def flush(self) -> dict[str, Array]:
        """End the signal and return the rest: in all, each output lasts as long as the input."""
        with self._lock:
            if self.status != "flushed":
                self.require_open()
                self.status, self._can_bypass = "flushed", False
                self._take_new_weights()
                self.engine.finish(self.slot)
                for name, queue in self._outputs.items():
                    queue.put_zeros(max(self._owed(name) - len(queue), 0))
            return self._take()

    def close(self) -> None:
        """Close its nodes and free its slot. Output that was not taken is dropped."""
        with self._lock:
            if self.status != "closed":
                self.status, self._can_bypass = "closed", False
                self.engine.stop(self.slot)

    def load_weights(self, node: str, path: str | Path) -> None:
        """Prepares them on the calling thread. They take effect before the next chunk."""
        self.require_open()
        if self._shares_engine:
            raise HoplineError(
                "this stream shares its weights with the others of its pool.\n"
                "Call pool.load_weights to change them for all, or open a stream of its own."
            )
        swap_weights(self.engine, node, path, self._swaps.append)

    def _take_new_weights(self) -> None:
        while self._swaps:
            self._swaps.popleft()()

    def require_open(self) -> None:
        if self.status != "open":
            raise HoplineError(f"this stream is {self.status}.\nOpen another for a new signal.")

    def _owed(self, output: str) -> int:
        """The steps by which an output is shorter than the input so far."""
        steps = self._speaking.steps_made if self._speaking else self.queued
        return self.engine.plan.length_of(output, steps) - self.taken[output]

    def _take(self) -> dict[str, Array]:
        ready = {}
        for name, queue in self._outputs.items():
            count, quiet = self._owed(name), self._silence[name]
            if self.constant and self.status == "open":
                # The silence that has gone out already stands in for that many steps.
                wanted = count - (self.delays[name] - quiet)
                count, quiet = max(wanted - quiet, 0), min(quiet, wanted)
            if self.engine.output_specs[name].kind == "events":  # the last come after the end
                count = len(queue)
            steps = queue.take(count)
            self.taken[name] += steps.shape[-1]
            if quiet:
                self._silence[name] -= quiet
                silence = np.zeros_like(steps, shape=(*steps.shape[:-1], quiet))
                steps = np.concatenate([silence, steps], -1)
            ready[name] = steps.copy("K")
        return ready

    # Where the whole graph is one region, chunks can go straight to that region's fast path.

    def bypass_queues(self, chunk: Array) -> Array | None:
        """The output for a chunk of whole hops, or None if it has to go through the queues."""
        # `with self._lock` would add a tenth to a light graph's push, and a lone feed needs none.
        if self._shares_engine:
            self._lock.acquire()
        try:
            if not self._can_bypass or self._waiting.size or self._ready.size:
                return None
            if self._swaps:
                self._take_new_weights()
            fast_path = self._runners[self.slot].fast_path
            made = fast_path.push_chunk(self._region_state, chunk)
            if made is not None:
                self._bypassed += fast_path.chunk_steps
            return made
        except CutShort as short:
            return self._finish_chunk(chunk, short.made)
        except (Exception, SystemExit) as error:
            raise self.engine.regions[0].failure(error)  # noqa: B904
        finally:
            if self._shares_engine:
                self._lock.release()

    def _finish_chunk(self, chunk: Array, made: Array) -> Array:
        """The model gave NaN and may have to warm up again, so the rest takes the queues."""
        steps = made.shape[-1]
        self._bypassed += steps
        rest = self.push_through_queues({self._input: np.atleast_2d(chunk[..., steps:])})
        more = rest[self._output]
        return np.concatenate([made, more[0] if made.ndim == 1 else more], -1)

    def claim_hop(self, runner: Runner, hop: int) -> SlotState | None:
        """If its next hop can go straight to this runner, count it and return the slot's state."""
        if not self._can_bypass or self._waiting.size or self._ready.size:
            return None
        if self._runners[self.slot] is not runner:  # as with fewer solver steps
            return None
        if not runner.fast_path.is_steady(self._region_state):
            return None
        self._bypassed += hop
        return self._region_state

    # Text. It has no time of its own, so each run makes a piece of sound from what waits.

    @property
    def has_more(self) -> bool:
        """Whether another run would go on with its text, though no more were put in."""
        return self._speaking is not None and self.status == "open" and self._speaking.has_more

    def end_phrase(self) -> None:
        """The text so far is whole, so its last words need not wait for what follows."""
        with self._lock:
            self._require_text()
            for edge in self._edges.values():
                self.engine.put(self.slot, edge, text_steps(END_OF_TEXT))

    def cancel(self) -> dict[str, Array]:
        """Drop the text that has not become sound, and return the rest, which ends in a fade."""
        with self._lock:
            self._require_text().cancel()
            self.engine.run([self.slot])
            return self._take()

    def _require_text(self) -> Speaking:
        self.require_open()
        if not self._speaking:
            raise HoplineError("this graph takes no text.\nTo end its stream, flush or close it.")
        return self._speaking

    # Slow nodes. These do nothing unless the engine is live.

    def supervise_slow_nodes(
        self,
        on_failure: Callable[[RunError], None] | None = None,
        wait_when_full: bool = False,
        on_done: Callable[[], None] | None = None,
    ) -> None:
        """Say how to treat the nodes that run on a worker. The callbacks come on any thread.

        They must not call the engine or a feed, which may be waiting for the thread they are on.

        Args:
            on_failure: hears of a failure at once. The engine raises it only when it next runs.
            wait_when_full: a full backlog makes the engine wait, so that no chunk is dropped.
            on_done: hears of each finished chunk. The engine passes it on when it next runs.
        """
        for work in self._slow_work:
            work.on_failure, work.on_done = on_failure, on_done
            work.backlog.waits_when_full = wait_when_full

    @property
    def is_busy(self) -> bool:
        """Whether a slow node has work left, which `flush` would wait for."""
        return any(work.backlog.is_busy for work in self._slow_work)

    @property
    def is_backlogged(self) -> bool:
        """Whether a slow node's backlog is full, so that more input would drop a chunk or wait."""
        return any(work.backlog.is_full for work in self._slow_work)

    @property
    def slow_node_drops(self) -> int:
        return sum(work.backlog.drops for work in self._slow_work)

    def cancel_work(self) -> None:
        """Give slow nodes no more chunks, for a run that has to end now."""
        for work in self._slow_work:
            work.backlog.cancel()

    def _finish_slow_work(self) -> None:
        """Wait for the chunks that are on a worker, and pass on what they gave."""
        while any(work.chunks or work.backlog.is_busy for work in self._slow_work):
            for work in self._slow_work:
                work.backlog.wait()
            self.engine.run([self.slot])

    # Saved state, which `Stream` turns into bytes and back.

    def snapshot(self, strict: bool = True) -> dict[str, Array]:
        """Copies of all that it keeps. If `strict`, it refuses what a file could not hold."""
        self.require_open()
        form = [int(self.constant)]
        for spec in self.engine.plan.inputs.values():
            form += [int(spec.rate), spec.channels]
        with self._lock:
            self._take_new_weights()
            self._finish_slow_work()
            saved: dict[str, Any] = {"form": form, "silence": list(self._silence.values())}
            saved |= {f"output/{name}": queue.peek() for name, queue in self._outputs.items()}
            saved |= {f"received/{name}": count for name, count in self.received.items()}
            saved |= {f"released/{name}": count for name, count in self.released.items()}
            saved |= self.engine.snapshot(self.slot, strict)
            return {name: np.array(value) for name, value in saved.items()}

    def restore(self, saved: SavedState) -> None:
        """Go on from saved state. If it is refused, the feed stays as it was."""
        with self._lock:
            now, arrays = self.snapshot(strict=False), saved.arrays
            if saved.version == 1:
                arrays = self.engine.from_version_1(arrays, now)
            # A host node may have gained attributes as it ran.
            known = {name for name in arrays if name in now or ":node/" not in name}
            # A region's state depends on its solver steps, so the region checks that itself.
            differing = [x for x in known ^ set(now) if ":state/" not in x and ":weights/" not in x]
            if differing or arrays["form"].tolist() != now["form"].tolist():
                raise HoplineError(
                    "this state was saved from another graph, rate or channel count.\n"
                    "Open the stream as it was opened when the state was saved."
                )
            try:
                self.engine.restore(self.slot, arrays)
            except HoplineError:
                self.engine.restore(self.slot, now)
                raise
            for name, queue in self._outputs.items():
                queue.replace(arrays[f"output/{name}"])
            self.queued = {name: int(arrays[f"received/{name}"]) for name in self.queued}
            self.taken = {name: int(arrays[f"released/{name}"]) for name in self.taken}
            self._silence = dict(zip(self._silence, arrays["silence"].tolist(), strict=True))
            self._bypassed = 0


def is_one_region(engine: Engine) -> bool:
    """Whether the graph is a single region from one audio input to one audio output, untapped."""
    ports = [*engine.plan.inputs.values(), *engine.output_specs.values()]
    return (
        len(engine.stages) == len(engine.regions) == 1
        and [spec.kind for spec in ports] == ["audio", "audio"]
        and engine.regions[0].runner.fast_path.takes_chunks
        and not engine.plan.taps
    )
