"""Asks PulseAudio, or PipeWire's Pulse server, what PortAudio cannot tell."""

from __future__ import annotations

import os
import re
import subprocess

from hopline.errors import HoplineError


def pactl(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["pactl", *arguments], capture_output=True, text=True, timeout=5, check=False
        )
    except subprocess.TimeoutExpired:
        raise HoplineError("the sound server does not answer.\nRestart it.") from None
    if done.returncode:
        raise HoplineError(
            f"the sound server refused `pactl {arguments[0]}`: {done.stderr.strip()}.\n"
            "Check that PulseAudio or pipewire-pulse is running."
        )
    return done.stdout


def source_channels() -> int | None:
    """Of the source that this process would record from. None if there is no server to ask."""
    try:
        source = os.environ.get("PULSE_SOURCE") or pactl("get-default-source").strip()
        listed = pactl("list", "short", "sources")
    except (HoplineError, OSError):
        return None
    for line in listed.splitlines():  # as "1  name  driver  s16le 2ch 44100Hz  IDLE"
        if source in line.split("\t")[:2] and (channels := re.search(r" (\d+)ch ", line)):
            return int(channels[1])
    return None
