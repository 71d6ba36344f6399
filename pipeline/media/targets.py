"""Targets: the files, devices and URLs that a run's ports are bound to."""

from __future__ import annotations

import os
import re

PIPE, TERMINAL = "-", "terminal"
EVENT_SUFFIXES = (".jsonl", ".srt", ".vtt", ".txt")
_SCHEMES = ("udp", "tcp", "rtp", "rtsp", "rtsps", "rtmp", "rtmps", "srt")
NETWORK_PROTOCOLS = "udp,tcp,tls,rtp,rtmp,rtmps,srt"
DEFAULT_TIMEOUT = 5.0
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z\d]{1,3}$", re.IGNORECASE)
_URL = re.compile(
    r"(?P<scheme>(?:camera:)?[\w+.=-]*(?::/+|//))?(?P<authority>[^/?#]*)(?P<rest>.*)", re.DOTALL
)
_HOST_AND_PORT = re.compile(r"([\w.-]*|\[[\w:.%]+\])(:\d{1,5})?")
_MISTYPED_URL = re.compile(rf"({'|'.join(_SCHEMES)}|https?)(:/|//)", re.IGNORECASE)


def _device(target: str) -> str:
    """`mic:take 2.wav` is a file."""
    return "" if _FILE_SUFFIX.search(target) else target.partition(":")[0]


def is_microphone(target: str) -> bool:
    """A monitor, which records what a speaker plays, is opened as a microphone is."""
    return _device(target) in ("mic", "monitor")


def is_speaker(target: str) -> bool:
    return _device(target) in ("speaker", "virtual-mic")


def is_camera(target: str) -> bool:
    return target.partition(":")[0] == "camera" and not os.path.isfile(target)  # noqa: PTH113 (never raises)


def is_window(target: str) -> bool:
    return target == "window"


def scheme_of(target: str) -> str | None:
    scheme, found, _ = target.lower().partition("://")
    return scheme if found and scheme in _SCHEMES else None


def is_array(target: str) -> bool:
    return target.lower().endswith(".npy") and not is_url(target)


def device_kind(target: str) -> str | None:
    if is_microphone(target) or is_speaker(target):
        return "audio"
    return "video" if is_camera(target) or is_window(target) else None


def only_kind(target: str) -> str | None:
    """The one kind that it can hold, where its name tells."""
    name = "" if is_url(target) else target.lower()
    if target == TERMINAL or name.endswith(EVENT_SUFFIXES):
        return "events"
    return "tokens" if name.endswith(".hop") else device_kind(target)


def is_live(target: str) -> bool:
    return bool(device_kind(target) or scheme_of(target))


def shown_url(url: str) -> str:
    """Only the scheme, host and port: any other part may hold a password, a token or a stream key.

    The scheme may be left out, as in `host:8000/path`.
    """
    parts = _URL.fullmatch(url.strip())
    assert parts, "every part of the pattern is optional"
    scheme, address = parts["scheme"] or "", parts["authority"].rpartition("@")[2]
    # An @ further on may end a password with a slash in it. What looks like a host is then secret.
    is_certain = "@" not in parts["rest"] and _HOST_AND_PORT.fullmatch(address)
    return scheme + (address if is_certain else "…")


def is_url(target: str) -> bool:
    """Also one of a scheme that Hopline does not know, or one whose :// is mistyped."""
    return "://" in target or bool(_MISTYPED_URL.match(target) and not os.path.lexists(target))


def shown(target: str) -> str:
    """What messages, reports and logs call a target."""
    return shown_url(target) if is_url(target) else target
