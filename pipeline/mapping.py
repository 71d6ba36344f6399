"""Files that are mapped into memory for reading, and whether any process still has one mapped.

A mapping outlives its file's name. So such a file may be deleted, or replaced by a rename, at any
time. It must only never be written in place.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# By device and inode, so that a file which has replaced another is mapped afresh.
_mapped: weakref.WeakValueDictionary[tuple[int, int], NDArray[np.uint8]]
_mapped = weakref.WeakValueDictionary()


def map_file(path: Path) -> NDArray[np.uint8]:
    """The file's bytes. They stay mapped for as long as the array or a view of it lives."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        identity = (status.st_dev, status.st_ino)
        content = _mapped.get(identity)
        if content is None or content.size != status.st_size:
            content = _mapped[identity] = _map(file.fileno(), status.st_size)
    return content


def is_in_use(path: Path) -> bool:
    """Whether this process has the file mapped. On Linux, whether any process has."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        return (status.st_dev, status.st_ino) in _mapped or _is_locked(file.fileno())


def load_pages(content: NDArray[np.uint8]) -> None:
    """Reads a byte of each page now, so that no hop has to wait for a page fault."""
    content[:: mmap.PAGESIZE].sum()


if sys.platform == "win32":
    # Windows itself refuses to write or delete a file that is mapped.

    def protect(path: Path) -> None:
        pass

    def _is_locked(descriptor: int) -> bool:
        return False

    def _map(descriptor: int, size: int) -> NDArray[np.uint8]:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)

else:
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _MAP_FAILED = ctypes.c_void_p(-1).value

    def protect(path: Path) -> None:
        """Makes the file read-only, so that a stray copy cannot write over it in place."""
        path.chmod(0o400)

    def _is_locked(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error means that this disk has no such locks
            return isinstance(error, BlockingIOError)
        return False

    def _map(descriptor: int, size: int) -> NDArray[np.uint8]:
        """Before Python 3.13, `mmap.mmap` holds a descriptor for each mapping. A model has hundreds
        of weights, and a process may have as few as 256 descriptors, so this calls the C library.
        """
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, size).atexit = False
        with contextlib.suppress(OSError):  # on a disk without locks, it may be evicted early
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # Linux keeps it for as long as the mapping
        return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
