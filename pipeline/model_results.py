"""What a model returns: tensors, in any nesting of tuples, dicts and objects with fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from torch import Tensor
from torch.utils import _pytree as pytree

from hopline.errors import HoplineError, suggest

Output: TypeAlias = int | str | Sequence[int | str]
"""A position, a name, a path such as "hidden_states.2", or a list of those."""


class NoSuchOutput(HoplineError):
    """`output` names something that the model does not return."""


def picked(result: Any, output: Output) -> Any:
    """The part of a model's result that `output` names. A list of names gives a tuple."""
    if not isinstance(output, int | str):
        return tuple(picked(result, each) for each in output)
    path = [str(output)] if str(output) in _members(result) else str(output).split(".")
    for name in path:
        members = _members(result)
        if name in members:
            result = members[name]
        elif name.removeprefix("-").isdecimal() and -len(members) <= int(name) < len(members):
            result = list(members.values())[int(name)]
        else:
            raise NoSuchOutput(f"the model has no output {output!r}.\n{suggest(name, members)}")
    if not any(isinstance(leaf, Tensor) for leaf in flattened(result)[0]):
        raise NoSuchOutput(f"the model's output {output!r} holds no tensor.\nPick another.")
    return result


def _members(result: Any) -> dict[str, Any]:
    """In order, by name. Those of a plain tuple are named by their positions."""
    if isinstance(result, Tensor):
        return {"0": result}
    if isinstance(result, list | tuple):
        names = getattr(result, "_fields", map(str, range(len(result))))
        return dict(zip(names, result, strict=True))
    return {str(name): member for name, member in _fields(result).items()}


def _fields(result: Any) -> dict[Any, Any]:
    if isinstance(result, Mapping):
        return dict(result)
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return dict(getattr(result, "__dict__", {}))


@dataclasses.dataclass
class _Record:
    """Stands for a dataclass, a namespace or a mapping that torch does not know how to open."""

    kind: type
    fields: dict[Any, Any]


def _rebuilt(values: Any, context: tuple[type, list[Any]]) -> Any:
    kind, names = context
    fields = dict(zip(names, values, strict=True))
    if issubclass(kind, MutableMapping | SimpleNamespace):
        return kind(**fields) if issubclass(kind, SimpleNamespace) else kind(fields)  # type: ignore[call-arg]
    # A dataclass's own __init__ may check or compute fields, which are None for side outputs.
    record: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


pytree.register_pytree_node(
    _Record,
    lambda record: (list(record.fields.values()), (record.kind, list(record.fields))),
    _rebuilt,
)


def _opened(leaf: Any) -> Any:
    if isinstance(leaf, MutableMapping | SimpleNamespace) or dataclasses.is_dataclass(type(leaf)):
        return _Record(type(leaf), pytree.tree_map(_opened, _fields(leaf)))
    return leaf


def flattened(result: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """Its leaves, and the layout from which `tree_unflatten` makes objects of the same classes."""
    return pytree.tree_flatten(pytree.tree_map(_opened, result))
