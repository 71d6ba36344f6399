"""What a node's compiled form depends on, beyond its parameters and Hopline's own source."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from pydantic_core import PydanticSerializationError

from hopline.files import digest, was_edited_since_start
from hopline.graph import registry, user_code
from hopline.graph.named_files import TooManyFiles, files_in
from hopline.graph.node import TensorNode

_MOST_FOLDER_BYTES = 2**30  # to trace a node again is quicker than to read more at every start
# With any of these, which code runs is decided only as it runs. Unpickling imports modules too.
_RUNS_OTHER_CODE = re.compile(
    r"(__import__|exec|eval|sys\.path|torch\.hub|importlib(?!\.metadata)|runpy|pkgutil|site"
    r"|pickle|joblib|dill|hydra|hyperpyyaml|weights_only=False|trust_remote_code=True)(\..*)?"
)


class _Unknowable(Exception):
    """What the node reads cannot be listed without running it."""


def fingerprint_of(node: TensorNode) -> str | None:
    """A text that changes whenever the node's module could, for the compile cache's key.

    For a user's node, it covers their code and the files that its parameters name. It is None if
    we cannot be sure, and the node is then traced at every start.
    """
    lineage = type(node).__mro__
    foreign = [cls for cls in lineage if not _is_ours(cls.__module__.partition(".")[0])]
    # A built-in node's fingerprint does not speak for what a subclass adds.
    if foreign and next(cls for cls in lineage if "fingerprint" in vars(cls)) not in foreign:
        return None
    declared = node.fingerprint()
    if declared is None or _holds_objects(node):
        return None
    if not foreign:
        return declared
    try:
        code = [_code_digest(cls) for cls in foreign]
        files = [(path, digest(path)) for path in files_in(node, _MOST_FOLDER_BYTES)]
    except (_Unknowable, TooManyFiles, OSError):  # the node reports a file that cannot be read
        return None
    return None if None in code else repr([declared, code, files])


def _holds_objects(node: TensorNode) -> bool:
    """The cache's key has only parameters, as text, which says little of an array or a module."""
    if node.holds_attributes:
        return True
    try:
        registry.adapter(type(node)).dump_python(node, mode="json", warnings=False)
    except PydanticSerializationError:
        return True
    return False


def _is_ours(package: str) -> bool:
    return package == "hopline" or package in sys.stdlib_module_names


def _code_digest(cls: type) -> str | None:
    """A digest of the class's file and all that this may import.

    None if the code in memory may differ from those files.
    """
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
    if any(str(path) in imported and was_edited_since_start(path) for path in files):
        return None
    return hashlib.sha256(repr([(path, digest(path)) for path in files]).encode()).hexdigest()


def _with_imports(roots: Sequence[Path], paths: Sequence[str]) -> list[Path]:
    """Imports are read from the source, since those inside `build` have not run yet."""
    files: set[Path] = set()
    seen: set[str] = set()
    waiting = list(roots)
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
    if any(map(_RUNS_OTHER_CODE.fullmatch, _names_used(tree))):
        raise _Unknowable
    for statement in ast.walk(tree):
        if isinstance(statement, ast.ImportFrom) and statement.module:
            yield statement.module.partition(".")[0]
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in statement.names)


def _names_used(tree: ast.AST) -> Iterator[str]:
    """What it imports, calls and looks up in a module, by full name, and its constant keywords."""
    modules = {
        alias.asname or alias.name.partition(".")[0]: alias.name.partition(".")[0]
        for statement in ast.walk(tree)
        if isinstance(statement, ast.Import)
        for alias in statement.names
    }
    for part in ast.walk(tree):
        match part:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(ast.Name(name)):
                yield name
            case ast.Attribute(ast.Name(name), attribute) if name in modules:
                yield f"{modules[name]}.{attribute}"
            case ast.keyword(name, ast.Constant(value)):
                yield f"{name}={value!r}"


def _files_of(name: str, paths: Sequence[str], whole: bool = False) -> list[Path]:
    """The files of a top-level module or package.

    Unless `whole` is set, an installed package is stood for by the file that states its version.
    """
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
