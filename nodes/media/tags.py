"""Tags, chapters and cover art, from an input to an output."""

from __future__ import annotations

import base64
import struct
from typing import Any

from hopline.nodes.media.formats import Format
from hopline.nodes.media.reader import MediaReader
from hopline.nodes.media.timeline import clock

_STALE = ("encoder", "major_brand", "minor_version", "compatible_brands", "itunsmpb")
_FRONT_COVER = 3


def _picture_block(mime: str, picture: bytes) -> str:
    head = struct.pack(">II", _FRONT_COVER, len(mime)) + mime.encode()
    return base64.b64encode(head + bytes(20) + struct.pack(">I", len(picture)) + picture).decode()


def _chapter_comments(chapters: list[Any]) -> dict[str, str]:
    comments = {}
    for number, chapter in enumerate(chapters):
        comments[f"CHAPTER{number:03}"] = clock(float(chapter["start"] * chapter["time_base"]), ".")
        comments[f"CHAPTER{number:03}NAME"] = chapter["metadata"].get("title", "")
    return comments


def carry_over(like: MediaReader, container: Any, form: Format) -> None:
    """Where a cover is a track, it is copied as one instead."""
    container.metadata.update({k: x for k, x in like.tags.items() if k.lower() not in _STALE})
    container.set_chapters(like.chapters)
    if form.container == "flac":
        container.metadata.update(_chapter_comments(like.chapters))
    for number, (mime, picture) in enumerate(like.covers()):
        if form.container == "matroska":
            container.add_attachment(f"cover{number or ''}.{mime[6:]}", mime, picture)
        elif form.container == "ogg" and not number:
            container.metadata["METADATA_BLOCK_PICTURE"] = _picture_block(mime, picture)
