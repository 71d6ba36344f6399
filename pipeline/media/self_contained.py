"""Refuses a file that could lead FFmpeg to other files or hosts, as a playlist does."""

from __future__ import annotations

import av

from hopline.errors import HoplineError
from hopline.media.containers import open_container
from hopline.media.ogg import link_urls

# FFmpeg's readers of formats that hold all their own media. It follows the references in a
# QuickTime file only when it is told to.
_FORMATS = (
    "aac,ac3,aiff,amr,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,"
    "wv,yuv4mpegpipe"
)
_MOST_LINKS = 1000


def require_self_contained(path: str) -> None:
    """FFmpeg tells the format from the content, and checks the list before it reads any further."""
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "file,subfile"}
    if len(urls := link_urls(path)) > _MOST_LINKS:
        raise HoplineError(f"this file chains over {_MOST_LINKS} others.\nConvert it first.")
    for url in urls:
        try:
            open_container(url, options=options).close()
        except av.FFmpegError:
            raise HoplineError(
                "this is not a whole audio or video file in a usual format.\n"
                "Give a WAV, FLAC, MP3, Ogg, MP4 or Matroska file, and not a playlist."
            ) from None
