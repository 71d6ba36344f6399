"""Opens containers in the same way under each version of PyAV."""

from __future__ import annotations

import functools
import io
from typing import Any

import av

# A tag may hold bytes that are not UTF-8. PyAV 19 always keeps them, and 18 has to be asked.
_KEEP_TAG_BYTES: dict[str, Any] = (
    {"metadata_errors": "surrogateescape"} if av.__version__.startswith("18.") else {}
)


def open_container(file: Any, mode: Any = "r", **options: Any) -> Any:
    return av.open(file, mode, **options | _KEEP_TAG_BYTES)


@functools.cache
def codecs_taken_by(container: str) -> frozenset[str]:
    with open_container(io.BytesIO(), "w", format=container) as file:
        names = file.supported_codecs
    return frozenset(names | {"dts"} if "dca" in names else names)  # its decoder has another name
