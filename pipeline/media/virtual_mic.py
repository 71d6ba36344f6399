"""A microphone that other programs can pick, made in PulseAudio or PipeWire's Pulse server."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from hopline.environment import with_variable
from hopline.errors import HoplineError
from hopline.media.pulse import pactl

SOURCE, _SINK = "hopline_mic", "hopline_feed"


def _unload(module: str) -> None:
    with suppress(HoplineError):  # the server has gone, and the module with it
        pactl("unload-module", module)


def _remove_leftovers() -> None:
    """Of a run that was killed. One that is still running keeps its microphone."""
    for line in reversed(pactl("list", "short", "modules").splitlines()):
        if "hopline.pid=" in line:
            owner = int(line.split("hopline.pid=")[1].split("'")[0])
            with suppress(ProcessLookupError):
                with suppress(PermissionError):
                    os.kill(owner, 0)
                raise HoplineError(
                    f"process {owner} already has the virtual microphone.\nStop that one first."
                )
            _unload(line.split()[0])


@contextmanager
def virtual_microphone(rate: int, channels: int) -> Iterator[None]:
    """Meanwhile, what plays on the device `pulse` comes out of a source named Hopline."""
    if sys.platform != "linux":
        raise HoplineError(
            "virtual-mic works on Linux only.\n"
            "Install BlackHole (macOS) or VB-Cable (Windows), "
            "and name it: output='speaker:BlackHole'."
        )
    if not shutil.which("pactl"):
        raise HoplineError(
            "virtual-mic needs pactl.\nInstall pulseaudio-utils and libasound2-plugins."
        )
    _remove_leftovers()
    owner = f"hopline.pid={os.getpid()}"
    modules = (
        ("module-null-sink", f"sink_name={_SINK}", f"rate={rate}", f"channels={channels}",
         "format=float32le", f"sink_properties='device.description=Hopline-feed {owner}'"),
        ("module-remap-source", f"source_name={SOURCE}", f"master={_SINK}.monitor",
         f"source_properties='device.description=Hopline {owner}'"),
    )  # fmt: skip
    with ExitStack() as undo:
        for module in modules:
            undo.callback(_unload, pactl("load-module", *module).strip())
        undo.enter_context(with_variable("PULSE_SINK", _SINK))
        yield
