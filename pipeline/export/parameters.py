"""The live parameters that an export offers, with their ranges."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopline.graph import registry
from hopline.graph.definition import with_parameter
from hopline.graph.node import Node
from hopline.plan.plan import Plan

LARGEST = 1e17  # where a node sets no bound. The driver takes 1e18 for a runaway
_TRIED_VALUES = 33


@dataclass(frozen=True)
class Parameter:
    """A value that one or more of the export's controls follow."""

    name: str | None
    """None for one that stays as it is, because the graph does not offer it."""
    controls: tuple[str, ...]
    """Each place that it is used, as `node.parameter`."""
    initial: float
    lowest: float
    highest: float
    kind: str
    """number, integer or boolean."""
    description: str


def parameters_of(plan: Plan, offered: Sequence[str], controls: Collection[str]) -> list[Parameter]:
    """`offered` are the names that a stream has. `controls` are those that Programs read.

    A solver's `steps` is no control, since each number of steps is another Program. Nor is a
    parameter offered whose values only Python can check.
    """
    found = []
    for name in offered:
        uses = [f"{node}.{parameter}" for node, parameter in plan.definition.aliases.get(name, ())]
        uses = uses or [name]
        if all(control in controls for control in uses):
            parameter = _parameter(plan, name, uses)
            if all(_takes_whole_range(plan, control, parameter) for control in uses):
                found.append(parameter)
    covered = {control for parameter in found for control in parameter.controls}
    return found + [_parameter(plan, None, [x]) for x in controls if x not in covered]


def _takes_whole_range(plan: Plan, control: str, parameter: Parameter) -> bool:
    """The driver checks only the range, so the node must refuse nothing within it.

    A `check_setting` may refuse any value. Validators and lists of choices are tried on a sample.
    """
    node_name, _, field = control.rpartition(".")
    bound = plan.nodes[node_name]
    if type(bound.node).check_setting is not Node.check_setting:
        return False
    spread = np.linspace(parameter.lowest, parameter.highest, _TRIED_VALUES).tolist()
    near = [parameter.initial + step for step in (-1, 1)]
    for value in (x for x in (*spread, *near, 0) if parameter.lowest <= x <= parameter.highest):
        tried = value if parameter.kind == "number" else round(value)
        try:
            with_parameter(bound.node, field, tried, bound.where)
        except Exception:  # a user's validator may raise anything
            return False
    return True


def _parameter(plan: Plan, name: str | None, controls: Sequence[str]) -> Parameter:
    """One that several nodes use may take only the values that suit them all."""
    values, schemas = [], []
    for control in controls:
        node_name, _, field = control.rpartition(".")
        node = plan.nodes[node_name].node
        schema = registry.parameters(type(node))[field]
        values.append(float(getattr(node, field)))
        # An optional parameter lists its number's schema first, and then None's.
        schemas.append(schema.get("anyOf", [{}])[0] | schema)
    lows, highs = zip(*map(_bounds, schemas), strict=True)
    kinds = [schema.get("type") for schema in schemas]
    kind = next((kind for kind in ("boolean", "integer") if kind in kinds), "number")
    description = schemas[-1].get("description", "").partition("\n")[0]
    return Parameter(name, tuple(controls), values[0], max(lows), min(highs), kind, description)


def _bounds(schema: Mapping[str, Any]) -> tuple[float, float]:
    if schema.get("type") == "boolean":
        return 0, 1
    if choices := schema.get("enum"):
        return min(choices), max(choices)

    def just_past(bound: float, direction: int) -> float:
        is_whole = schema.get("type") == "integer"
        return bound + direction if is_whole else math.nextafter(bound, direction * math.inf)

    lowest, highest = schema.get("minimum", -LARGEST), schema.get("maximum", LARGEST)
    if "exclusiveMinimum" in schema:
        lowest = just_past(schema["exclusiveMinimum"], 1)
    if "exclusiveMaximum" in schema:
        highest = just_past(schema["exclusiveMaximum"], -1)
    return max(lowest, -LARGEST), min(highest, LARGEST)
