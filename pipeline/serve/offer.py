"""Plans the served graph for one form of stream, and measures what such a stream costs."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass

from hopline.api.drawing import draw_plan
from hopline.api.graph import Graph
from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.errors import HoplineError
from hopline.graph.spec import Spec
from hopline.plan.parts import fed_by
from hopline.plan.plan import Plan
from hopline.run.recipe import Recipe
from hopline.serve import limits, parameters, wire
from hopline.serve.settings import Form, Settings

_MOST_SLOTS = {"audio": 64, "video": 4}  # unless the settings say otherwise
_BATCH, _TRIALS, _TRIAL_SECONDS = 8, 8, 0.02  # a heavy graph is timed on a smaller batch
_HEAVY_SECONDS = 0.003  # a hop: from here on, stepping would hold up the sockets
_PACKET_SECONDS, _SOCKET_SECONDS = 0.02, 0.00022  # the usual packet, and its way in and out


@dataclass(frozen=True)
class Offer:
    """What serving one form of stream was measured to cost."""

    load: float
    """The share of real time that one stream's steps take."""
    is_heavy: bool
    """Whether a hop may take too long to run on the event loop, as any frame may."""
    drawing: str
    """The plan as SVG, for the studio."""
    parameters: parameters.Descriptions
    """The live ones."""
    fixed_solvers: dict[str, int]
    """The steps of each solver that a running stream cannot change, by their setting's name."""

    @property
    def share(self) -> float:
        """`load`, and the share that the stream's socket takes."""
        return self.load + _SOCKET_SECONDS / _PACKET_SECONDS


def sources_by_kind(graph: Graph) -> dict[str, str]:
    """Refuses a graph that does not fit one stream of audio, or one of video."""
    ports = [(kind, port) for port in graph.inputs for kind in graph.kinds(port)]
    taken = [kind for kind, _ in ports]
    given = {kind for port in graph.outputs for kind in graph.kinds(port)}
    problems = [
        *(f"it takes {kind}" for kind in taken if kind not in _MOST_SLOTS),
        *(f"it has several inputs of {kind}" for kind in taken if taken.count(kind) > 1),
        *(f"it gives {kind}" for kind in sorted(given - {*_MOST_SLOTS, "events"})),
    ]
    if problems:
        raise HoplineError(
            f"{graph.definition.path.name} cannot be served, since {problems[0]}. A socket and "
            "the studio carry one input of sound or pictures, and give that and events.\n"
            "Use `hopline run` on files, or open it in Python."
        )
    for _, port in ports:
        fed_by(graph.definition, port)
    return dict(ports)


def plan_for(graph: Graph, form: Form, backend: str) -> Plan:
    port = sources_by_kind(graph)[form.kind]
    spec = Spec.video(form.rate, *form.size) if form.size else Spec.audio(form.rate, form.channels)
    plan = Plan(fed_by(graph.definition, port), {port: spec}, backend)
    kinds = [sink.outputs["out"].kind for sink in plan.outputs.values()]
    if [kind for kind in kinds if kind != "events"] not in ([], [form.kind]):
        raise HoplineError(
            f"a socket carries one output of {form.kind}, but the graph gives {', '.join(kinds)}."
            "\nRemove the others."
        )
    plan.check_budget(live=True)
    return plan


def engine_for(plan: Plan, form: Form, settings: Settings) -> Engine:
    slots = settings.slots or _MOST_SLOTS[form.kind]
    threads = settings.recipe.threads or 1
    engine = Engine(plan, slots, live=bool(plan.slow_outputs), threads=threads)
    for region in engine.regions:
        region.prepare_all()  # or one client's change of `steps` would make all the others wait
    return engine


def _jpeg_seconds(engine: Engine) -> float:
    """To decode and encode one frame, which the same thread does as steps the graph."""
    ((port, spec),) = engine.plan.inputs.items()
    if spec.kind != "video":
        return 0
    # Noise is the slowest picture to code, so a camera's are taken to cost half as much.
    frame, times = cost.noise(engine)[port][..., :1], []
    for _ in range(2):
        began = time.perf_counter()
        wire.decode(wire.encode(frame, "jpeg", spec)[0], "jpeg", spec)
        times.append(time.perf_counter() - began)
    return min(times) / 2


def measure(engine: Engine) -> Offer:
    alone, coding = cost.measure(engine, hops=_TRIALS), _jpeg_seconds(engine)
    is_heavy = alone.median > _HEAVY_SECONDS or engine.plan.takes_video
    count = min(engine.capacity, math.ceil(_TRIAL_SECONDS / alone.median), _BATCH)
    # The quickest trial counts, since the others may have shared the core.
    seconds = min(cost.batch_seconds(engine, count, _TRIALS, as_pool=False))
    load = (seconds / count + coding) / float(engine.hop)
    with Feed(engine) as feed:
        live, fixed = parameters.described(feed.controls), parameters.fixed_solvers(feed)
    return Offer(load, is_heavy, draw_plan(engine.plan, alone.nodes), live, fixed)


def compile_and_measure(settings: Settings, recipe: Recipe, form: Form) -> Offer:
    """Fills the compile cache. It runs in a process of its own, and so makes no stream late."""
    if hasattr(os, "nice"):
        os.nice(limits.NICENESS)
    return measure(engine_for(plan_for(recipe.graph(), form, recipe.backend), form, settings))
