import fcntl
import os
import signal
import struct
import subprocess
import termios
import time

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files

from support.graphs import graph_file, noise
from support.programs import HOPLINE, encode
from support.streams import assert_close
from support.video import make, run

MIXED = """
version: 1
nodes:
  near: {type: audio_in}
  far: {type: audio_in}
  both: {type: mix, from: [near, far]}
  output: {type: audio_out}
"""


@pytest.mark.parametrize("lengths", [(50001, 999), (999, 50001), (33000, 32999), (33000, 0)])
def test_a_shorter_input_goes_on_as_silence(lengths, tmp_path):
    (graph := tmp_path / "mixed.yaml").write_text(MIXED)
    sources, wanted = {}, np.zeros(max(lengths), "f")
    for port, length in zip(("near", "far"), lengths, strict=True):
        sources[port] = str(encode(tmp_path / f"{port}.wav", x := noise(length), 8000, "-c:a", "pcm_f32le"))  # fmt: skip
        wanted[:length] += x
    run_files(hopline.load(graph), sources, {"output": str(tmp_path / "out.npy")})
    assert_close(np.load(tmp_path / "out.npy")[0], wanted)


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_writing_av1_leaves_the_callers_priority_alone(tmp_path):
    before, source = os.sched_getscheduler(0), make(tmp_path / "a.mp4", "testsrc2=s=64x64:d=0.2")
    video = "input: {type: video_in}, output: {type: video_out}"
    (graph := tmp_path / "video.yaml").write_text(f"version: 1\nnodes: {{{video}}}")
    run(hopline.load(graph), source, tmp_path / "b.mkv", codec=["av1"])
    assert os.sched_getscheduler(0) == before


def wait_until_stalled(pipe):
    """Until it holds something, and no more comes."""
    before, now = -1, 0
    while not now or now != before:
        time.sleep(0.5)
        before, (now,) = now, struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, b"\0" * 4))


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("seconds", [5, 120], ids=["while it finishes", "while it runs"])
def test_a_signal_ends_a_run_whose_reader_has_stalled(stop, seconds, tmp_path):
    graph = graph_file(tmp_path, "piped: {type: audio_out}\nkept: {type: audio_out, from: input}")
    source = encode(tmp_path / "in.wav", noise(seconds * 16000), 16000)
    before = set(tmp_path.iterdir())
    command = [*HOPLINE, "run", graph, "-i", source, "-o", "piped=-", "-o", "kept=out.wav"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            wait_until_stalled(process.stdout)
            process.send_signal(stop)
            assert process.wait(10) > 0
        finally:
            process.kill()
    assert set(tmp_path.iterdir()) == before
