"""The files that a node's parameters name. Results that are kept must change when these do."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

_MOST_FOLDER_ENTRIES = 10_000


class TooManyFiles(Exception):
    """A parameter names a folder that is too large to read at every start."""


def files_in(value: object, most_folder_bytes: float = math.inf) -> list[Path]:
    """Looks at any depth of a parameter's value. A folder stands for all the files under it.

    Text counts if it names a file. It counts as a folder only if it is an absolute path, since a
    word such as `models` is too often the name of a folder by chance.
    """
    if isinstance(value, Path | str):
        # Unlike Path's methods, these do not raise on text that is too long for a name.
        is_file, is_folder = os.path.isfile(value), os.path.isdir(value)  # noqa: PTH112, PTH113
        if is_folder and (isinstance(value, Path) or Path(value).is_absolute()):
            return _files_under(Path(value), most_folder_bytes)
        return [Path(value)] if is_file else []
    return [path for part in _parts_of(value) for path in files_in(part, most_folder_bytes)]


def _parts_of(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple | BaseModel):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return []


def _files_under(folder: Path, most_bytes: float) -> list[Path]:
    entries: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        entries += [Path(parent, name) for name in (*folders, *names)]
        if len(entries) > _MOST_FOLDER_ENTRIES:
            raise TooManyFiles(folder)
    files = sorted(path for path in entries if path.is_file())
    if sum(path.stat().st_size for path in files) > most_bytes:
        raise TooManyFiles(folder)
    return files
