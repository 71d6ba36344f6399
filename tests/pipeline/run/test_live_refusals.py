"""A live run that cannot start says why. None of these gets as far as real time."""

import os
import socket
from contextlib import closing
from pathlib import Path

import pytest

from hopline.tools.bench.loopback import Loopback
from hopline.tools.commands.demo import CLIP

from support.peers import free_port
from support.programs import hopline_command, require
from support.video import make


@pytest.fixture
def loop(tmp_path, monkeypatch):
    require("pulseaudio")
    monkeypatch.chdir(tmp_path)
    with closing(Loopback()) as loop:
        yield loop


def test_devices_are_listed_and_a_wrong_name_or_channel_is_refused(loop):
    def refusal(*arguments):
        return hopline_command(
            "run", "copy", "-o", "out.wav", "-i", *arguments, status=2, env=loop.environment
        ).stderr

    assert "pulse" in hopline_command("devices", env=loop.environment).stdout
    assert "there is no microphone 'pluse'.\nDid you mean 'pulse'" in refusal("mic:pluse")
    assert "no sink 'buss'.\nDid you mean 'bus'" in refusal("monitor:buss")
    assert "no channel 99" in refusal("mic:pulse", "--channel", 99)
    assert not list(Path().iterdir())


@pytest.mark.long
def test_without_portaudio_files_work_and_live_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes.util\nctypes.util.find_library = lambda name: None\n"
    )
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path}
    hopline_command("run", "copy", "-i", CLIP, "-o", "out.wav", **options)
    assert (
        "apt install libportaudio2"
        in hopline_command("run", "copy", "-i", "mic", "-o", "new.wav", status=2, **options).stderr
    )


@pytest.mark.long
def test_no_screen_no_camera_and_no_sender_are_each_explained(tmp_path):
    bare = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    datagrams = f"udp://127.0.0.1:{free_port(socket.SOCK_DGRAM)}?localaddr=127.0.0.1"
    for source, target, words in (
        (make(tmp_path / "a.y4m", "testsrc2=s=32x32:d=1"), "window", "no screen"),
        ("camera:no-such-device", "b.mp4", "gives no picture"),
        (f"tcp://me:secret@127.0.0.1:{free_port()}", "b.mp4", "cannot open tcp://127.0.0.1"),
        (datagrams, "b.mp4", "nothing came for 0.5 s"),
        ("a.y4m", f"tcp://127.0.0.1:{free_port()}", "Start the receiver"),
    ):
        command = ("run", "copy", "-i", source, "-o", target, "--timeout", 0.5)
        assert words in hopline_command(*command, status=2, env=bare, cwd=tmp_path).stderr
