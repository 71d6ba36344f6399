"""A digest of a Python object and of all that it can reach: attributes, closures, globals and code.

It is the same in another process that has built the same object.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket

_PLAIN = {type(None), bool, int, float, complex, str, bytes, type(...), torch.dtype, torch.device}
_OPAQUE = (torch.ScriptModule, torch.ScriptObject, torch.ScriptFunction)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Python's own notes on a class or a module, which do not change what it computes.
_BOOKKEEPING = {
    *("__annotations__", "__builtins__", "__dataclass_fields__", "__dataclass_params__", "__doc__"),
    *("__loader__", "__orig_bases__", "__parameters__", "__slotnames__", "__spec__"),
    *("__warningregistry__", "_abc_impl"),
}


class Unknowable(Exception):
    """Something cannot be looked into, such as an open file or compiled code with a state."""


def digest_of(*items: Any) -> str:
    digest = _Digest()
    try:
        digest.add(*items)
    except Exception as error:  # the objects are the user's, and may refuse in any way
        raise Unknowable from error
    return digest.hexdigest()


class _Digest:
    """Libraries are stood for by their versions. The user's own code is read in full.

    That code is taken from memory, so it is what really runs, whatever its file holds by now.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256(_installed_packages().encode())
        # These hold each object too, so that no other can get its id or its address.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._storages: dict[int, tuple[str, Any]] = {}

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, *items: Any) -> None:
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                self._hash.update(f"{item!r},".encode(errors="surrogatepass"))
            elif kind in (tuple, list):
                self._hash.update(f"{kind.__name__} {len(item)},".encode())
                self.add(*item)
            elif id(item) in self._seen:
                self.add(f"as number {self._seen[id(item)][0]}")
            else:
                self._seen[id(item)] = len(self._seen), item
                self.add(self._parts(item))

    def _parts(self, item: Any) -> Any:
        match item:
            case type():
                return _class_parts(item)
            case types.ModuleType():
                return _library(item.__name__) or _own_attributes(item)
            case types.FunctionType():
                return _function_parts(item)
            case types.CodeType():
                return item.co_code, item.co_consts, item.co_names, item.co_varnames
            case types.MethodType():
                return item.__func__, item.__self__
            case types.BuiltinFunctionType():
                return item.__module__, item.__qualname__, item.__self__
            case property():
                return item.fget, item.fset
            case functools.cached_property():
                return item.func
            case staticmethod() | classmethod():
                return type(item), item.__func__
            case weakref.ref():
                return item()
            case Tensor():
                return type(item), self._tensor_parts(item), vars(item)
            case np.ndarray() if not item.dtype.hasobject:
                return item.dtype.str, item.shape, hashlib.sha256(item.tobytes()).digest()
            case nn.Module():  # its own way to be pickled may leave attributes out, or refuse
                return type(item), vars(item)
        return _other_parts(item)

    def _tensor_parts(self, tensor: Tensor) -> tuple[Any, ...]:
        if tensor.is_meta:
            return tuple(tensor.shape), tensor.dtype
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse or tensor.is_quantized:
            raise Unknowable
        # Views of one weight are many, so each block of memory is read once.
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            digest = hashlib.sha256(content.cpu().numpy().data).hexdigest()
            self._storages[storage.data_ptr()] = digest, storage
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        signs = tensor.is_conj(), tensor.is_neg()
        return self._storages[storage.data_ptr()][0], place, tensor.dtype, signs


def _other_parts(item: Any) -> Any:
    if type(item) in (dict, types.MappingProxyType):
        return [(key, x) for key, x in item.items() if not _is_remembered_hash(key, x)]
    if isinstance(item, set | frozenset):  # whose order differs from process to process
        return type(item), sorted(item, key=repr)
    if isinstance(item, OpOverload | OpOverloadPacket):
        return str(item)
    if isinstance(item, _DESCRIPTORS):
        return item.__name__
    if isinstance(item, _OPAQUE):
        raise Unknowable
    reduced = item.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a global, such as a function behind `lru_cache`
        return type(item), reduced, getattr(item, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_remembered_hash(name: Any, value: Any) -> bool:
    """Objects keep their own `hash()` to notice changes, and that differs in every process."""
    is_named_so = isinstance(name, str) and name.startswith("_") and name.endswith("hash")
    return is_named_so and type(value) is int


def _own_attributes(holder: Any) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in vars(holder).items() if name not in _BOOKKEEPING]


def _class_parts(cls: type) -> tuple[Any, ...]:
    if not (library := _library(cls.__module__)):
        return cls.__qualname__, cls.__bases__, _own_attributes(cls)
    patched = [
        (name, method)
        for name, method in vars(cls).items()
        if type(method) is types.FunctionType and not _library(method.__globals__.get("__name__"))
    ]
    return library, cls.__qualname__, cls.__bases__, patched


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    """Even a library's function may hold the user's own in its closure, as a decorator does."""
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    own = function.__code__, function.__defaults__, function.__kwdefaults__, cells
    scope = function.__globals__
    if library := _library(scope.get("__name__")):
        return library, *own
    names = list(dict.fromkeys(_names_in(function.__code__)))
    used = [(name, scope[name]) for name in names if name in scope]
    # An import inside the function makes no global, and may be of a neighbour of its file.
    packages = ("", f"{scope.get('__package__')}.", f"{str(scope.get('__name__')).split('.')[0]}.")
    imported = [sys.modules.get(package + name) for name in names for package in packages]
    is_own = [x for x in imported if isinstance(x, types.ModuleType) and not _library(x.__name__)]
    return *own, vars(function), used, is_own


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _library(module_name: str | None) -> tuple[Any, ...] | None:
    """What stands for a module of Python, Hopline or an installed package. None for any other."""
    package = str(module_name).partition(".")[0]
    file = getattr(sys.modules.get(str(module_name)), "__dict__", {}).get("__file__")
    if package in ("hopline", "torch") or (package in sys.stdlib_module_names and not file):
        return (module_name,)
    if not file or not _is_installed(file):
        return None
    return module_name, str(getattr(sys.modules.get(package), "__version__", ""))


@functools.cache
def _is_installed(file: str) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return in_packages or Path(file).is_relative_to(sysconfig.get_path("stdlib"))


@functools.cache
def _installed_packages() -> str:
    """Their names and versions, since a library may call any other."""
    folders = (folder for folder in sys.path if _is_installed(folder) and Path(folder).is_dir())
    names = (path.name for folder in folders for path in Path(folder).iterdir())
    return repr(sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))))
