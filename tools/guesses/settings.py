"""Guesses at the flags, and at the settings of a graph."""

from __future__ import annotations

import re

from hopline.api.graph import Graph
from hopline.graph import registry
from hopline.graph.outline import OPTIONS
from hopline.tools.guesses.line import (
    BACKENDS,
    OTHER_FLAGS,
    Line,
    NoGuess,
    Option,
    close_to,
    flag_close_to,
)

_SHORTEST_ABBREVIATION = 3


def corrected_option(flag: str, value: str | None, line: Line, graph: Graph | None) -> Option:
    if flag == "--set" and graph and value:
        key, _, given = value.partition("=" if "=" in value else " ")
        return as_setting(key, given, graph) or (flag, value)
    if flag in line.takes_value:
        return flag, value
    if OTHER_FLAGS.get(flag) in line.takes_value:
        return OTHER_FLAGS[flag], value
    bare = flag.lstrip("-")
    device = value if bare == "device" else bare
    if "--backend" in line.takes_value and device in BACKENDS:
        return "--backend", BACKENDS[device]
    given = "true" if value is None else value
    if graph and (setting := as_setting(bare.replace("-", "_"), given, graph)):
        return setting
    if meant := flag_close_to(flag, line.takes_value):
        return meant, value
    raise NoGuess


def as_setting(key: str, value: str, graph: Graph) -> Option | None:
    if not value or not (name := _parameter(key, graph)):
        return None
    if name == "strength" and (percent := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", value)):
        value = f"{float(percent[1]) / 100:g}"
    return "--set", f"{name}={value}"


def _parameter(key: str, graph: Graph) -> str | None:
    """A parameter of the graph, or else of the one node that has it."""
    outline = graph.definition.outline
    own = [*(outline.params if outline else ()), *OPTIONS]
    if key in own or "." in key:
        return key
    owners = [
        name
        for name, declared in graph.definition.nodes.items()
        if key in registry.parameters(type(declared.node))
    ]
    if len(owners) == 1:
        return f"{owners[0]}.{key}"
    longer = [name for name in own if name.startswith(key) and len(key) >= _SHORTEST_ABBREVIATION]
    return longer[0] if len(longer) == 1 else close_to(key, own)
