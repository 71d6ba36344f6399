"""Asks PulseAudio, or PipeWire's Pulse server, what PortAudio cannot tell."""

from __future__ import annotations

import os
import re
import shutil
import subprocess

from hopline.errors import HoplineError, suggest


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


def source_channels(source: str | None = None) -> int | None:
    """Of this source, or of the one that this process would record from.

    None if there is no such source, or no server to ask.
    """
    try:
        source = source or os.environ.get("PULSE_SOURCE") or pactl("get-default-source").strip()
        listed = pactl("list", "short", "sources")
    except (HoplineError, OSError):
        return None
    for line in listed.splitlines():  # as "1  name  driver  s16le 2ch 44100Hz  IDLE"
        if source in line.split("\t")[:2] and (channels := re.search(r" (\d+)ch ", line)):
            return int(channels[1])
    return None


def monitor_of(sink: str) -> str:
    """The source that records what a sink plays. No name means this process's default sink."""
    if not shutil.which("pactl"):
        raise HoplineError(
            "a monitor needs PulseAudio or PipeWire, and pactl.\n"
            "On Linux, install pulseaudio-utils and libasound2-plugins. "
            "Elsewhere, name a loopback device, as mic:BlackHole."
        )
    sink = sink or os.environ.get("PULSE_SINK") or pactl("get-default-sink").strip()
    rows = [line.split("\t") for line in pactl("list", "short", "sinks").splitlines()]
    for number, name, *_ in rows:
        if sink in (number, name):
            return f"{name}.monitor"
    raise HoplineError(
        f"the sound server has no sink '{sink}'.\n{suggest(sink, (row[1] for row in rows))}"
    )
