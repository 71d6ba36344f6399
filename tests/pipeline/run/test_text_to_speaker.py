"""`hopline run speak` from a pipe to a speaker, on a PulseAudio loopback."""

import subprocess
from contextlib import closing

import numpy as np
import pytest

import hopline
from hopline.tools.bench.loopback import RATE, Loopback, lag

from support.programs import forked_python, require
from support.voices import write_voice

pytestmark = pytest.mark.loopback


def test_a_line_is_played_whole_before_the_pipe_has_ended(tmp_path):
    require("espeak-ng", "pulseaudio", "parec")
    voice, line = str(write_voice(tmp_path / "tiny.onnx")), "a line without a full stop"
    wanted = hopline.load("speak", voice=voice).process(line, RATE)["speech"]
    command = [*forked_python(), "-m", "hopline.tools", "run", "speak", "-i", "-", "-o", "speaker"]
    command += ["--set", f"voice={voice}"]
    command += ["--rate", str(RATE), "--block", "40ms", "--slack", "500ms"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        closing(Loopback()) as loop,
        loop.recording() as channels,
        subprocess.Popen(command, env=loop.environment, **pipes) as process,
    ):
        print(line, file=process.stdin, flush=True)
        assert line in process.stdout.readline()
        process.stdin.close()
        assert process.wait(30) == 0
    heard = channels[1][lag(wanted, channels[1]) :][: len(wanted)]
    assert len(heard) == len(wanted) and np.corrcoef(heard, wanted)[0, 1] > 0.95
