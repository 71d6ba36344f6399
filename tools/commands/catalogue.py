"""`hopline graphs` and `hopline nodes`"""

from __future__ import annotations

import dataclasses
import inspect
import json
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools import console

if TYPE_CHECKING:
    from hopline.graph.node import Node


def _as_typed(value: Any) -> str:
    return json.dumps(value).strip('"')


def graphs() -> None:
    """List the shipped graphs and their parameters."""
    from hopline.graph import reader

    rows = console.table("graph", "does", "parameters")
    for name, path in reader.shipped().items():
        outline = reader.read(path)
        params = (f"{key}={_as_typed(given.value)}" for key, given in outline.params.items())
        rows.add_row(name, outline.description, " ".join(params))
    console.show(rows)


def _default(schema: dict[str, Any]) -> str:
    if "default" not in schema:
        return "required"
    if schema.get("unit") == "s":
        seconds = float(Fraction(schema["default"]))
        return f"{seconds:g}s" if seconds >= 1 else f"{seconds * 1000:g}ms"
    return "" if schema["default"] is None else _as_typed(schema["default"])


def parameter_rows(cls: Any) -> list[tuple[str, str, str]]:
    """The name, default and meaning of each."""
    from hopline.graph import registry

    # pydantic reads the docstrings of a class's own attributes, and not of those it inherits.
    meanings = {
        name: " ".join(schema["description"].split())
        for base in reversed(cls.__mro__)
        if dataclasses.is_dataclass(base)
        for name, schema in registry.parameters(base).items()  # type: ignore[arg-type]
        if "description" in schema
    }
    return [
        (name, _default(schema), meanings.get(name, "") + (" Live." if schema.get("live") else ""))
        for name, schema in registry.parameters(cls).items()
    ]


def _all_node_classes() -> dict[str, type[Node]]:
    """A plug-in that does not load gets a warning, and the others are still listed."""
    from hopline.graph import registry

    classes = {}
    for name in registry.node_types():
        try:
            classes[name] = registry.node_class(name)
        except HoplineError as error:
            console.say(f"warning: {error}")
    return classes


def nodes(
    name: Annotated[str | None, typer.Argument(metavar="[TYPE]", help="One type, in full.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the parameters' JSON Schema.")
    ] = False,
) -> None:
    """List the node types, or one type's parameters."""
    from hopline.graph import registry

    classes = {name: registry.node_class(name)} if name else _all_node_classes()
    if as_json:
        print(
            json.dumps({key: registry.json_schema(cls) for key, cls in classes.items()}, indent=2)
        )
    elif name:
        rows, ports = console.table("parameter", "default", "meaning"), classes[name].input_ports
        for row in parameter_rows(classes[name]):
            rows.add_row(*row)
        reads = "a list of any length" if ports is None else ", ".join(ports) or "none"
        console.show(f"{inspect.getdoc(classes[name])}\n\nInputs: {reads}\n", rows)
    else:
        rows = console.table("type", "does")
        for key, cls in classes.items():
            rows.add_row(key, (inspect.getdoc(cls) or "").partition("\n")[0])
        console.show(rows)
