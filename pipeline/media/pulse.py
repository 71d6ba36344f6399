"""Asks PulseAudio, or PipeWire's Pulse server, what PortAudio cannot tell."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from hopline.errors import HoplineError, suggest

_ALSA_POSITIONS = (
    *("front-left", "front-right", "rear-left", "rear-right"),
    *("front-center", "lfe", "side-left", "side-right"),
)
_copy_numbers = itertools.count()


def pactl(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["pactl", *arguments],
            env=os.environ | {"LC_ALL": "C"},  # it translates its listings
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=5,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise HoplineError("the sound server does not answer.\nRestart it.") from None
    if done.returncode:
        raise HoplineError(
            f"the sound server refused `pactl {arguments[0]}`: {done.stderr.strip()}.\n"
            "Check that PulseAudio or pipewire-pulse is running."
        )
    return done.stdout


@contextmanager
def loaded(module: str, *arguments: str) -> Iterator[None]:
    """Meanwhile, the server runs this module."""
    number = pactl("load-module", module, *arguments).strip()
    try:
        yield
    finally:
        _unload(number)


def _unload(module: str) -> None:
    with suppress(HoplineError):  # the server has gone, and the module with it
        pactl("unload-module", module)


def remove_leftovers(tag: str) -> list[int]:
    """Unloads the modules with `tag=PID` whose process was killed. Gives the PIDs that live."""
    living = []
    for line in reversed(pactl("list", "short", "modules").splitlines()):
        if owner := re.search(rf"{re.escape(tag)}=(\d+)", line):
            try:
                with suppress(PermissionError):
                    os.kill(int(owner[1]), 0)
                living.append(int(owner[1]))
            except ProcessLookupError:
                _unload(line.split()[0])
    return living


class Source(NamedTuple):
    name: str
    positions: tuple[str, ...]
    """Of each channel, such as front-left or aux0."""

    @property
    def would_be_remixed(self) -> bool:
        """ALSA asks the server for channels at its own positions, and not in the source's order."""
        return len(self.positions) > 2 and self.positions != _alsa_positions(len(self.positions))


def _alsa_positions(channels: int) -> tuple[str, ...]:
    named = max(count for count in (2, 4, 5, 6, 8) if count <= channels)
    return (*_ALSA_POSITIONS[:named], *(f"aux{index}" for index in range(channels - named)))


def find_source(name: str | None = None) -> Source | None:
    """This source, or the one that this process would record from.

    None if there is no such source, or no server to ask.
    """
    try:
        name = name or os.environ.get("PULSE_SOURCE") or pactl("get-default-source").strip()
        listed = pactl("list", "sources")
    except (HoplineError, OSError):
        return None
    entry = r"(?ms)^Source #(\d+)$.*?^\tName: (.*?)$.*?^\tChannel Map: (.*?)$"
    for number, own_name, positions in re.findall(entry, listed):
        if name in (number, own_name):
            return Source(own_name, tuple(positions.split(",")))
    return None


@contextmanager
def unmixed(source: Source) -> Iterator[str]:
    """Gives the name of a source with the same channels in the same order, at ALSA's positions."""
    remove_leftovers("hopline.listener")
    name = f"hopline_array_{os.getpid()}_{next(_copy_numbers)}"
    with loaded(
        "module-remap-source",
        f"source_name={name}",
        f"master={source.name}",
        f"channels={len(source.positions)}",
        f"master_channel_map={','.join(source.positions)}",
        f"channel_map={','.join(_alsa_positions(len(source.positions)))}",
        "remix=no",
        f"source_properties='device.description=Hopline-array hopline.listener={os.getpid()}'",
    ):
        yield name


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
