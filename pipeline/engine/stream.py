"""One signal passing through a graph."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from hopline.engine.controls import Controls
from hopline.engine.engine import Engine
from hopline.engine.express import express_for
from hopline.engine.samples import LOUDEST, as_steps, is_flat, screened
from hopline.errors import HoplineError, HoplineWarning
from hopline.events import events_in
from hopline.program.value import FLOAT, Array
from hopline.runtime import saved_state
from hopline.runtime.closing import Closing
from hopline.runtime.guard import peak_bound


class Stream(Closing):
    """Samples are float32 (channels, n) in -1..1, or dicts of them where there are several ports.
    Frames are uint8 RGB of (n, height, width, 3), and events come as a list.

    Use a stream from one thread at a time. `set` alone may be called from any thread at any time.
    """

    def __init__(self, engine: Engine, slot: int, constant: bool = False) -> None:
        self._engine, self._slot = engine, slot
        with engine.lock:
            engine.start(slot)
        self._controls = Controls(engine.plan, engine.ramps(slot))
        self._state, self._flat, self._constant = "open", False, constant
        waits = {name: engine.wait_in_steps(name) for name in engine.output_specs}
        self._silence = waits if constant else dict.fromkeys(waits, 0)  # still to be led in with
        self._lags = dict(self._silence)
        self.delay: Any = waits if len(waits) > 1 else next(iter(waits.values()))
        """The most samples that output lags input by. With `constant=True`, exactly this many."""
        self._bad_inputs = 0
        self._lanes = [stage.lanes[slot] for stage in engine.stages]
        self._has_short_cut = bool(engine.lockstep.hop_shape) and not any(self._lags.values())
        self._express = express_for(engine) if self._has_short_cut else None

    @property
    def bad_samples(self) -> int:
        """How many NaN or infinite values, pushed or made by a node, were taken as zeros."""
        return self._bad_inputs + sum(lane.bad_values for lane in self._lanes)

    def push(self, samples: Any) -> Any:
        """Add samples, any number, and return the output that is ready."""
        express, ready = self._express, None
        if express and getattr(samples, "shape", ()) == express.shape:
            ready = express.push(samples)
        if ready is None and self._has_short_cut:
            ready = self._push_whole_hops(samples)
        if ready is None:
            return self._push_through_queues(samples)
        if (done := ready.shape[-1]) < samples.shape[-1]:  # a short cut stops at a NaN
            return np.concatenate([ready, self._push_through_queues(samples[..., done:])], -1)
        return ready

    def _push_through_queues(self, samples: Any) -> Any:
        return self._as_given(self._push(self._by_input(samples)), self._flat)

    def _push_whole_hops(self, samples: Any) -> Array | None:
        if type(samples) is not np.ndarray or samples.dtype != FLOAT or self._state != "open":
            return None
        self._leave_express()
        self._flat = flat = samples.ndim == 1
        if not (flat or samples.ndim == 2) or not peak_bound(samples) <= LOUDEST:
            return None
        with self._engine.lock:
            ready = self._engine.lockstep.push_one(self._slot, samples[None] if flat else samples)
        if ready is not None and self._express:
            self._express.expect(samples.shape)
        return ready[0] if ready is not None and flat and len(ready) == 1 else ready

    def _leave_express(self) -> None:
        if self._express:
            self._express.shape = None

    def queue(self, samples: Any) -> None:
        """Add samples without stepping. A pool's `step` then takes all its streams at once."""
        self._queue(self._by_input(samples), refuse_loud=True)

    def take(self) -> Any:
        """Return the output that is ready."""
        self._require("open")
        return self._as_given(self._take(), self._flat)

    def flush(self) -> Any:
        """End the signal and return the rest: in all, the output lasts as long as the input."""
        return self._as_given(self._flush(), self._flat)

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter to `value` over 50 ms. `name` is the graph's, or `node.param`."""
        self._controls.set(name, value)
        self._leave_express()

    def save_state(self) -> bytes:
        """What `load_state` needs to go on from here, on any backend."""
        self._require("open")
        with self._engine.lock:
            saved = self._snapshot(strict=True)
        if any(x.dtype.hasobject and any(x.flat) for x in saved.values()):
            raise HoplineError("this stream has events waiting.\nTake them, and then save it.")
        saved = {n: np.zeros(x.shape, bool) if x.dtype.hasobject else x for n, x in saved.items()}
        return saved_state.pack(saved, self._engine.plan.as_version_1)

    def load_state(self, state: bytes) -> None:
        """Go on from a state that a stream of the same graph, weights, rate and channels saved."""
        self._require("open")
        saved = saved_state.unpack(state)
        plan = self._engine.plan.in_form(saved.as_version_1)
        if plan is self._engine.plan:
            self._restore(saved)
            return
        if self._engine.capacity > 1:
            raise HoplineError(
                "this state keeps the shorter delay that an earlier release gave its model, "
                "and a pool's streams share one delay.\nLoad it into a stream of graph.open()."
            )
        with Stream(Engine(plan), 0, self._constant) as other:
            other._restore(saved)
            self.__dict__, other.__dict__ = other.__dict__, self.__dict__  # so the old one closes

    def _restore(self, saved: saved_state.SavedState) -> None:
        """If it is refused, the stream stays as it was."""
        engine = self._engine
        with engine.lock:
            now = {name: np.array(x) for name, x in self._snapshot(strict=False).items()}
            arrays = saved.arrays if saved.version > 1 else engine.from_version_1(saved.arrays, now)
            # A host node may have gained attributes as it ran.
            known = {name for name in arrays if name in now or ":node/" not in name}
            if known != set(now) or arrays["form"].tolist() != now["form"].tolist():
                raise HoplineError(
                    "this state was saved from another graph, rate or channel count.\n"
                    "Open the stream as it was opened when the state was saved."
                )
            try:
                engine.restore(self._slot, arrays)
            except HoplineError:
                engine.restore(self._slot, now)
                raise
            finally:
                self._lanes = [stage.lanes[self._slot] for stage in engine.stages]
            self._silence = dict(zip(self._silence, map(int, arrays["silence"]), strict=True))

    def close(self) -> None:
        """Release the stream's nodes and its slot. Output that was not taken is dropped."""
        if self._state != "closed":
            self._state = "closed"
            self._leave_express()
            with self._engine.lock:
                self._engine.stop(self._slot)

    def _snapshot(self, strict: bool) -> dict[str, Array]:
        inputs = self._engine.plan.inputs.values()
        form = [self._constant, *(n for spec in inputs for n in (int(spec.rate), spec.channels))]
        own = {"form": np.array(form), "silence": np.array(list(self._silence.values()))}
        return self._engine.snapshot(self._slot, strict) | own

    def _require(self, state: str) -> None:
        self._leave_express()
        if self._state != state:
            raise HoplineError(f"this stream is {self._state}.\nOpen another for a new signal.")

    def _by_input(self, samples: Any) -> dict[str, Array]:
        specs = self._engine.plan.inputs
        if not isinstance(samples, Mapping):
            samples = dict.fromkeys(specs, samples) if len(specs) == 1 else {}
        if not samples or not samples.keys() <= specs.keys():
            raise HoplineError(
                f"this graph's inputs are {list(specs)}.\nPass a dict with those keys."
            )
        self._flat = all(is_flat(x, specs[name]) for name, x in samples.items())
        return {name: as_steps(x, specs[name]) for name, x in samples.items()}

    @property
    def _is_plain(self) -> bool:
        return self._state == "open" and not self._constant

    def _queue(self, arrays: Mapping[str, Array], refuse_loud: bool) -> None:
        self._require("open")
        specs = self._engine.plan.inputs
        clean = {
            name: screened(array, refuse_loud and specs[name].kind == "audio")
            for name, array in arrays.items()
        }
        bad = sum(count for _, count in clean.values())
        if bad and not self._bad_inputs:
            warnings.warn("the input holds NaN or infinity, taken as zeros", HoplineWarning, 4)
        self._bad_inputs += bad
        with self._engine.lock:
            for name, (array, _) in clean.items():
                self._engine.put(self._slot, name, array)

    def _push(self, arrays: Mapping[str, Array], refuse_loud: bool = True) -> dict[str, Array]:
        self._queue(arrays, refuse_loud)
        with self._engine.lock:
            self._engine.run([self._slot])
            return self._take()

    def _take(self, ending: bool = False) -> dict[str, Array]:
        engine, slot, ready = self._engine, self._slot, {}
        with engine.lock:
            for name, silence in self._silence.items():
                if ending or not self._constant:
                    quiet, count = silence, None
                else:
                    given = engine.slots[slot].released[name] + self._lags[name] - silence
                    owed = engine.length_due(slot, name) - given
                    quiet, count = min(silence, owed), max(owed - silence, 0)
                steps = engine.take(slot, name, count)
                if quiet:
                    self._silence[name] -= quiet
                    lead_in = np.zeros_like(steps, shape=(*steps.shape[:-1], quiet))
                    steps = np.concatenate([lead_in, steps], -1)
                ready[name] = steps.copy("K")
        return ready

    def _flush(self) -> dict[str, Array]:
        with self._engine.lock:
            if self._state != "flushed":
                self._require("open")
                self._state = "flushed"
                self._engine.finish(self._slot)
            return self._take(ending=True)

    def _as_given(self, ready: dict[str, Any], flat: bool) -> Any:
        """Mono that came without a channel axis leaves without one."""
        if flat:
            ready = {name: x[0] if len(x) == 1 else x for name, x in ready.items()}
        for name, spec in self._engine.output_specs.items():
            if spec.kind == "events":
                ready[name] = events_in(ready[name].reshape(1, -1))
            elif spec.kind == "video":
                ready[name] = np.ascontiguousarray(ready[name].transpose(3, 1, 2, 0))
        return ready if len(ready) > 1 else next(iter(ready.values()))
