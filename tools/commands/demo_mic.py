"""`hopline demo mic`"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hopline.errors import HoplineError
from hopline.tools import console, exits

if TYPE_CHECKING:
    from hopline.api.graph import Graph
    from hopline.media.devices import Device, Microphone

# Recording and playing back answer to no one's voice, so they can ride out a busy machine.
_ROOMY_BLOCK_SECONDS, _ROOMY_SLACK_SECONDS = 0.02, 0.2


def mic(
    microphone: Annotated[
        str, typer.Option("--mic", help="A name or a number from `hopline devices`.")
    ] = "",
    speaker: Annotated[str, typer.Option(help="A name or a number from `hopline devices`.")] = "",
    seconds: Annotated[float, typer.Option(min=0.5, max=60, help="How long to record.")] = 4,
    headphones: Annotated[
        bool, typer.Option("--headphones", help="You are wearing them, so go live without asking.")
    ] = False,
) -> None:
    """Record your voice, hear it before and after cleaning, and then go live. Nothing is kept."""
    from hopline.api.graph import load
    from hopline.run.files import run_files
    from hopline.run.live import LiveRun
    from hopline.tools.commands.run_live import attend

    source, sink = _checked_devices(microphone, speaker)
    exits.had_live_run.set()
    denoise, copy = load("denoise"), load("copy")
    with tempfile.TemporaryDirectory() as folder:
        before, after = (str(Path(folder, name)) for name in ("before.wav", "after.wav"))
        _record(copy, source, before, seconds)
        run_files(denoise, {"input": before}, {"output": after})
        for words, file in (("as it was recorded", before), ("cleaned", after)):
            console.say(f"Playing it {words}.")
            block, slack = _ROOMY_BLOCK_SECONDS, _ROOMY_SLACK_SECONDS
            with LiveRun(copy, file, sink, block=block, slack=slack) as playing:
                playing.wait()
    if not headphones and not _is_wearing_headphones():
        console.say(
            "Not going live: a microphone that hears a loudspeaker howls.\n"
            "Put on headphones, and run this again with --headphones."
        )
        return
    console.say("Going live. Press b to bypass the cleaning, and q or Ctrl-C to stop.")
    attend(LiveRun(denoise, source, sink))


def _checked_devices(microphone: str, speaker: str) -> tuple[str, str]:
    """The targets for the two. If either is missing, the error names all that is."""
    from hopline.media import devices

    devices.portaudio()
    source, sink, problems = f"mic:{microphone}", f"speaker:{speaker}", []
    openers: dict[str, Callable[[], Device]] = {
        "Microphone": lambda: _real_microphone(source),
        "Speaker": lambda: devices.Loudspeaker(sink, channels=1),
    }
    for role, opener in openers.items():
        try:
            device = opener()
        except HoplineError as error:
            problems.append(str(error))
        else:
            console.say(f"{role}: {device.name}, at {device.rate} Hz.")
    if problems:
        raise HoplineError("\n".join([*problems, "`hopline demo` needs no device."]))
    return source, sink


def _real_microphone(source: str) -> Microphone:
    """A sound server that has none gives a speaker's monitor instead, which would feed back."""
    from hopline.media import devices, pulse

    microphone = devices.Microphone(source)
    default = pulse.find_source() if microphone.name in devices.SOUND_SERVERS else None
    if microphone.is_monitor or (default and default.name.endswith(".monitor")):
        raise HoplineError(
            f"there is no microphone: '{microphone.name}' records what a speaker plays.\n"
            "Connect one, or choose it with --mic."
        )
    return microphone


def _record(copy: Graph, source: str, file: str, seconds: float) -> None:
    """No speaker is open meanwhile."""
    from hopline.run.live import LiveRun

    with LiveRun(copy, source, file, duration=seconds, block=_ROOMY_BLOCK_SECONDS) as recording:
        console.say(f"Recording for {seconds:g} s. Say something, and make some noise.")
        recording.wait()
    assert recording.sound
    if not recording.sound.session.figures.heard_anything:
        raise HoplineError(
            "the microphone gave only silence.\nUnmute it, allow this terminal to use it, "
            "or choose another from `hopline devices` with --mic."
        )


def _is_wearing_headphones() -> bool:
    """Only a person at a terminal can say so. No device's name is proof of it."""
    question = "Next, the microphone is played back live. Are you wearing headphones?"
    return sys.stdin.isatty() and typer.confirm(question, default=False, err=True)
