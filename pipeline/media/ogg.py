"""A chained Ogg file is several whole files, end to end. Each may have its own format."""

from __future__ import annotations

import itertools
import mmap
import re
from pathlib import Path

# A stream's first page: version 0, the flag that marks it as first, and a position of zero.
_FIRST_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")
_PAGE_HEAD_BYTES = 27


def link_urls(target: str) -> list[str]:
    """One for each link, as FFmpeg gives up where their formats differ. Other files have one."""
    path, starts = Path(target), [0]
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            starts = _link_starts(data) if _FIRST_PAGE.match(data) else starts
    if len(starts) == 1:
        return [f"file:{target}"]
    spans = itertools.pairwise([*starts, path.stat().st_size])
    return [f"subfile,,start,{start},end,{end},,:file:{target}" for start, end in spans]


def _link_starts(data: mmap.mmap) -> list[int]:
    """The tracks of one link have their first pages side by side."""
    starts, previous_end = [], -1
    for start in [match.start() for match in _FIRST_PAGE.finditer(data)]:
        if start != previous_end:
            starts.append(start)
        table = start + _PAGE_HEAD_BYTES
        segments = int.from_bytes(data[table - 1 : table])
        previous_end = table + segments + sum(data[table : table + segments])
    return starts
