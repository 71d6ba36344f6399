"""The parameters that a client may set: their descriptions, and the check of a file's choices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopline.engine.controls import Controls
from hopline.engine.feed import Feed
from hopline.engine.solver_forms import LiveSteps
from hopline.errors import HoplineError, suggest
from hopline.graph import registry
from hopline.serve import limits

Descriptions = dict[str, dict[str, Any]]
_SHOWN = ("type", "minimum", "maximum", "unit", "description")
_TYPES = {"boolean": (bool,), "integer": (int,), "number": (int, float), "string": (str,)}


def described(controls: Controls) -> Descriptions:
    """Each live parameter, with its value, its type and its range."""
    parameters = {}
    for name in controls.names:
        schema, value = controls.schema(name), controls.get(name)
        kept = {key: schema[key] for key in _SHOWN if key in schema}
        parameters[name] = kept | {"value": bool(value) if kept.get("type") == "boolean" else value}
    return parameters


def fixed_solvers(feed: Feed) -> dict[str, int]:
    """The steps of each solver that already takes its fewest, by the name of their setting.

    A running stream can only lower its steps. To try more, a client asks for them as it connects.
    """
    nodes, fixed = feed.engine.plan.nodes, {}
    for name, ramp in feed.ramps.items():
        if isinstance(ramp, LiveSteps) and not ramp.can_move and ramp.most < limits.SOLVER_STEPS:
            node = nodes[name.rpartition(".")[0]].node
            if "steps" in registry.live_parameters(type(node)):
                fixed[name] = ramp.most
    return fixed


def steps_parameter(fixed: Mapping[str, int]) -> dict[str, Any]:
    """Describes the one number that sets all of these solvers."""
    fewest = max(fixed.values())
    return {
        "type": "integer",
        "minimum": fewest,
        "maximum": limits.SOLVER_STEPS,
        "value": fewest,
        "description": "Solver steps. Each number is compiled when it is first asked for.",
        "in_url": True,
    }


def require_allowed(chosen: Mapping[str, Any], parameters: Descriptions) -> None:
    """These become a graph's settings, so any other name could choose a model or a file."""
    for name, value in chosen.items():
        if name not in parameters:
            name = name[:200]
            raise HoplineError(f"'{name}' is not a live parameter.\n{suggest(name, parameters)}")
        parameter = parameters[name]
        kind = parameter.get("type", "number")
        if type(value) not in _TYPES.get(kind, ()):
            raise HoplineError(f"{name} has the wrong type.\nGive a JSON {kind}.")
        least, most = parameter.get("minimum", value), parameter.get("maximum", value)
        if not least <= value <= most:
            raise HoplineError(f"{name} cannot be {value}.\nGive {least} to {most}.")
