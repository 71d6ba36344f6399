"""Measures a graph before it goes live, and refuses one that cannot keep its promise."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.errors import HoplineError
from hopline.graph.node import Degradable
from hopline.plan.plan import Plan
from hopline.units import milliseconds

_USABLE = 0.8  # of a hop: the rest is for catching up
_HEADROOM = 1.5


@dataclass(frozen=True)
class Allowance:
    """What a graph was measured to cost before it went live."""

    compute: float
    """Seconds that a hop may take."""
    costs: dict[int, float]
    """The usual seconds for a hop, at each number of solver steps that is compiled. Most first."""


def _fewer(steps: int) -> list[int]:
    return [steps, *(_fewer(steps // 2) if steps else [])]


def _measure(engine: Engine, steps: int) -> cost.Cost:
    for region in engine.regions:
        region.prepare(steps)
        region.use(steps)
    return cost.measure(engine)


def calibrate(engine: Engine) -> Allowance:
    """Also compiles every form of the graph that overload may fall back to."""
    plan = engine.plan
    plan.check_budget(live=False)
    most = max((region.steps for region in engine.regions), default=0)
    spare = (
        math.inf
        if plan.definition.budget is None
        else float(plan.definition.budget - plan.latency.wait)
    )

    def fits(measured: cost.Cost) -> bool:
        return measured.high <= min(_USABLE * engine.hop, spare)

    full = _measure(engine, most)
    if not fits(full):
        full = _measure(engine, most)  # once more, in case something else had the machine
    if not fits(full):
        fitting = next((steps for steps in _fewer(most)[1:] if fits(_measure(engine, steps))), None)
        raise _refusal(plan, full, float(engine.hop), fitting)
    lighter = _fewer(most)[1:] if plan.definition.overload == "degrade" else []
    costs = {most: full.median} | {steps: _measure(engine, steps).median for steps in lighter}
    for region in engine.regions:
        region.use(most)
    return Allowance(min(_HEADROOM * full.high, spare), costs)


def _refusal(plan: Plan, measured: cost.Cost, hop: float, fitting: int | None) -> HoplineError:
    keeps_up, wait = measured.high <= _USABLE * hop, float(plan.latency.wait)
    solvers = [name for name, bound in plan.nodes.items() if isinstance(bound.node, Degradable)]
    fixes = []
    if fitting is not None:
        fixes.append(" and ".join(f"the setting {name}.steps={fitting}" for name in solvers))
    if keeps_up:
        needed = math.ceil((wait + _HEADROOM * measured.high) * 1000)
        fixes.append(f"the setting latency={needed}ms")
        budget = milliseconds(plan.definition.budget or 0)
        problem = f"with {milliseconds(wait)} of waiting, that is over the {budget} budget"
    else:
        problem = f"a new one comes every {milliseconds(hop)}"
    fix = (
        f"This would fit:  {'  or  '.join(fixes)}"
        if fixes
        else (
            "Use a lighter model or a faster backend. If its cost is mostly overhead, "
            f"try the setting hop={math.ceil(2 * max(measured.high, hop) * 1000)}ms."
        )
    )
    return HoplineError(
        f"{plan.nodes[measured.heaviest].where}: a hop takes {milliseconds(measured.high)} on this "
        f"machine, most of it in node '{measured.heaviest}', and {problem}.\n{fix}"
    )
