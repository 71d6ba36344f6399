"""Finds the class of a node type: a built-in one, a plug-in's, or one in a user's file."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from hopline.errors import HoplineError, suggest
from hopline.graph.node import Node
from hopline.graph.user_code import run_file


def _built_in() -> dict[str, str]:
    """The nodes are a higher layer, so we know them as we know plug-ins: only by name."""
    types: dict[str, str] = pkgutil.resolve_name("hopline.nodes:TYPES")
    return types


@functools.cache
def _plug_ins() -> dict[str, str]:
    """The installed plug-ins' types. One that has the name of a built-in type is left out."""
    found = entry_points(group="hopline.nodes")
    return {x.name: f"{x.module}:{x.attr}" for x in found if x.name not in _built_in()}


def node_types() -> list[str]:
    return sorted([*_built_in(), *_plug_ins()])


def type_name(cls: type[Node]) -> str | None:
    """The name that the class is registered under, if any."""
    names = {reference: name for name, reference in (_plug_ins() | _built_in()).items()}
    return names.get(f"{cls.__module__}:{cls.__qualname__}")


def node_class(name: str, folder: Path = Path()) -> type[Node]:
    """`name` is a registered type, or `file.py:Class`."""
    if ":" in name:
        found = load_object(name, folder)
    elif reference := _built_in().get(name.lower()) or _plug_ins().get(name.lower()):
        try:
            found = pkgutil.resolve_name(reference)
        except Exception as error:  # a plug-in may be broken, or a library that it needs missing
            raise HoplineError(
                f"the node type '{name}' ({reference}) failed to load: {error}\n"
                "Reinstall the package that it comes from."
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
"""Gives pydantic's validator for a node class."""


class _AnyObjectSchema(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        """A parameter may take a Python object, such as an array, which JSON cannot describe."""
        return {}


def json_schema(cls: type[Node]) -> dict[str, Any]:
    return adapter(cls).json_schema(schema_generator=_AnyObjectSchema)


_cached_schema: Callable[..., dict[str, Any]] = functools.cache(json_schema)


def parameters(cls: type[Node]) -> dict[str, dict[str, Any]]:
    """The JSON Schema of each parameter."""
    return _cached_schema(cls).get("properties", {})  # type: ignore[no-any-return]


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
