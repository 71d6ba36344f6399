"""Writes a graph as YAML that gives the same graph, from whichever folder it is loaded."""

from __future__ import annotations

import inspect
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.graph import document, reader, registry, user_code
from hopline.graph.definition import Definition
from hopline.graph.node import Node
from hopline.graph.outline import Given, NodeOutline, Outline, Parameter, error_at


def to_yaml(definition: Definition) -> str:
    outline = definition.outline
    assert outline is not None
    if definition.entry:
        raise HoplineError(
            "a graph file cannot say that it starts from features.\n"
            "Write the whole graph, and call from_features() after you load it."
        )
    content: dict[str, Any] = {"version": reader.FORMAT_VERSION}
    if outline.description:
        content["description"] = outline.description
    for key, given in outline.options.items():
        is_fraction = isinstance(given.value, Fraction)
        content[key] = _as_seconds(given.value) if is_fraction else given.value
    return document.write(content | _Writer(definition).params_and_nodes(outline))


class _OnlyInMemory(Exception):
    """Holds a value that YAML cannot express."""


class _Writer:
    """Turns outlines into YAML's own types, with every path made absolute."""

    def __init__(self, definition: Definition) -> None:
        # Only the node that takes a value knows that it is a path or a duration, and the value
        # may have been written several includes further out. So we work back from the nodes.
        self._respelt: dict[Given, Any] = {}
        for given, path in definition.includes.items():
            if str(given.value).lower() not in reader.shipped():
                self._respelt[given] = str(path)
        for declared in definition.nodes.values():
            for key, given in declared.params.items():
                value = _standing_alone(declared.node, key, given)
                if _differs(value, given.value):
                    self._respelt[given.origin or given] = value

    def params_and_nodes(self, outline: Outline) -> dict[str, Any]:
        params = {
            name: self._value(given, f"parameter '{name}'", dollar="$")
            for name, given in outline.params.items()
        }
        nodes = {name: self._node(node) for name, node in outline.nodes.items()}
        return {"params": params, "nodes": nodes} if params else {"nodes": nodes}

    def _node(self, node: NodeOutline) -> dict[str, Any]:
        if node.attributes:
            raise error_at(
                node.where,
                f"node '{node.name}' holds '{next(iter(node.attributes))}', which is only in "
                "memory.\nAdd it by its class, with parameters that say how to make the rest.",
            )
        entry: dict[str, Any]
        if isinstance(node.type, Outline):
            entry = {"type": self.params_and_nodes(node.type)}
        else:
            entry = document.OneLine(type=_type_name(node))
        if isinstance(node.sources, list) and len(node.sources) == 1:
            entry["from"] = node.sources[0]
        elif node.sources:
            entry["from"] = node.sources.copy()
        for key, given in node.params.items():
            if key.lower() in reader.NODE_KEYS:
                raise error_at(
                    given.where,
                    f"in a graph file, node '{node.name}' cannot have a parameter '{key}'.\n"
                    "Rename the parameter.",
                )
            entry[key] = self._value(given, f"the {key} of node '{node.name}'", dollar="$$")
        return entry

    def _value(self, given: Given, what: str, dollar: str) -> Any:
        try:
            return _plain(self._respelt.get(given, given.value), given.folder, dollar)
        except _OnlyInMemory as error:
            (value,) = error.args
            fix = "Give numbers, text and paths, or lists and dicts of them with text as keys."
            if hasattr(value, "state_dict"):
                fix = (
                    "Put its class in a file, save its state_dict, and add it as\n"
                    '  build.add("torch", x, module="net.py:Net", weights="net.pt")'
                )
            raise error_at(
                given.where, f"{what}, a {type(value).__name__}, is only in memory.\n{fix}"
            ) from None


def _plain(value: Any, folder: Path, dollar: str) -> Any:
    """In YAML's own types. `dollar` is how a $ at the start of a text is written here."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Parameter):
        return f"${value.name}"
    if isinstance(value, Path):
        return str(folder / value.expanduser())
    if type(value) is str:
        return dollar + value[1:] if value.startswith("$") else value
    if type(value) in (list, tuple):
        return [_plain(item, folder, dollar) for item in value]
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _plain(item, folder, dollar) for key, item in value.items()}
    raise _OnlyInMemory(value)


def _standing_alone(node: Node, key: str, given: Given) -> Any:
    """The value as it must be written to need no folder and no Python type. Most need no change."""
    checked = getattr(node, key)
    if not isinstance(given.value, Fraction):
        return _with_absolute_paths(given.value, checked, given.folder)
    schema = registry.parameters(type(node))[key]
    if any(choice.get("unit") == "s" for choice in (schema, *schema.get("anyOf", ()))):
        return _as_seconds(given.value)
    return str(checked) if isinstance(checked, Fraction) else checked


def _with_absolute_paths(written: Any, checked: Any, folder: Path) -> Any:
    """Compares a value with what the node made of it, to see which of its texts are paths."""
    if isinstance(checked, Path):
        return str(checked.absolute())
    if isinstance(written, str) and isinstance(checked, str):
        was_located = Path(checked) == folder / written
        return checked if was_located else written
    if isinstance(written, dict) and isinstance(checked, dict):
        return {k: _with_absolute_paths(x, checked.get(k), folder) for k, x in written.items()}
    are_lists = type(written) in (list, tuple) and isinstance(checked, list | tuple)
    if are_lists and len(written) == len(checked):
        pairs = zip(written, checked, strict=True)
        return type(written)(_with_absolute_paths(*pair, folder) for pair in pairs)
    return written


def _differs(respelt: Any, written: Any) -> bool:
    """Compares their texts, since an array in memory cannot be compared with ==."""
    return repr(respelt) != repr(written)


def _as_seconds(duration: Fraction) -> str:
    return f"{duration}s"


def _type_name(node: NodeOutline) -> str:
    if isinstance(node.type, str):
        file, _, name = node.type.rpartition(":")
        return f"{node.folder / file}:{name}" if file.endswith(".py") else node.type
    cls = node.type
    assert isinstance(cls, type)
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == "__main__" or not hasattr(module, "__file__") or "<" in cls.__qualname__:
        raise error_at(
            node.where,
            f"the class of node '{node.name}', {cls.__name__}, is only in memory.\n"
            "Move it to the top level of a file of its own, and import it from there.",
        )
    path = Path(inspect.getfile(cls)).absolute()
    # A lone file is named by its path, since another folder's Python would not find its module.
    is_lone_file = "." not in cls.__module__ and path.name != "__init__.py"
    if user_code.folder_of(cls.__module__) or (is_lone_file and not user_code.is_installed(path)):
        return f"{path}:{cls.__qualname__}"
    return f"{cls.__module__}:{cls.__qualname__}"
