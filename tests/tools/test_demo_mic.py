"""`hopline demo mic`, through real PortAudio on a PulseAudio loopback."""

import os
import pty
import re
import subprocess
from contextlib import closing

import numpy as np
import pytest

from hopline.tools.bench.loopback import RATE, Loopback

from support.graphs import decibels, noise
from support.programs import HOPLINE, hopline_command, require

DEMO = ("demo", "mic", "--seconds", "1")


@pytest.fixture
def loop(tmp_path, monkeypatch):
    require("pulseaudio", "paplay")
    monkeypatch.chdir(tmp_path)
    with closing(Loopback()) as loop:
        yield loop


def test_it_names_all_that_is_missing():
    said = hopline_command(*DEMO, "--mic", 9999, "--speaker", 9999, status=2).stderr
    if "needs PortAudio" in said:
        pytest.skip("needs PortAudio")
    assert "there is no microphone" in said and "there is no speaker" in said


@pytest.mark.loopback
def test_it_plays_before_and_after_and_does_not_go_live_unasked(loop, tmp_path):
    with loop.recording() as channels, loop.speaking(noise(120 * RATE)):
        said = hopline_command(*DEMO, env=loop.environment, input="y\n").stderr
    assert re.search(r"(?s)Microphone: .*Speaker: .*Recording.*recorded.*cleaned.*Not going", said)
    played = channels[1]
    tenths = played[: len(played) // 4800 * 4800].reshape(-1, 4800)
    levels = np.array([decibels(tenth) for tenth in tenths])
    # The noise is heard for one second as it was, and for one more far quieter. Then nothing.
    assert 8 <= np.sum(levels > -26) <= 12 and 16 <= np.sum(levels > -200) <= 26
    assert not list(tmp_path.iterdir())


@pytest.mark.loopback
def test_it_goes_live_when_told_to_and_has_the_bypass_key(loop):
    ours, theirs = pty.openpty()
    environment = loop.environment | {"TERM": "xterm", "COLUMNS": "100"}
    with (
        loop.speaking(noise(120 * RATE)),
        subprocess.Popen([*HOPLINE, *DEMO], env=environment, stdin=theirs, stderr=theirs) as demo,
    ):
        os.close(theirs)
        dialogue = {"wearing headphones": b"y\n", "bypass off": b"b", "bypass on": b"q"}
        for awaited, typed in dialogue.items():
            shown = ""
            while awaited not in re.sub(r"\x1b\[[\d;?]*\w", "", shown):
                shown += os.read(ours, 4096).decode(errors="ignore")
            os.write(ours, typed)
    assert demo.returncode == 0


@pytest.mark.loopback
def test_a_silent_microphone_or_a_speakers_monitor_is_refused(loop):
    assert "only silence" in hopline_command(*DEMO, status=2, env=loop.environment).stderr
    environment = loop.environment | {"PULSE_SOURCE": "speaker.monitor"}
    said = hopline_command(*DEMO, "--headphones", status=2, env=environment).stderr
    assert "records what a speaker plays" in said
