"""A live run always ends: whatever fails or hangs, and with a recording that plays."""

import os
import signal
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.tools import LiveRun

from support.graphs import graph_file, load, noise
from support.live import hopline_run
from support.peers import serving
from support.programs import HOPLINE, decode, encode, ffmpeg
from support.server import wait_until
from support.video import frames

RATE = 16000
NODES = """
import pathlib, sys, threading, time
from concurrent.futures import Future
import hopline
from hopline.events import event_steps

def raises(): raise ValueError("out of cheese")
def exits(): sys.exit(0)
def interrupts(): raise KeyboardInterrupt
def hangs(): time.sleep(600)
def raises_elsewhere(): threading.Thread(target=raises).start()
def raises_and_leaves_a_thread(): threading.Thread(target=hangs, daemon=False).start(); raises()

class Bad(hopline.HostNode):
    deed: str
    after: int = 32000

    def open(self, inputs):
        self.seen = 0

    def process(self, chunk):
        self.seen += chunk.shape[-1]
        if self.seen - chunk.shape[-1] <= self.after < self.seen:
            pathlib.Path(self.deed).touch()
            globals()[self.deed]()
        return chunk

class SlowBad(Bad):
    slow = True

class Sluggish(hopline.HostNode):
    slow, backlog_seconds = True, 0

    def process(self, chunk):
        time.sleep(0.002)
        return chunk

class Dawdling(hopline.HostNode):
    def process(self, chunk):
        time.sleep(0.015)
        return chunk

class Unanswered(Bad):
    def output_specs(self, inputs):
        return hopline.Spec.events(inputs["in"].rate)

    def process(self, chunk):
        return event_steps(chunk.shape[-1], [Future()])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(NODES)


@contextmanager
def stream_of(content, then="wait"):
    """A sender that gives it all at once. Then it waits, closes, or resets the connection."""
    over = threading.Event()

    def send(connection):
        connection.sendall(content)
        if then == "reset":
            wait_until(lambda: over.is_set() or Path("sent").exists())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif then == "wait":
            over.wait()

    with serving(send) as port:
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            over.set()


def sound(seconds):
    source = encode("sent.wav", noise(seconds * RATE), RATE)
    return ffmpeg("-i", source, "-c:a", "flac", "-frame_size", 160, "-f", "matroska", "-")


def film(count):
    pattern = ("-f", "lavfi", "-i", "testsrc2=s=64x48:r=25", "-frames:v", count)
    return ffmpeg(*pattern, "-c:v", "libx264", "-f", "mpegts", "-")


@contextmanager
def running(graph, *outputs, forked=False):
    targets = [word for output in outputs for word in ("-o", output)]
    with (
        stream_of(sound(3)) as url,
        hopline_run(graph, "-i", url, "--timeout", 200, *targets, forked=forked) as process,
    ):
        yield process


def ending(process):
    """Far longer than a run needs, and far shorter than what it must not wait for."""
    said = process.communicate(timeout=30)[1]
    assert "Traceback" not in said, said
    return process.returncode, said


@pytest.mark.long
@pytest.mark.parametrize("node", ["Bad", "SlowBad"])
@pytest.mark.parametrize(
    "deed", ["raises", "exits", "interrupts", "raises_elsewhere", "raises_and_leaves_a_thread"]
)
def test_a_failure_names_its_node_and_keeps_the_recording(node, deed, tmp_path):
    graph = graph_file(tmp_path, f"b: {{type: 'mine.py:{node}', deed: {deed}}}")
    # A thread that is left must not hold up the interpreter's end, which a fork skips.
    with running(graph, "out.m4a", forked=deed != "raises_and_leaves_a_thread") as process:
        status, said = ending(process)
    assert status == 1 and "graph.yaml:4: node 'b' failed: " in said, said
    assert decode("out.m4a").any()


@pytest.mark.long
def test_a_slow_nodes_failure_ends_the_run_while_no_input_comes(tmp_path):
    (tmp_path / "late.py").write_text(
        NODES + "\ndef raises_late(): time.sleep(1); raises()\nSlowBad.backlog_seconds = 60"
    )
    graph = load(tmp_path, "b: {type: 'late.py:SlowBad', deed: raises_late}")
    with (
        stream_of(sound(3)) as url,
        LiveRun(graph, url, "out.wav", timeout=200) as run,
        pytest.raises(hopline.RunError, match="node 'b' failed: ValueError"),
    ):
        run.wait(30)


@pytest.mark.long
def test_a_failure_does_not_wait_for_a_stuck_node_or_for_text_that_never_comes(tmp_path):
    nodes = (
        "stuck: {type: 'mine.py:SlowBad', deed: hangs, after: 16000}\nlate: {type: audio_out}\n"
        "texts: {type: 'mine.py:Unanswered', deed: none, from: input}\nsaid: {type: events_out}\n"
        "b: {type: 'mine.py:Bad', deed: raises, from: input}\nkept: {type: audio_out}"
    )
    outputs = ("late=late.wav", "said=said.srt", "kept=kept.flac")
    with running(graph_file(tmp_path, nodes), *outputs) as process:
        status, said = ending(process)
    assert status == 1 and "node 'b' failed" in said
    assert np.array_equal(decode("kept.flac"), decode("sent.wav")[:, :32000])


@pytest.mark.long
@pytest.mark.parametrize("node", ["Bad", "SlowBad"])
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]])
def test_sigterm_or_a_second_ctrl_c_ends_a_run_with_a_stuck_node(node, signals, tmp_path):
    nodes = f"kept: {{type: audio_out}}\nb: {{type: 'mine.py:{node}', deed: hangs}}\n"
    graph = graph_file(tmp_path, nodes + "late: {type: audio_out}")
    with running(graph, "kept=kept.m4a", "late=late.wav") as process:
        wait_until(Path("hangs").exists)
        process.send_signal(signals[0])
        for again in signals[1:]:
            assert any("Waiting for node 'b'" in line for line in process.stderr)
            process.send_signal(again)
        status, said = ending(process)
    assert status == 1 and "stopped before node 'b' had finished" in said
    assert decode("kept.m4a").shape[1] > 31000


@pytest.mark.long
def test_sigterm_ends_a_run_that_still_waits_for_its_pipe():
    os.mkfifo("pipe")
    with serving(lambda connection: None) as port:
        command = [*HOPLINE, "run", "copy", "-i", "pipe", "-o", f"tcp://127.0.0.1:{port}"]
        with (
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
            Path("pipe").open("wb"),  # which returns once the run has opened the other end
        ):
            process.terminate()
            assert ending(process)[0] == 130


def test_a_thread_that_is_not_a_nodes_may_fail(monkeypatch):
    seen = []
    monkeypatch.setattr(threading, "excepthook", seen.append)
    with stream_of(sound(3)) as url, LiveRun(hopline.load("copy"), url, "out.wav") as run:
        (other := threading.Thread(target=lambda: 1 / 0)).start()
        other.join()
        assert not run.wait(0)
    assert len(seen) == 1 and threading.excepthook == seen.append


@pytest.mark.loopback
@pytest.mark.parametrize("node", ["Dawdling", "Sluggish"])
def test_a_recording_keeps_every_frame_of_a_burst(node, tmp_path):
    nodes = f"input: {{type: video_in}}\nn: {{type: 'mine.py:{node}'}}\noutput: {{type: video_out}}"
    with (
        stream_of(film(150), "close") as url,
        LiveRun(load(tmp_path, nodes), url, "out.mkv") as run,
    ):
        run.wait()
    assert run.report()["video"]["dropped_frames"] == 0
    assert frames("out.mkv", "gray").any((1, 2, 3)).tolist() == [True] * 150


@pytest.mark.long
def test_a_slow_node_drops_nothing_of_a_burst_of_sound(tmp_path):
    graph = load(tmp_path, "n: {type: 'mine.py:Sluggish'}")
    with stream_of(sound(3), "close") as url, LiveRun(graph, url, "out.wav") as run:
        run.wait()
    assert np.array_equal(decode("out.wav"), decode("sent.wav"))


@pytest.mark.loopback
def test_frames_that_arrived_before_a_stream_broke_off_are_recorded(tmp_path):
    nodes = "input: {type: video_in}\nn: {type: 'mine.py:Dawdling'}\noutput: {type: video_out}"
    with (
        stream_of(film(150), "reset") as url,
        LiveRun(load(tmp_path, nodes), url, "out.mkv") as run,
    ):
        Path("sent").touch()
        with pytest.raises(hopline.RunError, match="stopped"):
            run.wait()
    assert len(frames("out.mkv")) == 150
