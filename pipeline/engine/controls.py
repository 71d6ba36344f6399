"""A stream's live parameters, by the names that its graph gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopline.engine.solver_forms import LiveSteps
from hopline.errors import HoplineError, suggest
from hopline.graph import registry
from hopline.graph.definition import with_parameter
from hopline.plan.plan import Plan
from hopline.runtime.ramp import Ramp


class Controls:
    """Checks and sets a stream's live parameters.

    Setting one is a single assignment, so any thread may do it while another steps the stream.
    """

    def __init__(self, plan: Plan, ramps: Mapping[str, Ramp]) -> None:
        self._plan, self._ramps = plan, ramps
        aliases = {
            alias: [f"{node}.{parameter}" for node, parameter in uses]
            for alias, uses in plan.definition.aliases.items()
        }
        live = {alias: uses for alias, uses in aliases.items() if all(use in ramps for use in uses)}
        self._targets = live | {name: [name] for name in ramps}
        covered = {use for uses in live.values() for use in uses}
        self.names = [
            name
            for name in self._targets
            if name not in covered and "/" not in name and self._is_adjustable(name)
        ]
        """Each live parameter once, by the graph's own name for it where it has one."""

    def _solver_steps(self, name: str) -> list[LiveSteps]:
        ramps = (self._ramps[target] for target in self._targets[name])
        return [ramp for ramp in ramps if isinstance(ramp, LiveSteps)]

    def _is_adjustable(self, name: str) -> bool:
        return all(steps.can_move for steps in self._solver_steps(name))

    def schema(self, name: str) -> dict[str, Any]:
        node, _, parameter = self._targets[name][0].rpartition(".")
        schema = registry.parameters(type(self._plan.nodes[node].node))[parameter]
        if solvers := self._solver_steps(name):
            fewest, most = max(x.fewest for x in solvers), min(x.most for x in solvers)
            return schema | {"type": "integer", "minimum": fewest, "maximum": most}
        return schema

    def most_solver_steps(self) -> int:
        """The highest `steps` of any solver. Under overload it may really take fewer."""
        solvers = (ramp for ramp in self._ramps.values() if isinstance(ramp, LiveSteps))
        return int(max((steps.target for steps in solvers), default=0))

    def get(self, name: str) -> float:
        return self._ramps[self._targets[name][0]].target

    def set(self, name: str, value: Any) -> None:
        self.store(self.checked(name, value))

    def checked(self, name: str, value: Any) -> dict[str, Any]:
        """Check a value without setting it. `store` sets what this returns.

        For a number of solver steps that is not compiled yet, this waits until it is.
        """
        if name not in self._targets:
            raise HoplineError(f"'{name}' is not a live parameter.\n{suggest(name, self.names)}")
        checked = {target: self._checked(target, value) for target in self._targets[name]}
        for steps in self._solver_steps(name):
            steps.prepare(checked)
        return checked

    def store(self, checked: Mapping[str, Any]) -> None:
        for target, value in checked.items():
            self._ramps[target].target = value

    def _checked(self, target: str, value: Any) -> Any:
        name, _, parameter = target.rpartition(".")
        bound = self._plan.nodes[name]
        node = with_parameter(bound.node, parameter, value, bound.where)
        with bound.blamed():
            node.check_setting()
        checked = getattr(node, parameter)
        if isinstance(ramp := self._ramps[target], LiveSteps):
            return ramp.checked(checked)
        return checked if isinstance(checked, str) else float(checked)
