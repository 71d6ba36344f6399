"""The weight store: large arrays as files in the compile cache, named by a digest of their bytes.

A cached Program holds only those names. Its weights are mapped into memory, so Programs for
different hops, and different processes, share one copy on disk and one in memory.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hopline import cache, files, mapping
from hopline.program.value import Array, DType, Shape

T = TypeVar("T")
_LEAST_BYTES = 2**14  # a smaller array is not worth a file of its own


class _Missing(Exception):
    """An array's file was evicted, or is damaged."""


def cached(key: str, build: Callable[[], T]) -> tuple[T, str]:
    """What `build` gave for this key before, or gives now, with its large arrays in the store.

    Also returns a digest of it, which covers those arrays. They are read-only.
    """
    if (entry := cache.read(key)) is not None:
        with contextlib.suppress(_Missing):
            return _Unpickler(entry, {}).load(), hashlib.sha256(entry).hexdigest()
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(build())
    entry = pickled.getvalue()
    cache.write(key, entry)
    return _Unpickler(entry, pickler.stored).load(), hashlib.sha256(entry).hexdigest()


def shared(content: Array) -> Array:
    """The same bytes, from the store. Every process that has made them then maps one file."""
    if not _belongs_in_store(content):
        return content
    _, stored = _put(content)
    cache.evict_if_grown()
    return stored


def _belongs_in_store(item: object) -> bool:
    return type(item) is np.ndarray and item.nbytes >= _LEAST_BYTES and not item.dtype.hasobject


def _put(array: Array) -> tuple[str, Array]:
    """Its digest and its bytes, which stay in memory if the cache cannot take them."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    digest = hashlib.sha256(content.data).hexdigest()
    with contextlib.suppress(_Missing):
        return digest, _get(digest)
    # Processes that write at once write the same bytes, so it does not matter whose file stays.
    if (path := cache.array_path(digest)) and cache.write_file(path, content.data):
        with contextlib.suppress(OSError):
            mapping.protect(path)
        with contextlib.suppress(OSError):  # another process may have evicted it already
            return digest, mapping.map_file(path)
    return digest, content.copy()  # since the array may be a model's own, which can change


def _get(digest: str) -> Array:
    path = cache.array_path(digest)
    with contextlib.suppress(OSError):
        if path and files.digest(path) == digest:
            cache.mark_used(path)
            return mapping.map_file(path)
    raise _Missing


class _Pickler(pickle.Pickler):
    """Puts each large array into the store, and pickles only a reference to it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.stored: dict[str, Array] = {}
        """By digest. While they are held here they stay mapped, and so cannot be evicted."""

    def persistent_id(self, item: Any) -> tuple[str, Shape, DType, bool] | None:
        if not _belongs_in_store(item):
            return None
        # A linear layer's weights are read transposed, and to copy them so would be slow.
        is_turned = item.ndim > 1 and item.flags.f_contiguous and not item.flags.c_contiguous
        digest, content = _put(item.T if is_turned else item)
        self.stored[digest] = content
        return digest, item.shape, item.dtype, is_turned


class _Unpickler(pickle.Unpickler):
    """Maps each array that an entry refers to. Raises `_Missing` if one is gone."""

    def __init__(self, entry: bytes, stored: dict[str, Array]) -> None:
        super().__init__(io.BytesIO(entry))
        self._stored = stored

    def persistent_load(self, reference: tuple[str, Shape, DType, bool]) -> Array:
        digest, shape, dtype, is_turned = reference
        if digest not in self._stored:
            self._stored[digest] = _get(digest)
        return self._stored[digest].view(dtype).reshape(shape, order="F" if is_turned else "C")
