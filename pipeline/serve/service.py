"""Decides who is let in, keeps an engine for each form of stream, and drains them."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any

from hopline.engine.engine import Engine
from hopline.engine.processes import WorkerProcess
from hopline.errors import HoplineError
from hopline.graph.fingerprint import fingerprint_of
from hopline.graph.node import TensorNode
from hopline.run.recipe import Recipe
from hopline.serve import limits, offer, parameters
from hopline.serve.batcher import Batcher
from hopline.serve.caller import Caller, Ending
from hopline.serve.metrics import Metrics
from hopline.serve.offer import Offer
from hopline.serve.own_files import OwnFiles
from hopline.serve.refusals import Close, Refusal
from hopline.serve.settings import Form, Settings

log = logging.getLogger("hopline")
_USUAL_RATES = (16000, 48000)
_USABLE = 2 / 3  # of one core. The rest is for bursts, and for times when the machine is slower
_MOST_POOLS = 8
_FLUSH_SECONDS = 5


def _is_behind(batchers: list[Batcher]) -> bool:
    """Whether most of their streams keep being late, as when other programs take the core."""
    callers, now = [caller for each in batchers for caller in each.callers], time.monotonic()
    return sum(caller.lateness.is_lasting(now) for caller in callers) > len(callers) / 2


class Service:
    """The server without its sockets: a batcher for each form of stream, and who may join one."""

    def __init__(self, settings: Settings) -> None:
        # Files and later forms load the graph again, and must get the one that is being served.
        self.settings = dataclasses.replace(settings, recipe=settings.recipe.pinned())
        self.graph = self.settings.recipe.graph()
        self.own_files = OwnFiles(self.graph)
        self.metrics = Metrics()
        self.kinds = [*offer.sources_by_kind(self.graph)]
        self.batchers: dict[Form, Batcher] = {}
        self.prepared: list[Form] = []
        """The forms that were compiled at the start, whose batchers are never closed."""
        self._unfit: dict[Form, str] = {}  # why the graph cannot take each of these
        self.is_draining = False
        self._waiting = 0  # streams, for their form to be compiled
        self._compiling = asyncio.Lock()
        self._is_open = asyncio.Event()  # clear while this process itself compiles
        nodes = (each.node for each in self.graph.definition.nodes.values())
        self._can_compile_elsewhere = all(
            fingerprint_of(node) is not None for node in nodes if isinstance(node, TensorNode)
        )
        self.metrics.streams.set_function(lambda: self.streams)
        self.metrics.slots.set_function(lambda: self.slots)
        self.metrics.ready.set_function(lambda: self.status == "ready")

    @property
    def streams(self) -> int:
        return sum(map(len, self.batchers.values()))

    def _room_for(self, batcher: Batcher) -> int:
        """How many more streams it could take.

        Sound and pictures are counted apart, since pictures step on a thread of their own.
        The first stream of each always fits.
        """
        if self.settings.slots:
            return self.settings.slots - self.streams
        alike = [x for x in self.batchers.values() if x.spec.kind == batcher.spec.kind]
        used = sum(len(each) * each.offer.share for each in alike)
        # A few streams can be late through their own long packets, and must not lock others out.
        if used > _USABLE / 2 and _is_behind(alike):
            return 0
        fitting = max(int((_USABLE - used) / batcher.offer.share), 0 if used else 1)
        return min(fitting, batcher.engine.capacity - len(batcher))

    @property
    def slots(self) -> int:
        return self.streams + max(map(self._room_for, self.batchers.values()), default=0)

    @property
    def status(self) -> str:
        if self.is_draining:
            return "draining"
        if not self._is_open.is_set():
            return "compiling"
        return "ready" if self.streams < self.slots else "full"

    async def start(self) -> None:
        """Compiles the forms that were asked for, or else the usual ones that the graph takes."""
        settings = self.settings
        forms = [Form("audio", rate, settings.channels) for rate in settings.rates or _USUAL_RATES]
        forms += [Form("video", limits.FRAME_RATE, size=size) for size in settings.sizes[:1]]
        for form in (form for form in forms if form.kind in self.kinds):
            try:
                self._keep(form, *await asyncio.to_thread(self._build, form, None))
                self.prepared.append(form)
            except HoplineError as error:
                if settings.rates:
                    raise
                self._unfit[form] = str(error)
        if not self.prepared:
            form, problem = next(iter(self._unfit.items()))
            option = "size" if form.size else "rate"
            raise HoplineError(f"{problem}\nOr serve it with the {option} option.")
        for form, problem in self._unfit.items():
            log.info("Not serving %s: %s", form, problem.partition("\n")[0])
        fitting = max(int(_USABLE / each.offer.share) for each in self.batchers.values())
        if settings.slots and settings.slots > max(fitting, 1):
            log.warning(
                "warning: only about %d streams keep up here. Lower the slots option.", fitting
            )
        self._is_open.set()

    def usual_offer(self, kind: str) -> Offer | None:
        """That of the form which the studio starts with: for sound, the highest rate."""
        forms = [form for form in self.prepared if form.kind == kind]
        return self.batchers[max(forms, key=lambda form: form.rate)].offer if forms else None

    def parameters_of(self, kind: str) -> parameters.Descriptions:
        """All that the studio may set for streams of this kind, and for files."""
        if not (usual := self.usual_offer(kind)):
            return {}
        if not usual.fixed_solvers or "steps" in usual.parameters:
            return usual.parameters
        return usual.parameters | {"steps": parameters.steps_parameter(usual.fixed_solvers)}

    def _recipe(self, settings: Mapping[str, Any]) -> Recipe:
        recipe = self.settings.recipe
        return dataclasses.replace(recipe, settings={**recipe.settings, **settings})

    def _steps_settings(self, kind: str, steps: int | None) -> dict[str, int]:
        """The graph's settings for a client that asks for so many solver steps as it connects."""
        if steps is None:
            return {}
        usual = self.usual_offer(kind)
        if not usual or not self.parameters_of(kind).get("steps", {}).get("in_url"):
            raise HoplineError("this graph takes no steps in the URL.\nRemove them.")
        parameters.require_allowed({"steps": steps}, self.parameters_of(kind))
        return dict.fromkeys(usual.fixed_solvers, steps)

    async def recipe_with(self, chosen: Mapping[str, Any]) -> Recipe:
        """For a file: the served graph, with a client's values for its live parameters."""
        await self._is_open.wait()
        known = {name: x for kind in self.kinds for name, x in self.parameters_of(kind).items()}
        parameters.require_allowed(chosen, known)
        settings = {name: x for name, x in chosen.items() if not known[name].get("in_url")}
        for kind in self.kinds:
            if self.parameters_of(kind).get("steps", {}).get("in_url"):
                settings |= self._steps_settings(kind, chosen.get("steps"))
        return self._recipe(settings)

    def _build(self, form: Form, measured: Offer | None) -> tuple[Engine, Offer]:
        steps = self._steps_settings(form.kind, form.steps)
        graph = self._recipe(steps).graph() if steps else self.graph
        plan = offer.plan_for(graph, form, self.settings.recipe.backend)
        engine = offer.engine_for(plan, form, self.settings)
        return engine, measured or offer.measure(engine)

    def _keep(self, form: Form, engine: Engine, measured: Offer) -> None:
        unused = [f for f, each in self.batchers.items() if not each and f not in self.prepared]
        if unused and len(self.batchers) >= _MOST_POOLS:
            self.batchers.pop(unused[0]).close()
        self.batchers[form] = Batcher(engine, measured, self.metrics)

    async def _compile_elsewhere(self, form: Form) -> Offer:
        recipe = self._recipe(self._steps_settings(form.kind, form.steps))
        with WorkerProcess() as process:
            job = process.submit(offer.compile_and_measure, self.settings, recipe, form)
            return await asyncio.wrap_future(job)

    async def _compile(self, form: Form) -> None:
        if self._can_compile_elsewhere:
            measured = await self._compile_elsewhere(form)
            self._keep(form, *await asyncio.to_thread(self._build, form, measured))
            return
        if self.streams:  # the user's own Python is traced in this process, and holds it up
            problem = f"compiling {form} now would make other streams late."
            fix = f"Try later, or serve it with {'--size' if form.size else '--rate'}."
            raise Refusal(Close.TRY_LATER, "busy", f"{problem} {fix}")
        self._is_open.clear()
        try:
            self._keep(form, *await asyncio.to_thread(self._build, form, None))
        finally:
            self._is_open.set()

    async def batcher_for(self, form: Form) -> Batcher:
        await self._is_open.wait()
        if form not in self.batchers and form not in self._unfit:
            async with self._compiling:
                try:
                    if form not in self.batchers and form not in self._unfit:
                        await self._compile(form)
                except Refusal:
                    raise
                except HoplineError as error:
                    self._unfit[form] = str(error)
                except Exception as error:  # which may pass, so the form can be asked for again
                    log.warning("Compiling %s failed: %r", form, error)
                    problem = f"the server failed to compile {form}. See its log."
                    raise Refusal(Close.FAILED, "failed", problem) from error
        if form in self._unfit:
            raise Refusal(Close.REFUSED, "bad_request", f"cannot serve {form}: {self._unfit[form]}")
        return self.batchers[form]

    def _require_room(self, batcher: Batcher | None) -> None:
        if self.is_draining:
            raise Refusal(Close.TRY_LATER, "draining", "the server is shutting down. Try another.")
        if self.status == "full" or (batcher is not None and self._room_for(batcher) < 1):
            problem = f"the server is full, with {self.streams} stream(s). Try later."
            raise Refusal(Close.TRY_LATER, "full", problem)

    async def admit(self, form: Form, wire_format: str) -> tuple[Batcher, Caller]:
        self._require_room(None)
        if self._waiting >= (self.settings.slots or 0) + limits.WAITING_STREAMS:
            problem = f"{self._waiting} streams are waiting for the server to compile. Try later."
            raise Refusal(Close.TRY_LATER, "busy", problem)
        self._waiting += 1
        try:
            batcher = await self.batcher_for(form)
        finally:
            self._waiting -= 1
        self._require_room(batcher)
        return batcher, await batcher.open(wire_format)

    def _callers(self) -> list[Caller]:
        return [caller for batcher in self.batchers.values() for caller in batcher.callers]

    async def _emptied(self) -> None:
        while self.streams:
            await asyncio.sleep(0.02)

    async def drain(self, seconds: float, hurry: asyncio.Event) -> None:
        """Lets streams finish. Those that are left get all their output, and are then closed."""
        self.is_draining = True
        for caller in self._callers():
            caller.send({"type": "draining", "seconds": seconds})
        emptied, hurried = asyncio.create_task(self._emptied()), asyncio.create_task(hurry.wait())
        await asyncio.wait([emptied, hurried], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        why = Refusal(Close.DRAINED, "drained", "the server is shutting down. Connect again.")
        for caller in self._callers():
            caller.put(Ending(why))
        await asyncio.wait([emptied], timeout=_FLUSH_SECONDS)
        emptied.cancel()
        hurried.cancel()

    def close(self) -> None:
        for batcher in self.batchers.values():
            batcher.close()
