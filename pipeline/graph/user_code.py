"""Runs a user's Python file. As a script would, it imports the files beside it.

Python keeps one module for each name, but two models often each have a `config.py` or a `utils`
folder. So each folder becomes a package with a private name, and the import statements of its
files look there first.
"""

from __future__ import annotations

import builtins
import hashlib
import importlib
import importlib.abc
import importlib.util
import inspect
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_lock = threading.RLock()
_packages: dict[str, Folder] = {}
_aliases: dict[str, ModuleType] = {}
"""Private modules that are also in sys.modules under their plain names, as pickle needs."""
_settled_paths: set[str] = set()
"""What was on sys.path before the user's code last ran."""


def is_installed(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


class Folder:
    """The private package for one folder. It remembers the sources, so that we notice an edit."""

    def __init__(self, package: str, paths: Sequence[str]) -> None:
        self.package = package
        self.paths = list(paths)
        self.sources: dict[Path, bytes] = {}
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._owns: dict[str, bool] = {}
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = self.paths
        sys.modules[package] = importlib.util.module_from_spec(spec)

    def is_outdated(self) -> bool:
        return any(
            not path.is_file() or path.read_bytes() != source
            for path, source in self.sources.items()
        )

    def private_name(self, name: str) -> str | None:
        """None if `import name` means a module from elsewhere."""
        self._adopt_new_paths()
        top = name.partition(".")[0]
        if top not in self._owns:
            self._owns[top] = self._provides(top)
        return f"{self.package}.{name}" if self._owns[top] else None

    def _adopt_new_paths(self) -> None:
        """Research code often reaches its other folders by adding them to sys.path."""
        for path in [path for path in sys.path if path not in _settled_paths]:
            _settled_paths.add(path)
            if not is_installed(path):
                self.paths.insert(0 if path == sys.path[0] else len(self.paths), path)
                self._owns.clear()

    def _provides(self, name: str) -> bool:
        """Whether `import name` in one of this folder's files should get a file of this folder."""
        ours = PathFinder.find_spec(name, self.paths)
        if ours is None:
            return False
        loaded = None if name in _aliases else sys.modules.get(name)
        if loaded and name in sys.stdlib_module_names:
            return False
        loaded_file = getattr(loaded, "__file__", None)
        if ours.origin:  # the program that loads the graph may have imported this very file
            return not loaded_file or Path(loaded_file).resolve() != Path(ours.origin).resolve()
        # A folder without __init__.py gives way to any real package of its name.
        theirs = PathFinder.find_spec(name)
        return not loaded_file and not (theirs and theirs.origin)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Takes the place of `__import__` in this folder's modules."""
        private = None if level else self.private_name(name)
        if private is None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        try:
            module = builtins.__import__(private, globals, locals, fromlist)
        except ModuleNotFoundError as error:
            error.args = (str(error).replace(f"{self.package}.", ""),)
            raise
        if name not in sys.modules:
            _aliases[name] = sys.modules[name] = sys.modules[private]
        return module if fromlist else sys.modules[f"{self.package}.{name.partition('.')[0]}"]


class _SourceLoader(SourceFileLoader):
    """Loads a module of a folder, and gives it that folder's `__import__`."""

    def __init__(self, name: str, path: str, folder: Folder) -> None:
        super().__init__(name, path)
        self._folder = folder

    def get_code(self, fullname: str) -> CodeType:
        """Not from a .pyc file, which misses an edit of the same size within a second."""
        source = self._folder.sources[Path(self.path)] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._folder.builtins
        super().exec_module(module)


class _AliasLoader(importlib.abc.Loader):
    """Serves a private module under its plain name."""

    def __init__(self, private: str) -> None:
        self._private = private

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        _aliases[name] = sys.modules[name] = importlib.import_module(self._private)


class _Finder(importlib.abc.MetaPathFinder):
    """Finds the modules of users' folders, by their private names and by their plain ones."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if folder := folder_of(name):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _SourceLoader(name, spec.origin, folder)
            return spec
        # importlib.import_module and torch.load ask for a neighbour by its plain name.
        caller = _calling_folder()
        private = caller.private_name(name) if caller else None
        if private and (private in sys.modules or importlib.util.find_spec(private)):
            return ModuleSpec(name, _AliasLoader(private))
        return None


_FINDER = _Finder()


def folder_of(module: str) -> Folder | None:
    return _packages.get(module.partition(".")[0])


def _calling_folder() -> Folder | None:
    frame = inspect.currentframe()
    while frame:
        if folder := folder_of(str(frame.f_globals.get("__name__"))):
            return folder
        frame = frame.f_back
    return None


def _current_folder(path: Path) -> Folder:
    """After an edit to any of its modules, a folder is imported afresh, under a new name."""
    prefix = f"hopline_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}_"
    earlier = [folder for name, folder in _packages.items() if name.startswith(prefix)]
    if earlier and not earlier[-1].is_outdated():
        return earlier[-1]
    folder = Folder(f"{prefix}{len(earlier)}", earlier[-1].paths if earlier else [str(path)])
    _packages[folder.package] = folder
    return folder


def run_file(path: Path) -> ModuleType:
    """Imports a file. It runs again only if it, or a neighbour that it imported, has changed."""
    with _lock:
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        while _aliases:  # this folder may have modules of the same names
            sys.modules.pop(_aliases.popitem()[0], None)
        _settled_paths.update(sys.path)
        importlib.invalidate_caches()
        folder = _current_folder(path.parent.resolve())
        path = path.parent.resolve() / path.name
        # Under its own name, it is the same module that a neighbour would import.
        namesake = PathFinder.find_spec(path.stem, folder.paths)
        is_importable = namesake is not None and namesake.origin == str(path)
        name = f"{folder.package}.{path.stem if is_importable else path.name.replace('.', '-')}"
        if name not in sys.modules:
            loader = _SourceLoader(name, str(path), folder)
            spec = importlib.util.spec_from_file_location(name, path, loader=loader)
            assert spec is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
