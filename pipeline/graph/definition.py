"""A graph as declared: checked nodes and their edges, before any input is known."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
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


def build_node(cls: type[Node], name: str, params: Mapping[str, Given], where: str) -> Node:
    values = {key: given.value for key, given in params.items()}
    try:
        node = registry.adapter(cls).validate_python(
            values, context={k: g.folder for k, g in params.items()}
        )
    except ValidationError as error:
        # A misspelt name also leaves the right one missing, and is the better thing to report.
        # Of a union's complaints, a validator's own says most.
        ranks = {"unexpected_keyword_argument": 0, "value_error": 1}
        first = min(error.errors(), key=lambda each: ranks.get(each["type"], 2))
        key = str(first["loc"][0]) if first["loc"] else ""
        if first["type"] == "unexpected_keyword_argument":
            problem = f" has no parameter '{key}'.\n{suggest(key, registry.parameters(cls))}"
        elif first["type"] == "missing":
            problem = (
                f" needs '{key}'.\nAdd it: {registry.parameters(cls)[key].get('description', '')}"
            )
        else:
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            shown = repr(first["input"])[:200]
            if re.fullmatch(r"'[+-]?\d+,\d+'", shown) and "comma" not in reason:
                reason = "write a decimal point, not a comma"
            problem = f": {key} is {shown}: {reason}." if key else f": {reason}."
        raise error_at(
            params[key].where if key in params else where, f"node '{name}'{problem}"
        ) from None
    node.name = name
    return node


def error_at(where: str, message: str) -> HoplineError:
    return HoplineError(f"{where}: {message}")
