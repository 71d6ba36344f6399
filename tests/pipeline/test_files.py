import os
import stat
import struct
import sys
import tempfile
from pathlib import Path

import pytest

from hopline.files import create_draft, publish, write_atomically


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_file_keeps_its_permissions_and_its_draft_is_private(tmp_path, mode):
    (path := tmp_path / "take.wav").write_bytes(b"old")
    path.chmod(mode)
    draft = create_draft(path)
    draft.write_bytes(b"new")
    assert (mode_of(draft), path.read_bytes()) == (0o600, b"old")
    publish(draft, path)
    assert (mode_of(path), path.read_bytes(), [*tmp_path.iterdir()]) == (mode, b"new", [path])


def test_a_new_file_gets_the_usual_permissions(tmp_path):
    (usual := tmp_path / "usual").touch()
    write_atomically(tmp_path / "new", b"new")
    assert mode_of(tmp_path / "new") == mode_of(usual)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux")
def test_a_replaced_file_keeps_its_owner_group_and_access_list(tmp_path):
    (path := tmp_path / "take.wav").write_bytes(b"old")
    os.chown(path, 1234, 5678)
    # As Linux stores it: the owner, user 99, the group, the mask and the others.
    entries = [(1, 6, -1), (2, 4, 99), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", access)
    except OSError:
        pytest.skip("this file system has no access lists")
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
    assert os.getxattr(path, "system.posix_acl_access") == access


def test_the_content_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "model.checkpoint", []

    def note(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", note)
    write_atomically(path, b"new")
    assert synced == [(False, False), (True, True)]


def test_a_link_keeps_pointing_at_its_file_on_another_disk(tmp_path):
    if not Path("/dev/shm").is_dir():
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (real := Path(elsewhere, "real")).write_bytes(b"old")
        real.chmod(0o640)
        (link := tmp_path / "link").symlink_to(real)
        (draft := tmp_path / "draft").write_bytes(b"new")
        publish(draft, link)
        assert link.is_symlink() and not draft.exists()
        assert (real.read_bytes(), mode_of(real)) == (b"new", 0o640)
        assert [*real.parent.iterdir()] == [real]


def test_what_is_not_a_plain_file_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a plain file"):
        write_atomically(pipe, b"new")
    assert pipe.is_fifo()
