"""Finds node types, ours and plug-ins' alike, through the `hopline.nodes` entry points."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hopline.errors import HoplineError, suggest
from hopline.graph.node import Node
from hopline.graph.user_code import run_file


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    found = sorted(
        entry_points(group="hopline.nodes"), key=lambda e: e.module.startswith("hopline.")
    )
    return {entry.name: entry for entry in found}  # ours come last, so no plug-in replaces them


def node_types() -> list[str]:
    return sorted(_entry_points())


def node_class(name: str, folder: Path = Path()) -> type[Node]:
    """`name` is a registered type, or `file.py:Class`."""
    if ":" in name:
        found = load_object(name, folder)
    elif entry := _entry_points().get(name.lower()):
        try:
            found = entry.load()
        except Exception as error:
            raise HoplineError(
                f"the plug-in for '{name}' ({entry.value}) failed to load: {error}\nReinstall it."
            ) from error
    else:
        raise HoplineError(
            f"there is no node type '{name}'.\n{suggest(name, [*node_types(), 'graph'])}"
        )
    if not (isinstance(found, type) and issubclass(found, Node)):
        raise HoplineError(
            f"'{name}' is not a node.\nSubclass hopline.TensorNode or hopline.HostNode, "
            f"or use a model as {{type: torch, module: {name}}}."
        )
    return found


adapter: Callable[..., TypeAdapter[Node]] = functools.cache(TypeAdapter)


_schema: Callable[..., dict[str, Any]] = functools.cache(lambda cls: adapter(cls).json_schema())


def parameters(cls: type[Node]) -> dict[str, dict[str, Any]]:
    """The JSON Schema of each parameter."""
    return _schema(cls).get("properties", {})  # type: ignore[no-any-return]


def live_parameters(cls: type[Node]) -> tuple[str, ...]:
    return tuple(name for name, schema in parameters(cls).items() if schema.get("live"))


def load_object(reference: str, folder: Path = Path()) -> Any:
    """Runs the user's Python. `reference` is `file.py:name` or `package.module:name`."""
    where, _, name = reference.rpartition(":")
    if not where or not name.replace(".", "_").isidentifier():
        raise HoplineError(f"cannot read '{reference}'.\nWrite net.py:Net or package.module:Net.")
    path = (folder / where).absolute()
    if where.endswith(".py") and not path.is_file():
        raise HoplineError(f"{path} does not exist.\nPaths are relative to the graph's file.")
    try:
        found = run_file(path) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise HoplineError(f"importing {where} failed: {type(error).__name__}: {error}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise HoplineError(f"{where} has no '{part}'.\n{suggest(part, public)}")
        found = getattr(found, part)
    return found
