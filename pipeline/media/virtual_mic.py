"""A microphone that other programs can pick, made in PulseAudio or PipeWire's Pulse server."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hopline.environment import with_variable
from hopline.errors import HoplineError
from hopline.media import pulse

SOURCE, _SINK = "hopline_mic", "hopline_feed"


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
    if owners := pulse.remove_leftovers("hopline.pid"):
        raise HoplineError(
            f"process {owners[0]} already has the virtual microphone.\nStop that one first."
        )
    owner = f"hopline.pid={os.getpid()}"
    modules = (
        ("module-null-sink", f"sink_name={_SINK}", f"rate={rate}", f"channels={channels}",
         "format=float32le", f"sink_properties='device.description=Hopline-feed {owner}'"),
        ("module-remap-source", f"source_name={SOURCE}", f"master={_SINK}.monitor",
         f"source_properties='device.description=Hopline {owner}'"),
    )  # fmt: skip
    with ExitStack() as undo:
        for module in modules:
            undo.enter_context(pulse.loaded(*module))
        undo.enter_context(with_variable("PULSE_SINK", _SINK))
        yield
