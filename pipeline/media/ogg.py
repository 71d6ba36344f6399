"""A chained Ogg file is several whole files, end to end. Each may have its own format."""

from __future__ import annotations

import itertools
import mmap
import re
from pathlib import Path

from hopline.errors import HoplineError

# A stream's first page: version 0, the flag that marks it as first, and a position of zero.
_FIRST_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")
PAGE_HEAD_BYTES = 27


def link_urls(target: str) -> list[str]:
    """One for each link, as FFmpeg gives up where their formats differ. Other files have one."""
    path = Path(target)
    try:
        starts = _link_starts(path) if path.is_file() else []
    except OSError as error:
        raise HoplineError(f"cannot read {target}: {error.strerror}.\nCheck the file.") from None
    if len(starts) <= 1:
        return [f"file:{target}"]
    spans = itertools.pairwise([*starts, path.stat().st_size])
    return [f"subfile,,start,{start},end,{end},,:file:{target}" for start, end in spans]


def _link_starts(path: Path) -> list[int]:
    """Where each link begins. A file that is not Ogg has none."""
    with path.open("rb") as file:
        if not _FIRST_PAGE.match(file.read(PAGE_HEAD_BYTES)):
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            starts, previous_end = [], -1
            for start in [match.start() for match in _FIRST_PAGE.finditer(data)]:
                if start != previous_end:  # one link's tracks have their first pages side by side
                    starts.append(start)
                table = start + PAGE_HEAD_BYTES
                segments = int.from_bytes(data[table - 1 : table])
                previous_end = table + segments + sum(data[table : table + segments])
            return starts
