"""What a node's compiled form depends on, beyond its parameters and Hopline's own source."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import inspect
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from hopline.graph import user_code
from hopline.graph.node import TensorNode

_STARTED_NS = time.time_ns()


def fingerprint_of(node: TensorNode) -> str | None:
    """None if the node must be traced at every start."""
    lineage = type(node).__mro__
    foreign = [cls for cls in lineage if not _is_ours(cls.__module__.partition(".")[0])]
    if not foreign:
        return node.fingerprint()
    # A built-in node's fingerprint does not speak for what a subclass adds.
    if next(cls for cls in lineage if "fingerprint" in vars(cls)) not in foreign:
        return None
    declared, code = node.fingerprint(), [_code_digest(cls) for cls in foreign]
    if declared is None or None in code:
        return None
    values = [getattr(node, name) for name in node.__dataclass_fields__]
    files = [_digest(value) for value in values if isinstance(value, Path) and value.is_file()]
    return repr([declared, code, files])


def _is_ours(package: str) -> bool:
    return package == "hopline" or package in sys.stdlib_module_names


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _code_digest(cls: type) -> str | None:
    """Of its file and all that this may import. None if the code that runs may not be theirs."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not file or not Path(file).is_file():  # as in a notebook
        return None
    folder = user_code.folder_of(cls.__module__)
    if folder and folder.is_outdated():
        return None
    paths = folder.paths if folder else []
    own_package = [] if folder else _files_of(cls.__module__.partition(".")[0], [], whole=True)
    files = _with_imports([Path(file), *own_package], paths)
    imported = {
        vars(module).get("__file__")
        for module in sys.modules.copy().values()
        if inspect.ismodule(module) and not user_code.folder_of(module.__name__)
    }
    if any(str(path) in imported and path.stat().st_ctime_ns > _STARTED_NS for path in files):
        return None  # it was edited while this program ran, and Python does not import it again
    return hashlib.sha256(repr([(path, _digest(path)) for path in files]).encode()).hexdigest()


def _with_imports(roots: Sequence[Path], paths: Sequence[str]) -> list[Path]:
    """Imports are read from the source, since those inside `build` have not run yet."""
    files, waiting, seen = set[Path](), list(roots), set[str]()
    while waiting:
        path = waiting.pop()
        if path in files:
            continue
        files.add(path)
        if path.suffix == ".py" and (path in roots or not user_code.is_installed(path)):
            for name in set(_imported_names(path)) - seen:
                seen.add(name)
                waiting += _files_of(name, paths)
    return sorted(files)


def _imported_names(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # then it imports nothing, and is not imported
        return
    for statement in ast.walk(tree):
        if isinstance(statement, ast.ImportFrom) and statement.module:
            yield statement.module.partition(".")[0]
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in statement.names)


def _files_of(name: str, paths: Sequence[str], whole: bool = False) -> list[Path]:
    """Of a top-level module or package. An installed one counts by the record of its version."""
    spec = PathFinder.find_spec(name, paths)
    if spec is None and not _is_ours(name):
        with contextlib.suppress(ValueError):  # for a module that no file made
            spec = find_spec(name)
    if spec is None:
        return []
    if not spec.submodule_search_locations:
        return [Path(spec.origin)] if spec.has_location and spec.origin else []
    folders = [*map(Path, spec.submodule_search_locations)]
    if not whole and all(map(user_code.is_installed, folders)):
        records = [each.parent.glob(f"{name}-*.dist-info/METADATA") for each in folders]
        return [*folders[0].glob("__init__.py"), *(path for found in records for path in found)]
    return [path for folder in folders for path in folder.rglob("*.py") if path.is_file()]
