"""A graph as declared: checked nodes and their edges, before any input is known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from hopline.errors import HoplineError, suggest
from hopline.graph import registry
from hopline.graph.node import Node


class Edge(NamedTuple):
    node: str
    port: str = ""  # its first output, unless named

    def __str__(self) -> str:
        return f"{self.node}.{self.port}" if self.port else self.node


class Given(NamedTuple):
    """A parameter's value, and where it came from."""

    value: Any
    where: str
    folder: Path
    aliases: tuple[str, ...] = ()  # the graph parameters that it is set through


@dataclass
class Declared:
    name: str
    type: str
    node: Node
    where: str
    sources: dict[str, Edge]
    references: dict[str, Edge]


@dataclass
class Definition:
    path: Path
    description: str = ""
    budget: Fraction | None = None
    budget_where: str = ""
    hop: Fraction | None = None
    overload: str = "degrade"
    nodes: dict[str, Declared] = field(default_factory=dict)
    aliases: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # node, parameter
    exports: dict[str, dict[str, Edge]] = field(default_factory=dict)  # of included graphs
    entry: str | None = None  # the node at which features come in, in place of audio

    def reached_from(self, source: str) -> Definition:
        """The part that one input feeds, which must need no other."""
        names, grown = {source}, True
        while grown:
            fed = {
                n for n, d in self.nodes.items() if any(e.node in names for e in d.sources.values())
            }
            names, grown = names | fed, not fed <= names
        nodes = {name: each for name, each in self.nodes.items() if name in names}
        for each in nodes.values():
            if any(e.node not in names for e in (each.sources | each.references).values()):
                raise error_at(
                    each.where,
                    f"node '{each.name}' joins two inputs, which run apart in a live run.\n"
                    "Run this graph on files.",
                )
        aliases = {a: [use for use in uses if use[0] in names] for a, uses in self.aliases.items()}
        return replace(self, nodes=nodes, aliases={a: uses for a, uses in aliases.items() if uses})


def build_node(cls: type[Node], name: str, params: Mapping[str, Given], where: str) -> Node:
    values = {key: given.value for key, given in params.items()}
    try:
        node = registry.adapter(cls).validate_python(
            values, context={k: g.folder for k, g in params.items()}
        )
    except ValidationError as error:
        # A misspelt name also leaves the right one missing, and is the better thing to report.
        first = min(error.errors(), key=lambda each: each["type"] != "unexpected_keyword_argument")
        key = str(first["loc"][0]) if first["loc"] else ""
        if first["type"] == "unexpected_keyword_argument":
            problem = f" has no parameter '{key}'.\n{suggest(key, registry.parameters(cls))}"
        elif first["type"] == "missing":
            problem = (
                f" needs '{key}'.\nAdd it: {registry.parameters(cls)[key].get('description', '')}"
            )
        else:
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            problem = f": {key} is {first['input']!r}: {reason}." if key else f": {reason}."
        raise error_at(
            params[key].where if key in params else where, f"node '{name}'{problem}"
        ) from None
    node.name = name
    return node


def error_at(where: str, message: str) -> HoplineError:
    return HoplineError(f"{where}: {message}")
