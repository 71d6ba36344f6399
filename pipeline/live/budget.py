"""Measures a graph before it goes live, and refuses one that cannot keep its promise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.keeping_up import keeps_up, spare_seconds, with_enough_threads
from hopline.errors import HoplineError
from hopline.graph.definition import Definition
from hopline.graph.node import Degradable
from hopline.live.realtime import promoted
from hopline.plan.plan import Plan
from hopline.units import milliseconds

_HEADROOM = 1.5  # a hop is allowed this many times what it was measured to take
_TRIALS = 24
_LONGEST_OFFERED_HOP_MS = 250


@dataclass(frozen=True)
class Allowance:
    """What a graph was measured to cost before it went live."""

    compute: float
    """Seconds that a hop may take."""
    costs: dict[int, float]
    """The usual seconds for a hop, at each number of solver steps that is compiled. Most first."""


def _halved(engine: Engine, steps: int) -> Iterator[int]:
    """Half the solver steps, and half of that, for as long as some region can go so low."""
    while steps:
        steps //= 2
        can_go = [region.prepare(steps) for region in engine.regions]
        if any(can_go):
            yield steps


def _measure(engine: Engine, steps: int, hops: int = _TRIALS) -> cost.Cost:
    for region in engine.regions:
        region.prepare(steps)
        region.use(steps)
    with promoted():  # as the run will be, so that other programs do not count against it
        return cost.measure(engine, hops)


def _fits(engine: Engine, measured: cost.Cost) -> bool:
    """Video need not keep up, since a live run then drops frames."""
    is_within_budget = measured.high <= spare_seconds(engine.plan)
    return is_within_budget and (engine.plan.takes_video or keeps_up(engine, measured))


def calibrate(engine: Engine) -> Allowance:
    """Measures the graph, or refuses it. It compiles every form that a run may switch to."""
    plan = engine.plan
    plan.check_budget(live=False)
    most = engine.solver_steps
    full = with_enough_threads(engine, lambda _: _measure(engine, most))
    if not _fits(engine, full):
        full = _measure(engine, most)  # once more, in case something else had the machine
    require_fit(engine, full)
    return Allowance(min(_HEADROOM * full.high, spare_seconds(plan)), costs_by_steps(engine, full))


def costs_by_steps(engine: Engine, full: cost.Cost, hops: int = _TRIALS) -> dict[int, float]:
    """A `Governor`'s costs. It also compiles every form that the user may switch to."""
    most = engine.solver_steps
    lighter = _halved(engine, most) if engine.plan.definition.overload == "degrade" else []
    costs = {most: full.median} | {x: _measure(engine, x, hops).median for x in lighter}
    for region in engine.regions:
        region.prepare_all()
        region.use(most)
    return costs


def require_fit(engine: Engine, measured: cost.Cost) -> None:
    """Refuses a graph that costs too much. It offers only settings that were measured to fit."""
    if _fits(engine, measured):
        return
    plan = engine.plan
    fixes = _fewer_steps_that_fit(engine)
    if plan.takes_video or keeps_up(engine, measured):
        fixes.append(_budget_setting(plan, measured))
        wait, budget = milliseconds(plan.budgeted.wait), milliseconds(plan.definition.budget or 0)
        problem = f"with {wait} of waiting, that is over the {budget} budget"
    else:
        fixes = fixes or _longer_hop_that_fits(plan, measured, engine.threads)
        problem = f"a new one comes every {milliseconds(engine.hop)}"
    where, heaviest = blame(plan.definition, measured.heaviest)
    fix = f"Make {heaviest} lighter, or use a faster backend or machine."
    if fixes:
        fix = f"This would fit:  {'  or  '.join(fixes)}"
    raise HoplineError(
        f"{where}: a hop takes {milliseconds(measured.high)} on this machine, "
        f"most of it in {heaviest}, and {problem}.\n{fix}"
    )


def blame(definition: Definition, timed_name: str) -> tuple[str, str]:
    """The file and line of what a `TimedFeed` has timed under this name, and the words for it."""
    first, *others = timed_name.split("+")  # a region that was timed as a whole has several
    names = ", ".join(f"'{name}'" for name in (first, *others))
    return definition.nodes[first].where, f"nodes {names}" if others else f"node {names}"


def _budget_setting(plan: Plan, measured: cost.Cost) -> str:
    compute = max(_HEADROOM * measured.high, float(plan.budgeted.compute))
    return f"the setting latency={math.ceil((plan.budgeted.wait + compute) * 1000)}ms"


def _fewer_steps_that_fit(engine: Engine) -> list[str]:
    """The setting for the most solver steps that were measured to fit. Empty if none do."""
    solvers = {
        name: bound.node.solver_plan()
        for name, bound in engine.plan.nodes.items()
        if isinstance(bound.node, Degradable)
    }
    for steps in _halved(engine, max((x.steps for x in solvers.values()), default=0)):
        if _fits(engine, _measure(engine, steps)):
            settings = (
                _steps_setting(engine.plan, name, fewer)
                for name, solver in solvers.items()
                if (fewer := max(steps, solver.fewest_steps)) < solver.steps
            )
            return [" and ".join(settings)]
    return []


def _steps_setting(plan: Plan, name: str, steps: int) -> str:
    setting = f"the setting {name}.steps={steps}"
    if getattr(plan.nodes[name].node, "solver", None) == "learned":  # it refuses other steps
        setting += f" and the setting {name}.solver=euler"
    return setting


def _longer_hop_that_fits(plan: Plan, measured: cost.Cost, threads: int) -> list[str]:
    """A longer hop helps where the time goes into reading weights, and not into arithmetic."""
    hop_ms = math.ceil(2 * measured.high * 1000)
    has_region_to_blame = any(
        bound.name in measured.heaviest.split("+") for x in plan.regions for bound in x.nodes
    )
    if hop_ms > _LONGEST_OFFERED_HOP_MS or not has_region_to_blame:
        return []
    definition = replace(plan.definition, hop=Fraction(hop_ms, 1000))
    engine = Engine(Plan(definition, plan.given, plan.backend), live=True, threads=threads)
    longer = _measure(engine, engine.solver_steps)
    if not keeps_up(engine, longer):
        return []
    settings = [f"the setting hop={hop_ms}ms"]
    if max(longer.high, float(engine.plan.budgeted.compute)) > spare_seconds(engine.plan):
        settings.append(_budget_setting(engine.plan, longer))
    return [" and ".join(settings)]
