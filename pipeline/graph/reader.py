"""Finds graph files, and reads them into outlines. Only the file's own form is checked here."""

from __future__ import annotations

import functools
import importlib.resources
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError, suggest
from hopline.graph import document, other_words
from hopline.graph.document import Entries
from hopline.graph.outline import INCLUDE, OPTIONS, Given, NodeOutline, Outline, Parameter, error_at

FORMAT_VERSION = 1
MOST_INCLUDE_DEPTH = 16
NODE_KEYS = ("type", "from")
"""Every other key of a node is one of its parameters."""
_INNER_GRAPH_KEYS = ("description", "params", "nodes")
_FILE_KEYS = ("version", "extends", *OPTIONS, *_INNER_GRAPH_KEYS)


@functools.cache
def shipped() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("hopline.graphs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find(graph: str | Path, folder: Path = Path()) -> Path:
    """A shipped name wins over a file without a suffix, so a name means the same everywhere."""
    if isinstance(graph, str) and graph.lower() in shipped():
        return shipped()[graph.lower()]
    path = folder / graph
    if not path.exists() and not path.suffix:
        meant = meant_by(str(graph))
        fix = f"Did you mean '{meant}'?" if meant else suggest(str(graph), shipped())
        raise HoplineError(f"there is no graph '{graph}'.\n{fix}")
    return path


def meant_by(word: str) -> str | None:
    """The shipped graph that a word names, misspells, or is another word for."""
    if Path(word).suffix:
        return None
    return other_words.name_meant_by(word, shipped(), other_words.FOR_GRAPHS)


def read(path: Path, depth: int = 0) -> Outline:
    """`depth` counts the files that extend this one."""
    expected = "a graph.\nStart with `version: 1` and `nodes:`"
    content = _lower_case(_mapping(document.read(path), f"{path}:1", expected), _FILE_KEYS)
    _require_version(content)
    outline = _without_nodes(content, path, _FILE_KEYS)
    if "extends" not in content:
        return replace(outline, nodes=_nodes(content, path))
    base = _base(content, path, depth)
    return replace(
        base.with_settings(outline.params),
        path=path,
        description=outline.description or base.description,
        options=base.options | outline.options,
        settings={},  # they are this file's defaults now
    )


def _base(content: Entries, path: Path, depth: int) -> Outline:
    where = content.place("extends")
    if "nodes" in content:
        raise error_at(
            content.place("nodes"),
            "a graph that extends another has no nodes of its own.\n"
            "To add nodes, include the other instead, with {type: graph, path: ...}.",
        )
    if depth >= MOST_INCLUDE_DEPTH:
        raise error_at(
            where,
            f"`extends` nests over {MOST_INCLUDE_DEPTH} deep, or goes in a circle.\n"
            "Name a graph that has nodes.",
        )
    try:
        return read(find(str(content["extends"]), path.parent), depth + 1)
    except HoplineError as error:
        if str(error).startswith(where):  # a file that extends itself is named only once
            raise
        raise error_at(where, str(error)) from None


def _require_version(content: Entries) -> None:
    version, where = content.get("version"), content.place("version")
    if version in (FORMAT_VERSION, str(FORMAT_VERSION)):
        return
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise error_at(where, f"the graph has version {version}.\nUpgrade Hopline.")
    problem = "has no version" if version is None else f"has version {version}"
    raise error_at(where, f"the graph {problem}.\nStart the file with `version: {FORMAT_VERSION}`.")


def _without_nodes(content: Entries, path: Path, keys: Collection[str]) -> Outline:
    for key in content:
        if key not in keys:
            is_wiring = key.lower() in other_words.FOR_CONNECTIONS
            fix = other_words.HOW_NODES_CONNECT if is_wiring else suggest(key, keys)
            raise error_at(content.place(key), f"a graph has no key '{key}'.\n{fix}")
    params = _mapping(
        content.get("params") or Entries(), content.place("params"), "names with their defaults"
    )
    folder = path.parent.absolute()
    outline = Outline(path, content.place("nodes"))
    outline.description = str(content.get("description") or "")
    for key in OPTIONS:
        if key in content:
            outline.options[key] = Given(content[key], content.place(key), folder)
    for name, value in params.items():
        outline.params[name] = Given(value, params.place(name), folder)
    return outline


def _nodes(content: Entries, path: Path) -> dict[str, NodeOutline]:
    expected = (
        "`nodes:`, with a node on each line under it.\nWrite each as `input: {type: audio_in}`"
    )
    nodes = _mapping(content.get("nodes"), content.place("nodes"), expected)
    return {name: _node(name, entry, nodes.place(name), path) for name, entry in nodes.items()}


def _node(name: str, entry: Any, where: str, path: Path) -> NodeOutline:
    expected = f"{name}: {{type: {entry if isinstance(entry, str) else '...'}}}"
    entry = _lower_case(_mapping(entry, where, expected), NODE_KEYS)
    node_type = entry.get("type")
    if isinstance(node_type, Entries):  # a graph that is written out in place
        inner = _lower_case(node_type, _INNER_GRAPH_KEYS)
        outline = _without_nodes(inner, path, _INNER_GRAPH_KEYS)
        node_type = replace(outline, nodes=_nodes(inner, path))
    elif not isinstance(node_type, str):
        raise error_at(where, f"node '{name}' has no type.\n{_how_to_add_a_type(entry)}")
    folder = path.parent.absolute()
    params = {
        key: Given(_with_parameters(value), entry.place(key), folder)
        for key, value in entry.items()
        if key not in NODE_KEYS
    }
    places = {key: entry.place(key) for key in NODE_KEYS}
    return NodeOutline(name, node_type, params, _sources(entry.get("from")), where, folder, places)


def _how_to_add_a_type(entry: Entries) -> str:
    if any(key.lower().startswith("type:") for key in entry):
        return "Put a space after the colon of `type:`."
    if isinstance(graph := entry.get(INCLUDE), str):
        return f"Write {{type: graph, path: {graph}}}."
    return "Add one that `hopline nodes` lists, as in {type: gain}."


def _sources(written: Any) -> list[str] | dict[str, str] | None:
    if written is None:
        return None
    if isinstance(written, dict):
        return {port: str(source) for port, source in written.items()}
    if isinstance(written, list):
        return [str(source) for source in written]
    return [str(written)]


def _with_parameters(value: Any) -> Any:
    """Reads `$name` as a graph parameter, at any depth. Text that starts with $ is written $$."""
    if isinstance(value, list):
        return [_with_parameters(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_parameters(item) for key, item in value.items()}
    if isinstance(value, str) and value.startswith("$"):
        return value[1:] if value.startswith("$$") else Parameter(value[1:])
    return value


def _mapping(value: Any, where: str, expected: str) -> Entries:
    if not isinstance(value, Entries):
        raise error_at(where, f"expected {expected}.")
    return value


def _lower_case(entries: Entries, known: Collection[str]) -> Entries:
    """Accepts the `known` keys in any letter case, as in `Nodes:`."""
    respelt = Entries(entries.where)
    for key, value in entries.items():
        name = key.lower() if key.lower() in known else key
        if name in respelt:
            raise error_at(entries.place(key), f"'{name}' is set twice.\nRemove one.")
        respelt[name] = value
        respelt.places[name] = entries.place(key)
    return respelt
