"""Reading a small file, and the one way to write any file: whole, synced, and by a rename.

For bytes, call `write_atomically`. For a file that grows, write into the path that `create_draft`
returns, and then `publish` it.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import secrets
import shutil
import stat
import sys
import time
from pathlib import Path

from hopline.errors import HoplineError

_ACCESS_LIST = "system.posix_acl_access"
STARTED_NS = time.time_ns()
"""When Hopline was imported."""


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise HoplineError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from None
    if len(content) > most_bytes:
        raise HoplineError(f"{path} is over {most_bytes >> 20} MiB: too large.\nCheck the path.")
    return content


def read_text(path: Path, most_bytes: int, errors: str = "strict") -> str:
    """Reads UTF-8, UTF-16 or UTF-32, which JSON's rule tells apart by their first bytes."""
    raw = read_bytes(path, most_bytes)
    try:
        return raw.decode(json.detect_encoding(raw), errors)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise HoplineError(f"{path}:{line}: this is not UTF-8 text.\nSave it as UTF-8.") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HoplineError(
            f"cannot make the folder {path}: {error.strerror}.\nChoose another place."
        ) from None


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    draft = create_draft(path)
    try:
        draft.write_bytes(content)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def create_draft(path: Path, name: str | None = None) -> Path:
    """Creates the empty file that is to become `path`, beside it. Without a `name`, it is hidden.

    The file that it will replace may be private, so until then only its owner can read it.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "It is not a plain file", str(path))
    draft = path.with_name(name or f".{path.name[:56]}.{secrets.token_hex(4)}.part")
    draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    return draft


def publish(draft: Path, path: Path) -> None:
    """Renames `draft` to `path`. After a power cut, `path` is the old file or the whole new one.

    A replaced file keeps its permissions, and a link keeps pointing where it did.
    """
    path = Path(os.path.realpath(path))
    with draft.open("r+b") as file:
        if path.exists():
            _copy_permissions(path, draft)
        os.fsync(file.fileno())
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _publish_from_another_disk(draft, path)
    _sync_folder(path.parent)


def _publish_from_another_disk(draft: Path, path: Path) -> None:
    copy = create_draft(path)
    try:
        shutil.copyfile(draft, copy)
        publish(copy, path)
    finally:
        copy.unlink(missing_ok=True)
    draft.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode) & 0o777
    if sys.platform != "win32":
        # Only root may give a file away, and only a group's members may give it to that group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
        if new.stat().st_gid != status.st_gid:
            mode &= ~stat.S_IRWXG  # these rights were not meant for the group that it has now
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # most files have no access list
            os.removexattr(new, _ACCESS_LIST)
        with contextlib.suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    if stat.S_IMODE(new.stat().st_mode) != mode:  # a memory card has one mode, and refuses chmod
        new.chmod(mode)


def _sync_folder(folder: Path) -> None:
    """Makes a rename last. Windows and some network disks cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def was_edited_since_start(path: Path) -> bool:
    """Python does not import a file again, so this process may then be running its older text."""
    return path.stat().st_ctime_ns > STARTED_NS
